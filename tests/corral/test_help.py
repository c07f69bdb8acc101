"""Every command's help is complete, true, and quick to show."""

import re
import shlex
import subprocess
from itertools import takewhile
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from corral.cli.main import cli
from tests.support.processes import ROOT, python
from trainer_service import __version__
from workers.envs.unity.environment import EDITOR_PORT

SLOW_TO_IMPORT = {"grpc", "numpy", "onnx", "pydantic", "ray", "rich", "torch", "yaml"}
MAX_UNGROUPED_FLAGS = 8
SHOW_ALL_HELP = """
import os, sys
from corral.__main__ import main

def corral(*words):
    sys.argv[1:] = words
    try:
        main()
    except SystemExit as exited:
        assert exited.code == 0, words

commands = sys.argv[1:]
corral("--help")
corral("--version")
for command in commands:
    corral(command, "--help")
corral("completion", "zsh")
os.environ |= {"_CORRAL_COMPLETE": "bash_complete", "COMP_CWORD": "3"}
for line in ("corral train --env builtin", "corral evaluate run --e", "corral play -- b"):
    os.environ["COMP_WORDS"] = line
    corral()
print(*sys.modules, file=sys.stderr)
"""

every_command = pytest.mark.parametrize("command", cli.commands.values(), ids=list(cli.commands))


def show_help(*words):
    result = CliRunner().invoke(cli, [*words, "--help"], prog_name="corral", terminal_width=79)
    assert result.exit_code == 0, result.output
    return result.output


def shown_examples(*words):
    """Return the words of each example, as far as a pipe or a redirection."""
    _, _, examples = show_help(*words).partition("\nExamples:\n")
    lines = re.findall(r"(?m)^ +corral (.*)", examples.replace("\\\n", ""))
    split_lines = [shlex.split(line, comments=True) for line in lines]
    return [list(takewhile(lambda word: word not in "|>", line)) for line in split_lines]


def create_named_paths(words):
    """Some arguments must exist. The examples name all of those within a folder."""
    for word in words:
        if re.fullmatch(r"\w+(/[\w.-]+)+", word):
            path = Path(word)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix:
                path.touch()
            else:
                path.mkdir(exist_ok=True)


def visible_flags(command):
    options = [param for param in command.params if isinstance(param, click.Option)]
    return [option for option in options if not option.hidden]


def is_sentence(help):
    text, _, _default = (help or "").partition("[default")
    return len(text.split()) >= 3 and text.rstrip().endswith(".")


@pytest.mark.parametrize("name", [None, *cli.commands])
def test_every_example_parses(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = shown_examples(name) if name else shown_examples()
    assert examples
    assert name is None or name in [example[0] for example in examples]
    for command, *words in examples:
        create_named_paths(words)
        assert cli.commands[command].make_context(command, words).args == []


@every_command
def test_a_command_and_each_of_its_flags_has_a_sentence_of_help(command):
    assert is_sentence(command.get_short_help_str(limit=200))
    lacking = [flag.opts[0] for flag in visible_flags(command) if not is_sentence(flag.help)]
    assert lacking == []


@every_command
def test_a_command_with_many_flags_groups_them(command):
    ungrouped = [flag for flag in visible_flags(command) if getattr(flag, "group", None) is None]
    assert len(ungrouped) <= MAX_UNGROUPED_FLAGS


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("evaluate", "--episodes"),
        ("export", "--output"),
        ("distill", "--hidden-units"),
        ("worker", "--learner"),
    ],
)
def test_a_commands_own_flags_come_before_the_shared_flags(name, flag):
    shown_flags = re.findall(r"(?m)^  (--[\w-]+)", show_help(name))
    assert shown_flags[0] == flag


def test_the_main_help_starts_with_train_and_shows_each_summary_whole():
    shown = show_help()
    assert re.findall(r"(?m)^  (\w+)  +(.*)", shown)[0][0] == "train"
    for name, command in cli.commands.items():
        summary = re.escape(command.get_short_help_str(limit=200))
        assert re.search(rf"(?m)^  {name} +{summary}$", shown)


def test_the_version_is_shown():
    assert CliRunner().invoke(cli, ["--version"]).output == f"corral, version {__version__}\n"


def test_play_calls_the_port_on_which_a_trainer_waits_for_the_editor():
    assert cli.commands["play"].make_context("play", ["ball"]).params["port"] == EDITOR_PORT


@pytest.mark.slow
def test_help_and_completion_import_no_library_that_is_slow_to_load():
    command = [*python(SHOW_ALL_HELP), *cli.commands]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    imported = set(result.stderr.split())
    assert "cloup" in imported
    assert imported & SLOW_TO_IMPORT == set()
