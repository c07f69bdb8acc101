"""Files that `mlagents-learn` trains with, and files that nothing could."""

from pathlib import Path

import pytest

from tests.support.in_process import run_settings, train
from tests.support.processes import ROOT
from trainer_service.config.loading import load_configuration
from trainer_service.core.errors import CorralError


def behavior(load, text, **options):
    return load(f"behaviors:\n  A: {{{text}}}", **options).behaviors["A"]


def at(settings, path):
    for key in path.split("."):
        settings = getattr(settings, key)
    return settings


@pytest.mark.parametrize(
    ("path", "written", "expected"),
    [
        ("self_play.team_change", 0, None),
        ("self_play.swap_steps", 0, 2000),
        ("self_play.play_against_latest_model_ratio", 1.5, 1),
        ("checkpoint_interval", -1, 500_000),
        ("time_horizon", 0, 1),
        ("max_steps", 1000.5, 1000),
        ("hyperparameters.buffer_size", 2048.7, 2048),
        ("hyperparameters.beta", -0.01, 0),
        ("hyperparameters.lambd", 1.2, 1),
        ("network_settings.num_layers", -1, 0),
        ("network_settings.normalize", "ture", True),
        ("reward_signals.extrinsic.gamma", 1.01, 1),
    ],
)
def test_an_invalid_value_that_mlagents_takes_is_replaced_with_a_warning(
    load, caplog, path, written, expected
):
    text = ": {".join(path.split(".")) + f": {written}" + "}" * path.count(".")
    assert at(behavior(load, text), path) == expected
    (warning,) = caplog.messages
    assert f"config.yaml:2: behaviors.A.{path}: " in warning
    with pytest.raises(CorralError, match=f"--set behaviors.A.{path}"):
        behavior(load, "", assignments=[f"behaviors.A.{path}={written}"])


def test_an_infinite_threshold_and_a_samplers_numbers_load(load):
    parameters = load("""
default_settings: {}
environment_parameters:
  size: {sampler_type: Gaussian, sampler_parameters: {st_dev: -1, seed: -7}}
  level:
    curriculum:
    - {name: no, value: 0, completion_criteria: {behavior: A, measure: Reward, threshold: .inf}}
    - {name: last, value: 1}
""").environment_parameters
    assert parameters["size"].curriculum[0].value.values == (1, 0)
    assert parameters["level"].curriculum[0].completion_criteria.threshold > 1e38


def test_the_names_of_choices_take_any_letter_case(load, caplog):
    text = """
default_settings: {hyperparameters: {beta: 0.1}}
behaviors:
  A:
    hyperparameters: {learning_rate_schedule: Constant}
    network_settings: {vis_encode_type: ResNet, goal_conditioning_type: NONE}
    reward_signals: {Extrinsic: {gamma: 0.5}, RND: {}}
  B: {trainer_type: SAC}
env_settings: {uncompressed_image_order: CHW}
"""
    lower = text.lower().replace("a:\n", "A:\n").replace(" b:", " B:")
    assert load(text).to_yaml() == load(lower).to_yaml()
    assert load("default: {trainer: PPO}").default_settings.trainer_type == "ppo"
    assert not caplog.records


def test_a_tagged_file_with_no_behaviors_loads(load):
    tag = "!!python/object/apply:mlagents.trainers.settings.DefaultTrainerDict"
    assert load(f"behaviors: {tag}\n- !!python/name:mlagents.Settings ''\n").behaviors == {}


def test_a_run_trains_and_saves_with_counts_past_64_bits(tmp_path):
    never = dict.fromkeys(
        ("max_steps", "time_horizon", "summary_freq", "checkpoint_interval"), "2e31"
    )
    run = train(run_settings(tmp_path, behavior=never | {"target_reward": -1e9}))
    assert run.learner.outcome.error is None
    assert run.behavior("Ferry").max_steps == 2**63 - 1
    assert load_configuration(run.folder.configuration).settings.default_settings.max_steps == 2e31


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"behaviors: {{A: {{max_steps: 0x{'f' * 9000}}}}}", "max_steps: a number has over 300"),
        (f"checkpoint_settings: {{run_id: 0{'7' * 9000}}}", "run_id: a number has over 300"),
        ("behaviors:\n" + "".join(f"  B{n}:\n" for n in range(20_000)), "lists 20,000 behaviors"),
        ("behaviors: {A: {network_settings: {hidden_units: 100000}}}", "hidden_units: .* 32768"),
        ("behaviors: {A: {network_settings: {num_layers: 100000}}}", "num_layers: .* 256"),
        ("behaviors: {A: {network_settings: {memory: {memory_size: 30000}}}}", "3,462 MiB"),
        (
            "behaviors: {A: {reward_signals: {rnd: {network_settings: {hidden_units: 20000}}}}}",
            "rnd.network_settings.hidden_units: this network would take at least 1,525 MiB",
        ),
    ],
    ids=["hex", "octal", "behaviors", "units", "layers", "memory", "signal"],
)
def test_what_is_too_large_is_refused_before_anything_is_built(load, text, message):
    with pytest.raises(CorralError, match=message):
        load(text)


def test_a_huge_number_is_refused_in_an_assignment_too(load):
    with pytest.raises(CorralError, match="over 300 digits"):
        behavior(load, "", assignments=[f"behaviors.A.max_steps=0x{'f' * 9000}"])


def test_paths_written_on_windows_are_found(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("Demos/x.demo", "odd\\name.demo"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    settings = load(r"""
behaviors:
  A:
    init_path: .\results\old\A
    behavioral_cloning: {demo_path: demos\X.demo}
    reward_signals: {gail: {demo_path: odd\name.demo}}
env_settings: {env_path: Builds\Game.exe}
checkpoint_settings: {results_dir: out\runs, run_id: a\b, initialize_from: a\c}
""")
    own = settings.behaviors["A"]
    options = settings.checkpoint_settings
    assert list(own.demo_paths.values()) == [Path("odd\\name.demo"), Path("Demos/x.demo")]
    assert (own.init_path, settings.env_settings.env_path) == (
        Path("results/old/A"),
        str(Path("Builds/Game.exe")),
    )
    assert (options.run_id, options.initial_run) == (str(Path("a/b")), Path("out/runs/a/c"))


def test_the_image_order_in_a_stored_file_counts_only_if_it_was_chosen(load):
    stored = (ROOT / "tests/fixtures/format-1/configuration.yaml").read_text()
    assert load(stored).env_settings.uncompressed_image_order is None
    assert load(stored.replace("hwc", "chw")).env_settings.uncompressed_image_order == "chw"
    chosen = load("env_settings: {uncompressed_image_order: hwc}")
    assert load(chosen.to_yaml()).env_settings.uncompressed_image_order == "hwc"
    with pytest.raises(CorralError, match="newer corral"):
        load("format_version: 99")
