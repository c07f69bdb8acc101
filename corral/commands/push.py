"""`corral push`."""

import logging
from pathlib import Path

import click

from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)


@click.command(
    short_help="Publish a run on the Hugging Face Hub.",
    help="Upload the run in RUN_FOLDER, with the tags that mlagents-push-to-hf would give it. "
    "Log in first, with `hf auth login` or HF_TOKEN.",
)
@click.argument(
    "run", metavar="RUN_FOLDER", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--repo-id", required=True, metavar="USER/NAME", help="It is made if need be.")
@click.option("--commit-message", default="Push to Hub", show_default=True, metavar="TEXT")
@click.option("--private", is_flag=True, help="If the repository is new, hide it.")
def push(run: Path, repo_id: str, commit_message: str, private: bool) -> None:
    """Upload.

    Args:
        run: Its folder.
        repo_id: Where to.
        commit_message: For the repository's history.
        private: For a new repository.
    """
    try:
        from corral.hub import publish
    except ImportError:
        raise CorralError("This needs the extra `hub`: pip install huggingface_hub") from None
    log.info("Published at %s", publish(run, repo_id, commit_message, private=private))
