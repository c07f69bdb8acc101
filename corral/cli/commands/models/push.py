"""`corral push`: publish a run on the Hugging Face Hub."""

import logging
from pathlib import Path

import click
import cloup

from corral.cli.help_layout import examples
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)


@cloup.command(
    epilog=examples(
        "corral push results/first --dry-run preview",
        "corral push results/first --repo-id USER/ppo-Huggy",
    )
)
@cloup.argument(
    "run",
    metavar="RUN_FOLDER",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of the run to publish.",
)
@cloup.option(
    "--repo-id",
    metavar="USER/NAME",
    help="Upload to this repository, which is created if it does not exist.",
)
@cloup.option(
    "--commit-message",
    default="Push to Hub",
    show_default=True,
    metavar="TEXT",
    help="Describe the upload with this text in the repository's history.",
)
@cloup.option(
    "--private/--public",
    default=None,
    help="Choose who can see a new repository.  [default: your account's setting]",
)
@cloup.option(
    "--dry-run",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Upload nothing, and write the files that would be sent into this new folder.",
)
def push(
    run: Path, repo_id: str | None, commit_message: str, private: bool | None, dry_run: Path | None
) -> None:
    """Publish a run on the Hugging Face Hub.

    The upload gets the tags that mlagents-push-to-hf would give it. Your paths, arguments, plugin
    options and host name are left out. Log in first, with `hf auth login` or HF_TOKEN.
    """
    from corral.hub.public_copy import write_public_copy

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
        raise CorralError(
            "corral push needs the extra `hub`. Run: pip install huggingface_hub"
        ) from None
    url = publish(run, repo_id, commit_message, private=private)
    log.info("Published at %s", url)
