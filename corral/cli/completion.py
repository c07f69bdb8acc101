"""Tab completion: what corral's arguments complete to, and repairs to two of click's shells."""

import os
from pathlib import Path

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    PowerShellComplete,
    add_completion_class,
    split_arg_string,
)
from typing_extensions import override

import workers.scenes

COMPLETE_VARIABLE = "_CORRAL_COMPLETE"


def scene_names() -> list[str]:
    """Name the built-in scenes by their YAML files, since importing the scenes takes a while."""
    folder = Path(workers.scenes.__file__).parent
    return sorted(path.stem for path in folder.glob("*.yaml"))


def complete_scene(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    return [name for name in scene_names() if name.startswith(start)]


def complete_env(
    _context: click.Context, _parameter: click.Parameter, start: str
) -> list[CompletionItem]:
    """Complete `--env`. A path comes before a scene, so that `bu` still finds `builds`."""
    scenes = [f"builtin:{name}" for name in scene_names()]
    matches = [CompletionItem(scene) for scene in scenes if scene.startswith(start)]
    if matches and not any(Path().glob(f"{start}*")):
        return matches
    return [CompletionItem(start, type="file")]


def complete_file(
    _context: click.Context, _parameter: click.Parameter, start: str
) -> list[CompletionItem]:
    """Let the shell complete a path, for a value that may also be something else."""
    return [CompletionItem(start, type="file")]


def complete_folder(
    _context: click.Context, _parameter: click.Parameter, start: str
) -> list[CompletionItem]:
    """Let the shell complete a folder, for a value that may also be something else."""
    return [CompletionItem(start, type="dir")]


@add_completion_class
class _Bash(BashComplete):
    """bash splits `builtin:ball` into three words, and replaces only the text after the colon."""

    @override
    def get_completion_args(self) -> tuple[list[str], str]:
        args, incomplete = super().get_completion_args()
        words: list[str] = []
        for word in (*args, incomplete):
            previous = words[-1] if words else ""
            is_colon = word == ":" and previous != ""
            follows_colon = word != "" and previous.endswith(":")
            if is_colon or follows_colon:
                words[-1] += word
            else:
                words.append(word)
        return words[:-1], words[-1]

    @override
    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem[str]]:
        before_colon, colon, _ = incomplete.rpartition(":")
        kept_by_bash = before_colon + colon
        return [
            CompletionItem(item.value.removeprefix(kept_by_bash), type=item.type)
            for item in super().get_completions(args, incomplete)
        ]


@add_completion_class
class _PowerShell(PowerShellComplete):
    """click reads the command line by the rules of POSIX, which do not fit Windows' paths."""

    @override
    def get_completion_args(self) -> tuple[list[str], str]:
        # The backslash that ends `results\` must not escape the space after it.
        words = split_arg_string(os.environ["COMP_WORDS"].replace("\\", "/"))
        position = int(os.environ["COMP_CWORD"])
        incomplete = words[position] if position < len(words) else ""
        return words[1:position], incomplete

    @override
    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem[str]]:
        # Given no answer, PowerShell completes paths itself, and quotes those with spaces.
        items = super().get_completions(args, incomplete)
        return [item for item in items if item.type == "plain"]
