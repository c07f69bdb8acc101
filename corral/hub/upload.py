"""Uploading a run to a model repository on the Hugging Face Hub."""

import tempfile
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from corral.hub.public_copy import write_public_copy
from trainer_service.core.errors import CorralError
from trainer_service.storage.file_names import written_by_trainer


def publish(run: Path, repo_id: str, message: str, *, private: bool | None) -> str:
    """Replace any earlier run in a repository with this one, in one commit, and return its address.

    Args:
        run: Its folder.
        repo_id: Where to. It is made if need be.
        message: The commit's.
        private: For a new repository. None keeps the account's default.

    Raises:
        CorralError: The folder is not a run that has a model, or the Hub refuses.
    """
    with tempfile.TemporaryDirectory(prefix="corral-push-") as scratch:
        files = write_public_copy(run, Path(scratch), repo_id)
        try:
            hub = HfApi()
            url = hub.create_repo(repo_id, private=private, exist_ok=True)
            earlier = written_by_trainer(list(map(PurePosixPath, hub.list_repo_files(url.repo_id))))
            hub.create_commit(
                url.repo_id,
                [
                    *(CommitOperationDelete(str(file)) for file in earlier if file not in files),
                    *(CommitOperationAdd(str(file), Path(scratch, file)) for file in files),
                ],
                commit_message=message,
            )
        except Exception as error:  # Its releases raise the errors of different HTTP libraries.
            raise CorralError(f"Cannot push to {repo_id}: {error}") from None
    return str(url)
