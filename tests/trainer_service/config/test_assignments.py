import pytest

from trainer_service.core.errors import CorralError

FILE = """
behaviors:
  Ball v1.2: {max_steps: 10, self_play: {window: 3}}
  Goalie: {hyperparameters: {beta: 0.5}}
environment_parameters:
  size:
    curriculum:
      - {name: a, value: 1, completion_criteria: {behavior: Goalie}}
      - {name: b, value: 2}
"""


def test_any_setting_can_be_changed_added_or_switched_off(load):
    settings = load(
        FILE,
        assignments=[
            "behaviors.Goalie.hyperparameters.learning_rate=1e-3",
            "behaviors.Goalie.network_settings.memory={memory_size: 8}",
            "behaviors.Ball v1.2.max_steps=5e6",
            "behaviors.Ball v1.2.self_play=null",
            "environment_parameters.size.curriculum.1.value=7",
            "env_settings.env_args=[--level, a=b]",
            "checkpoint_settings.run_id=2024-01-02",
        ],
    )
    ball, goalie = settings.behaviors.values()
    assert (goalie.hyperparameters.learning_rate, goalie.hyperparameters.beta) == (1e-3, 0.5)
    assert (goalie.policy.memory_size, ball.max_steps, ball.self_play) == (8, 5_000_000, None)
    assert settings.environment_parameters["size"].curriculum[1].value.values == (7,)
    assert settings.env_settings.env_args == ("--level", "a=b")
    assert settings.checkpoint_settings.run_id == "2024-01-02"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("debug", "takes KEY=VALUE"),
        ("behaviors..max_steps=1", "takes KEY=VALUE"),
        ("behaviors.Goale.max_steps=1", "no behavior 'Goale'. Did you mean 'Goalie'"),
        ("behaviors.Goalie.hyperparameters.beta=-1", "^--set behaviors.Goalie.hyperparameters.b"),
        ("behaviors.Goalie.network_settings.hiden_units=1", "Did you mean 'hidden_units'"),
        ("behaviors.Goalie.hyperparameters.beta.x=1", "there is a value where 'x'"),
        ("environment_parameters.size.curriculum.2.value=1", "must be a number below 2"),
        ("debug=[", "not valid YAML"),
        ("debug=&a [*a]", "not valid YAML"),
        (
            "environment_parameters.size.curriculum.0.completion_criteria.measure=elo",
            "'Goalie' has no ELO without self_play",
        ),
        (
            "environment_parameters.size.curriculum.0.completion_criteria.measure=stat",
            "go together",
        ),
    ],
)
def test_a_mistake_is_refused_by_name(load, assignment, message):
    with pytest.raises(CorralError, match=message):
        load(FILE, assignments=[assignment])


@pytest.mark.parametrize(
    ("defaults", "expected"),
    [("{}", ["extrinsic", "curiosity"]), ("{reward_signals: {rnd: {}}}", ["rnd", "curiosity"])],
)
def test_an_added_reward_signal_joins_those_that_were_implied(load, defaults, expected):
    added = ["behaviors.A.reward_signals.curiosity.strength=0.1"]
    settings = load(f"default_settings: {defaults}\nbehaviors: {{A: }}", assignments=added)
    assert {name for name, own in settings.behaviors["A"].reward_signals if own} == set(expected)
