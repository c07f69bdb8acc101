"""Tab completion, through the environment variables with which a shell asks for it."""

import shutil
import subprocess

import pytest
from click.testing import CliRunner

from corral.cli.main import cli
from tests.support.processes import CORRAL, posix_only, write_script
from workers.scenes.catalog import SCENES

PRESS_TAB_IN_BASH = """
eval "$(./corral completion bash)"
COMP_WORDS=(corral train --env builtin : fe)
COMP_CWORD=5
_corral_completion ./corral
echo "${COMPREPLY[@]}"
"""


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ask(shell, line):
    """Press Tab at the end of a line, and return the lines of corral's answer."""
    words = line.split(" ")
    cursor = words[-1] if shell == "fish" else str(len(words) - 1)
    env = {"_CORRAL_COMPLETE": f"{shell}_complete", "COMP_WORDS": line, "COMP_CWORD": cursor}
    result = CliRunner().invoke(cli, prog_name="corral", env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output.strip().splitlines()


def complete(shell, line):
    """Return each suggestion, or "<file>" or "<dir>" where the shell should suggest paths."""
    answer = ask(shell, line)
    if shell in ("zsh", "powershell"):
        items = zip(answer[::3], answer[1::3], strict=True)
    else:
        items = [item.partition("\t")[0].split(",", 1) for item in answer]
    return [value if kind == "plain" else f"<{kind}>" for kind, value in items]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("corral e", ["evaluate", "exploit", "export"]),
        ("corral evaluate run --all", ["--all-checkpoints"]),
        ("corral train --run-i", ["--run-id"]),
        ("corral export missing --engine s", ["sentis"]),
        ("corral play ", sorted(SCENES)),
        ("corral play fe", ["fencing", "ferry"]),
        ("corral completion p", ["powershell"]),
        ("corral play -", ["--mlagents-port", "-h", "--help"]),
    ],
)
def test_commands_flags_choices_and_scenes_complete(shell, line, expected):
    assert sorted(complete(shell, line)) == sorted(expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("corral train c", "<file>"),
        ("corral train --env Bui", "<file>"),
        ("corral train --results-dir r", "<file>"),
        ("corral evaluate a.onnx --versus r", "<file>"),
        ("corral evaluate a.onnx r", "<file>"),
        ("corral stats r", "<dir>"),
        ("corral stats run --token-file t", "<file>"),
        ("corral ui r", "<dir>"),
        ("corral pull run --output A", "<dir>"),
    ],
)
def test_the_shell_is_asked_to_complete_paths(line, expected):
    assert complete("zsh", line) == [expected]
    assert complete("powershell", line) == []  # PowerShell then completes paths by itself.


@pytest.mark.parametrize("command", ["train", "init", "evaluate", "worker", "tune"])
def test_env_completes_the_built_in_scenes(command):
    line = f"corral {command} --env builtin:fe"
    assert complete("zsh", line) == ["builtin:fencing", "builtin:ferry"]


def test_a_build_comes_before_the_scenes_that_start_alike(tmp_path):
    assert len(complete("zsh", "corral train --env bu")) == len(SCENES)
    (tmp_path / "builds").mkdir()
    assert complete("zsh", "corral train --env bu") == ["<file>"]
    assert len(complete("zsh", "corral train --env built")) == len(SCENES)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("corral train --env built", [f"builtin:{name}" for name in sorted(SCENES)]),
        ("corral train --env builtin :", sorted(SCENES)),
        ("corral train --env builtin : fe", ["fencing", "ferry"]),
        ("corral stats localhost : 7600 --js", ["--json"]),
    ],
)
def test_bash_completes_a_word_that_it_has_split_at_a_colon(words, expected):
    assert complete("bash", words) == expected


def test_powershell_completes_after_a_path_that_ends_in_a_backslash():
    assert complete("powershell", "corral stats .\\results\\first\\ --js") == ["--json"]


def test_a_line_that_would_be_refused_still_completes():
    assert "train" in complete("bash", "corral config.yaml tr")
    assert complete("bash", "corral evaluate run --min-stat x --js") == ["--json"]


@pytest.mark.parametrize("shell", ["zsh", "fish", "powershell"])
def test_the_script_for_a_shell_asks_in_that_shells_format(shell):
    script = CliRunner().invoke(cli, ["completion", shell]).output
    assert "_CORRAL_COMPLETE" in script
    assert f"{shell}_complete" in script


@pytest.mark.slow
@posix_only("bash")
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_script_completes_in_a_real_bash(tmp_path):
    write_script(tmp_path / "corral", CORRAL)
    output = subprocess.check_output(["bash", "--norc", "-c", PRESS_TAB_IN_BASH], text=True)
    assert output.split() == ["fencing", "ferry"]
