"""The table of options, and what is derived from it."""

import subprocess
import sys
from functools import reduce
from typing import Annotated, TypedDict

import click
import numpy as np
import pytest
from click.testing import CliRunner

import corral
from corral.cli.job import job_flags
from corral.cli.main import cli
from corral.cli.run_flags import flags_of
from corral.runtime.options import manual
from corral.runtime.options.declaration import Group, Option, read_table
from corral.runtime.options.table import OPTIONS, TrainOptions
from corral.runtime.options.values import read_options
from corral.runtime.request import RunRequest
from corral.runtime.settings.auto_flag import AutoFlag
from corral.runtime.settings.overlay import overlay_settings
from corral.runtime.settings.remembered import Command, Remembered, recall
from tests.support.processes import ROOT, tokens_at
from trainer_service.config.run import RunSettings
from trainer_service.runs.stored_run import StoredRun
from trainer_service.transport.tokens import TOKEN_VARIABLE

UNLISTED = (Group.OBSOLETE, Group.INTERNAL)
LISTED = {keyword: option for keyword, option in OPTIONS.items() if option.group not in UNLISTED}


def test_the_manuals_page_is_current():
    page = (ROOT / manual.PAGE).read_text("utf-8")
    assert page == manual.render_page(), f"{manual.PAGE} is stale. Rewrite it: {manual.COMMAND}"


def test_an_editor_completes_every_flag_that_the_help_lists():
    assert TrainOptions.__optional_keys__ == LISTED.keys()


@pytest.mark.parametrize(
    "name", sorted({name for each in OPTIONS.values() for name in each.commands})
)
def test_a_command_has_each_flag_that_the_table_gives_it_once(name):
    command = cli.get_command(click.Context(cli), name)
    flags = [flag for parameter in command.params for flag in parameter.opts]
    assert len(flags) == len(set(flags))
    assert {option.flag for option in OPTIONS.values() if name in option.commands} <= set(flags)


def test_each_yaml_key_exists_and_has_the_default_that_the_help_shows():
    defaults = RunSettings(default_settings={})
    for option in LISTED.values():
        if option.key is None:
            continue
        default = reduce(
            lambda section, key: section and getattr(section, key), option.key.split("."), defaults
        )
        if default not in (None, False, ()):
            assert option.default == str(default).removesuffix(".0"), option.flag


def test_the_help_names_the_variable_that_holds_the_token():
    assert TOKEN_VARIABLE in OPTIONS["token_file"].help


def test_the_help_is_grouped_with_the_common_flags_first_and_ends_with_examples():
    text = CliRunner().invoke(cli, ["train", "--help"]).output
    headings = [line for line in text.splitlines() if line.endswith(":") and line[0] != " "]
    expected = [f"{group.value}:" for group in Group if group not in UNLISTED]
    assert headings[: len(expected)] == expected
    assert text.rindex("Examples:") > text.rindex("--gpus-per-env")
    assert "--manifest" not in text


def test_a_command_shows_its_own_default():
    def run_id_help(command):
        return next(flag.help for flag in flags_of(command) if flag.name == "run_id")

    assert "[default: ppo]" in run_id_help("train")
    assert "-small]" in run_id_help("distill")


@pytest.mark.slow
def test_the_training_commands_load_no_slow_library():
    script = (
        "import sys, corral.cli.commands.training.train, corral.cli.commands.training.submit\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"numpy", "grpc", "torch", "yaml", "pydantic", "rich"} & set(loaded)


def test_every_public_name_is_listed_and_loads():
    assert set(corral.__all__) <= set(dir(corral))
    assert all(getattr(corral, name).__name__ == name for name in corral.__all__)


def test_a_type_that_no_flag_can_take_is_refused_at_once():
    class Table(TypedDict):
        odd: Annotated[complex | None, Option("Help.", Group.COMMON)]

    with pytest.raises(TypeError, match="complex"):
        read_table(Table)


def test_words_and_python_values_become_the_same_typed_values():
    typed = {"seed": 1000, "time_scale": 2.5, "num_envs": "auto", "run_id": "7", "resume_from": 0}
    words = {"seed": "1e3", "time_scale": "2.5", "num_envs": "AUTO", "run_id": "7"}
    python = {
        "seed": np.int64(1000),
        "time_scale": np.float32(2.5),
        "num_envs": "auto",
        "run_id": 7,
    }
    assert read_options(words | {"resume_from": "0"}) == typed
    assert read_options(python | {"resume_from": 0}) == typed


def test_only_what_the_user_chose_is_kept():
    values = {"seed": None, "force": False, "resume": np.False_, "no_graphics": np.True_}
    assert read_options(values | {"auto": False, "policy_lag": 0}) == {
        "no_graphics": True,
        "auto": False,
        "policy_lag": 0,
    }


def test_a_word_in_place_of_a_number_is_told_the_alternative():
    with pytest.raises(corral.CorralError, match=r"--resume-from: .*'last'. It may also be best"):
        read_options({"resume_from": "last"})


def test_a_job_gets_the_flags_that_its_configuration_cannot_hold_and_no_local_path():
    local = {"seed": 1, "auto": True, "token_file": "token", "torch": True}
    remote = {"policy_lag": 0, "plaintext": True, "tls_key": "/etc/key.pem", "resume_from": "best"}
    assert job_flags(read_options(local | remote)) == [
        "--policy-lag=0",
        "--plaintext",
        "--tls-key=/etc/key.pem",
        "--resume-from=best",
    ]


def test_each_source_of_settings_overrides_those_before_it():
    keys = ["width", "height", "quality_level", "target_frame_rate", "capture_frame_rate"]
    file = {"default_settings": {}, "engine_settings": dict.fromkeys(keys, 1)}
    remembered = Remembered(
        assignments=[f"engine_settings.{key}=2" for key in keys[1:]],
        options=dict.fromkeys(keys[3:], 4),
    )
    assignments = [f"engine_settings.{key}=3" for key in keys[2:]]
    request = RunRequest.from_flags(file, assignments, dict.fromkeys(keys[4:], 5))
    settings = overlay_settings(request, AutoFlag.of(request), remembered=remembered).settings
    assert [getattr(settings.engine_settings, key) for key in keys] == [1, 2, 3, 4, 5]
    assert settings.engine_settings.time_scale == 20


def test_a_record_whose_numbers_are_text_is_read_as_numbers(tmp_path, monkeypatch):
    for name, value in tokens_at(tmp_path).items():
        monkeypatch.setenv(name, str(value))
    record = Command(flags={"num_envs": "4", "num_workers": 2, "time_scale": "7"})
    (tmp_path / "run_logs").mkdir()
    (tmp_path / "run_logs/command.json").write_bytes(record.to_signed_json())
    request = RunRequest.from_flags({"default_settings": {}}, [], {"env": "Game", "num_envs": 4})
    remembered = recall(request, StoredRun(tmp_path), AutoFlag.of(request))
    assert remembered.options == {"num_workers": 2, "time_scale": 7.0}
