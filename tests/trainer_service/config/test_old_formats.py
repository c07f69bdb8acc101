import logging

import pytest

from trainer_service.core.errors import CorralError

FLAT = """\
default:
  trainer: ppo
  batch_size: 64
  beta: 1.0e-2
  hidden_units: 32
  max_steps: 5.0e4
  use_recurrent: false
  sequence_length: 16
  memory_size: 8
  reward_signals:
    extrinsic: {gamma: 0.9}
Plain:
Recurrent:
  use_recurrent: true
  memory_size: 4
Imitator:
  pretraining: {demo_path: a.demo, steps: 10}
  reward_signals:
    gail: {demo_path: a.demo, encoding_size: 24}
Soft:
  trainer: sac
  tau: 0.5
Early:
  gamma: 0.5
  use_curiosity: true
  curiosity_strength: 0.25
  curiosity_enc_size: 12
"""


def test_the_flat_format_is_converted_with_a_notice(load, caplog):
    caplog.set_level(logging.INFO)
    settings = load(FLAT)
    plain, recurrent, imitator, soft, early = settings.behaviors.values()
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert "flat format" in caplog.text

    assert plain == settings.for_behavior("Unlisted")
    assert (plain.hyperparameters.beta, plain.max_steps) == (0.01, 50_000)
    assert (plain.network_settings.hidden_units, plain.network_settings.memory) == (32, None)
    network = recurrent.network_settings
    assert (network.sequence_length, network.memory_size) == (16, 4)
    assert list(imitator.reward_signals.enabled) == ["gail"], "blocks are merged shallowly"
    assert imitator.reward_signals.gail.network_settings.hidden_units == 24
    assert imitator.behavioral_cloning.steps == 10
    assert (soft.hyperparameters.tau, soft.hyperparameters.batch_size) == (0.5, 64)
    extrinsic, curiosity = early.reward_signals.enabled.values()
    assert (extrinsic.gamma, curiosity.strength) == (0.5, 0.25)
    assert curiosity.network_settings.hidden_units == 12


def test_the_converted_file_loads_back_the_same(load):
    settings = load(FLAT)
    assert load(settings.to_yaml()) == settings


def test_messages_point_into_the_flat_file_as_it_was_written(load, caplog):
    load(FLAT + "  hiden_units: 3\n")
    assert "config.yaml:28: Early.hiden_units: unknown key" in caplog.text
    assert "Did you mean 'hidden_units'?" in caplog.text
    with pytest.raises(CorralError, match=r"\A.*config.yaml:15: Recurrent.memory_size: .*of 2.*\Z"):
        load(FLAT.replace("memory_size: 4", "memory_size: 5"))
    with pytest.raises(CorralError, match=r"config.yaml:21: Soft.trainer: .*not 'offline_bc'"):
        load(FLAT.replace("sac", "offline_bc"))


def test_old_spellings_are_read_with_a_warning(load, caplog):
    behavior = load("""
        behaviors:
          A:
            framework: pytorch
            network_settings: {conditioning_type: none}
            self_play: {play_against_current_self_ratio: 0.25}
    """).behaviors["A"]
    assert behavior.network_settings.goal_conditioning_type == "none"
    assert behavior.self_play.play_against_latest_model_ratio == 0.25
    assert [message.partition(".yaml:")[2].split(":")[0] for message in caplog.messages] == [
        "4",
        "5",
        "6",
    ]


@pytest.mark.parametrize("count", [0, 7])
def test_spare_updates_still_loads_and_warns_only_if_it_asks_for_any(load, caplog, count):
    text = f"behaviors: {{A: {{trainer_type: sac, hyperparameters: {{spare_updates: {count}}}}}}}"
    assert load(text).behaviors["A"].trainer_type == "sac"
    assert ("spare_updates: ignored" in caplog.text) == (count > 0)


@pytest.mark.parametrize(
    ("keys", "width", "warns"),
    [
        ("encoding_size: 7", 7, False),
        ("encoding_size: null, network_settings: {hidden_units: 9}", 9, False),
        ("encoding_size: 9, network_settings: {hidden_units: 9}", 9, False),
        ("encoding_size: 7, network_settings: {hidden_units: 9}", 9, True),
        ("network_settings: {memory: {memory_size: 2}}", 128, True),
    ],
)
def test_encoding_size_counts_only_without_network_settings(load, caplog, keys, width, warns):
    settings = load(f"behaviors: {{A: {{reward_signals: {{rnd: {{{keys}}}}}}}}}")
    network = settings.behaviors["A"].reward_signals.rnd.network_settings
    assert (network.hidden_units, network.memory, "ignored" in caplog.text) == (width, None, warns)


OLD_PARAMETERS = """
    behaviors: {A: }
    curriculum:
      A: {measure: progress, thresholds: [0.1, 0.3], parameters: {height: [1, 2, 4]}}
    parameter_randomization:
      resampling-interval: 500
      mass: {sampler-type: uniform, min_value: 3, max_value: 5}
      size: {sampler_type: gaussian, sampler_parameters: {mean: 6}}
"""


def test_curricula_and_samplers_of_releases_17_and_18_become_environment_parameters(load):
    parameters = load(OLD_PARAMETERS).environment_parameters
    values = {name: [each.value.values for each in p.curriculum] for name, p in parameters.items()}
    assert values == {"height": [(1,), (2,), (4,)], "mass": [(3, 5)], "size": [(6, 1)]}
    criteria = parameters["height"].curriculum[1].completion_criteria
    assert (criteria.behavior, criteria.measure, criteria.threshold) == ("A", "progress", 0.3)
    assert (criteria.min_lesson_length, criteria.signal_smoothing) == (1, False)
    with pytest.raises(CorralError, match=r"yaml:4: curriculum.A.parameters.height: expected one"):
        load(OLD_PARAMETERS.replace("2, 4", "2"))
