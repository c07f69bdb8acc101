"""Users' text in printed commands, in spreadsheets and in settings."""

import csv
import io
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_settings
from corral.tuning.ranges import assignments_for
from tests.support.processes import IS_WINDOWS
from trainer_service.config.loading import load_configuration
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.formulas import escape_formulas, unescape_formulas
from trainer_service.core.stats.run_stats import Summary
from trainer_service.stats.csv_writer import _encode_summary

ODD = {"behaviors": {"Speed=2": {}, "v1.5": {}}}


def test_a_printed_command_gives_the_shell_its_words_again():
    words = ["R&D/Game(1).x86_64", "a b", "", "$HOME;x", "it's", 'say "a&b"', "C:\\My Dir\\", "^|>"]
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    shell = subprocess.run(
        command_line([*echo, *words]), shell=True, capture_output=True, check=True
    )
    assert json.loads(shell.stdout) == words


@pytest.mark.skipif(IS_WINDOWS, reason="the test above asks the real shell")
def test_on_windows_a_command_has_double_quotes_only_where_needed(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    words = ["--env", "C:\\a\\b.exe", "R&D", "My Dir\\"]
    assert command_line(words) == '--env C:\\a\\b.exe "R&D" "My Dir\\\\"'


@pytest.mark.slow
def test_init_prints_a_command_that_can_be_pasted(commands):
    flags = "--env builtin:ball --timeout-wait 300"
    output = commands.succeed("init", "R&D.yaml", *flags.split(), "--seconds", 0)
    quoted = '"R&D.yaml"' if IS_WINDOWS else "'R&D.yaml'"
    assert f"Train with: corral train {quoted} {flags}" in output


def test_a_stat_is_text_in_a_spreadsheet_that_splits_at_semicolons():
    row = _encode_summary(Summary("B", 1, 1.0, {"a;=2+2;b": 1.0})).decode()
    assert row.split(";")[1] == "'=2+2"


@given(st.text("a=+-@;,' \"", max_size=8))
def test_no_name_becomes_a_formula_and_each_is_read_back(name):
    line = io.StringIO()
    csv.writer(line).writerow(["B", escape_formulas(name), 1])
    for delimiter in ",;":
        (cells,) = csv.reader([line.getvalue()], delimiter=delimiter)
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert unescape_formulas(escape_formulas(name)) == name


def test_python_sets_a_behavior_whose_name_has_an_equals_sign():
    changes = {"behaviors.Speed=2.max_steps": 7, "env_settings.env_args": ["\U0001f600", "a\x85b"]}
    settings = resolve_settings(RunRequest.from_keywords(ODD, {"set": changes}))
    assert settings.behaviors["Speed=2"].max_steps == 7
    assert settings.env_settings.env_args == ("\U0001f600", "a\x85b")


def test_a_search_reaches_such_behaviors():
    searched = assignments_for(
        {"beta": 1e-5, "normalize": "true"}, load_configuration(ODD).settings
    )
    for behavior in load_configuration(ODD, assignments=list(searched)).settings.behaviors.values():
        assert (behavior.hyperparameters.beta, behavior.network_settings.normalize) == (1e-5, True)
