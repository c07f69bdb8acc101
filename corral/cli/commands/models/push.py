"""`corral push`: publish a run on the Hugging Face Hub."""

import logging
from pathlib import Path

import click

from corral.hub.public_copy import write_public_copy
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)


@click.command(
    short_help="Publish a run on the Hugging Face Hub.",
    help="Upload the run in RUN_FOLDER, with the tags that mlagents-push-to-hf would give it. "
    "Paths, arguments, plugins' options and the host's name are left out. "
    "Log in first, with `hf auth login` or HF_TOKEN.",
)
@click.argument(
    "run", metavar="RUN_FOLDER", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--repo-id", metavar="USER/NAME", help="It is made if need be.")
@click.option("--commit-message", default="Push to Hub", show_default=True, metavar="TEXT")
@click.option(
    "--private/--public",
    default=None,
    help="Who can see the repository, if it is new.  [default: as the account says]",
)
@click.option(
    "--dry-run",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Write what would be sent into this new folder, and send nothing.",
)
def push(
    run: Path, repo_id: str | None, commit_message: str, private: bool | None, dry_run: Path | None
) -> None:
    if dry_run is not None:
        if any(dry_run.glob("*")):
            raise CorralError(f"{dry_run.absolute()} is not empty. Name a new folder.")
        files = write_public_copy(run, dry_run, repo_id or "USER/NAME")
        log.info("The %d files that would be sent are in %s.", len(files), dry_run)
        return
    if repo_id is None:
        raise click.UsageError("Missing option '--repo-id'.")
    try:
        from corral.hub.upload import publish
    except ImportError:
        raise CorralError("This needs the extra `hub`: pip install huggingface_hub") from None
    log.info("Published at %s", publish(run, repo_id, commit_message, private=private))
