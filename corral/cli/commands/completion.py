"""`corral completion`: print the script that turns tab completion on in a shell."""

import click
import cloup
from click.shell_completion import shell_complete

from corral.cli.completion import COMPLETE_VARIABLE
from corral.cli.help_layout import examples


@cloup.command(
    epilog=examples(
        "corral completion powershell | Out-String | Invoke-Expression",
        "corral completion fish > ~/.config/fish/completions/corral.fish",
    )
)
@cloup.argument(
    "shell",
    type=click.Choice(["powershell", "bash", "zsh", "fish"]),
    metavar="SHELL",
    help="The shell that will run the script: powershell, bash, zsh or fish.",
)
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that turns on tab completion in a shell.

    Tab then completes commands, flags, paths and built-in scenes. To have completion in every
    terminal, add your shell's line to its start-up file:

    \b
    $PROFILE     corral completion powershell | Out-String | Invoke-Expression
    ~/.bashrc    eval "$(corral completion bash)"
    ~/.zshrc     eval "$(corral completion zsh)"    # after compinit
    config.fish  corral completion fish | source
    """  # noqa: D301
    root = context.find_root().command
    shell_complete(root, {}, "corral", COMPLETE_VARIABLE, f"{shell}_source")
