"""Uploading a run to a model repository on the Hugging Face Hub."""

import tempfile
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from corral.hub.public_copy import write_public_copy
from trainer_service.core.errors import CorralError
from trainer_service.runs.stored_run import written_by_trainer


def publish(run: Path, repo_id: str, message: str, *, private: bool | None) -> str:
    """Upload a run in one commit, replacing any earlier run, and return the repository's URL.

    Args:
        repo_id: The repository is created if it does not exist.
        private: Applies only to a new repository. None uses the account's default.

    Raises:
        CorralError: The folder is not a run that has a model, or the Hub refuses the upload.
    """
    with tempfile.TemporaryDirectory(prefix="corral-push-") as scratch:
        files = write_public_copy(run, Path(scratch), repo_id)
        try:
            hub = HfApi()
            url = hub.create_repo(repo_id, private=private, exist_ok=True)
            present = [PurePosixPath(name) for name in hub.list_repo_files(url.repo_id)]
            outdated = [file for file in written_by_trainer(present) if file not in files]
            deletions = [CommitOperationDelete(str(file)) for file in outdated]
            additions = [CommitOperationAdd(str(file), Path(scratch, file)) for file in files]
            hub.create_commit(url.repo_id, [*deletions, *additions], commit_message=message)
        except Exception as error:  # huggingface_hub's HTTP library varies by release.
            raise CorralError(f"Cannot push to {repo_id}: {error}") from None
    return str(url)
