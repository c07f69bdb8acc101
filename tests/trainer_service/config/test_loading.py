import pytest
import yaml

from trainer_service.config.loading import load_settings
from trainer_service.core.errors import CorralError


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, encoding="utf-8", **options):
        path = tmp_path / "config.yaml"
        path.write_bytes(text.encode(encoding))
        return load_settings(path, flags, **options)

    return load


def test_defaults_are_those_of_mlagents():
    behavior = load_settings(None).for_behavior("Any")
    hyper = behavior.hyperparameters
    assert (hyper.batch_size, hyper.buffer_size, hyper.num_epoch) == (1024, 10240, 3)
    assert (hyper.learning_rate, hyper.beta, hyper.epsilon, hyper.lambd) == (3e-4, 0.005, 0.2, 0.95)
    assert (behavior.max_steps, behavior.time_horizon, behavior.summary_freq) == (5e5, 64, 5e4)
    assert behavior.reward_signals["extrinsic"].gamma == 0.99


def test_a_behavior_is_merged_over_default_settings(load):
    settings = load("""
        default_settings: {hyperparameters: {batch_size: 7, beta: 0.5}, max_steps: 9}
        behaviors:
          Own: {hyperparameters: {beta: 0.25, learning_rate_schedule: constant}}
          Commented: {hyperparameters: }
    """)
    own = settings.for_behavior("Own")
    assert (own.hyperparameters.batch_size, own.hyperparameters.beta, own.max_steps) == (7, 0.25, 9)
    assert own.hyperparameters.epsilon_schedule == own.hyperparameters.beta_schedule == "constant"
    assert settings.for_behavior("Commented").hyperparameters.batch_size == 7
    assert settings.for_behavior("Unlisted").hyperparameters.beta == 0.5


def test_an_unlisted_behavior_is_an_error_without_default_settings(load):
    with pytest.raises(CorralError, match="named 'Bal', but the configuration lists 'Ball'"):
        load("behaviors: {Ball: }").for_behavior("Bal")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_alike_however_they_were_saved(load, encoding, newline):
    lines = [
        "behaviors:  # café",
        "  Bär:",
        "    max_steps: 5e6",
        "    time_horizon: '32' ",
        "    hyperparameters: {learning_rate: 1e-4}",
        "    network_settings:",
    ]
    behavior = load(newline.join(lines), encoding=encoding).behaviors["Bär"]
    assert (behavior.max_steps, behavior.time_horizon) == (5_000_000, 32)
    assert behavior.hyperparameters.learning_rate == 1e-4


def test_names_that_look_like_other_types_stay_text(load):
    settings = load("behaviors: {2048: {}, On: {}}\ncheckpoint_settings: {run_id: 2026-01-02}")
    assert list(settings.behaviors) == ["2048", "On"]
    assert settings.checkpoint_settings.run_id == "2026-01-02"


def test_flags_override_only_their_own_keys(load):
    text = "env_settings: {env_path: a, num_envs: 2, seed: 5}"
    env = load(text, {"env_settings": {"num_envs": "3"}}).env_settings
    assert (env.env_path, env.num_envs, env.seed) == ("a", 3, 5)


@pytest.mark.parametrize("flags", [{}, {"env_settings": {"seed": "-1"}}])
def test_an_unset_seed_is_chosen(flags):
    assert 0 <= load_settings(None, flags).env_settings.seed < 10_000


def test_deterministic_reaches_unlisted_behaviors_too(load):
    settings = load("default_settings: {}\nbehaviors: {A: {}}", deterministic=True)
    assert all(settings.for_behavior(name).network_settings.deterministic for name in "AB")


@pytest.mark.parametrize(
    ("in_file", "flags", "expected"),
    [
        ("{resume: true, initialize_from: a}", {}, (True, None)),
        ("{resume: true}", {"initialize_from": "a"}, (False, "a")),
        ("{initialize_from: a}", {"resume": True}, (True, None)),
        ("{}", {"load_model": True}, (True, None)),
    ],
)
def test_resume_beats_initialize_from_unless_that_is_the_flag(load, in_file, flags, expected):
    settings = load(f"checkpoint_settings: {in_file}", {"checkpoint_settings": flags})
    options = settings.checkpoint_settings
    assert (options.resume, options.initialize_from) == expected


def test_even_checkpoints_spread_over_the_run(load):
    text = "behaviors: {A: {max_steps: 1000, keep_checkpoints: 4, even_checkpoints: true}}"
    assert load(text).behaviors["A"].steps_between_checkpoints == 250


def test_resolved_settings_load_back_unchanged(load):
    settings = load("""
        behaviors: {A: {max_steps: 5}}
        environment_parameters:
          mass: 2
          size: {sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1, 2], [5, 6]]}}
    """)
    again = load(yaml.safe_dump(settings.model_dump(mode="json")))
    assert again.model_dump() == settings.model_dump()
    assert again.environment_parameters["size"].curriculum[0].value.values == (1, 2, 5, 6)


def test_a_key_that_mlagents_ignores_is_a_warning(load, caplog):
    settings = load("behaviors:\n  A:\n    network_settings:\n      hidden_unit: 5\n")
    assert settings.behaviors["A"].network_settings.hidden_units == 128
    assert "config.yaml:4: behaviors.A.network_settings.hidden_unit" in caplog.text
    assert "Did you mean 'hidden_units'?" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "behaviors:\n  A:\n    hyperparameters:\n      batchsize: 1",
            r"config.yaml:4: behaviors.A.hyperparameters.batchsize: .* Did you mean 'batch_size'",
        ),
        ("behaviours: {}", "Did you mean 'behaviors'"),
        ("behaviors: {A: {batch_size: 1}}", "It belongs under 'hyperparameters'"),
        ("behaviors: {A: {reward_signals: {extrinsic: {gama: 1}}}}", "Did you mean 'gamma'"),
        ("behaviors: {A: {max_steps: lots}}", "max_steps: .* integer.*, not 'lots'"),
        ("behaviors: {A: {max_steps: 1.5}}", "max_steps: .* integer"),
        ("behaviors: {A: {hyperparameters: {batch_size: 0}}}", "greater than or equal to 1"),
        ("behaviors: {A: {hyperparameters: {beta: .nan}}}", "finite"),
        ("behaviors: {A: 3}", "behaviors.A: expected indented"),
        ("behaviors:\n\tA: {}", "config.yaml:2: invalid YAML.* not tabs"),
        ("", "holds no settings"),
        ("a: !!python/object/apply:os.getpid []", "Python tag .* not supported yet"),
        ("a: &a {b: *a}", "contains itself"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        ("env_settings: {num_envs: 2}", "needs a build"),
        ("environment_parameters: {mass: heavy}", "environment_parameters.mass: .* number"),
        ("environment_parameters: {mass: 1e60}", "environment_parameters.mass: .* less than"),
        ("environment_parameters: {größe: 1}", "only ASCII"),
        (
            "environment_parameters: {a: {sampler_type: uniform, sampler_parameters: {mean: 1}}}",
            "takes min_value and max_value, not mean",
        ),
        (
            (
                "environment_parameters:\n  a:\n    sampler_type: uniform\n"
                "    sampler_parameters: {min_value: 2}"
            ),
            "minimum 2 is above the maximum 1",
        ),
        (
            "environment_parameters: {a: {curriculum: [{name: x, value: 1}, {name: y, value: 2}]}}",
            "lesson 'x' needs completion_criteria",
        ),
        (
            (
                "environment_parameters:\n  a:\n    curriculum:\n"
                "    - {name: x, value: 1, completion_criteria: {behavior: B}}\n"
                "    - {name: y, value: 2}"
            ),
            "waits for the behavior 'B'",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(CorralError, match=message):
        load(text)


def test_a_bad_flag_is_named_as_a_flag():
    with pytest.raises(CorralError, match=r"^--num-areas: .*, not 'many'"):
        load_settings(None, {"env_settings": {"num_areas": "many"}})


@pytest.mark.parametrize(
    "behavior",
    [
        "{trainer_type: sac, hyperparameters: {tau: 0.1}}",
        "{trainer_type: poca}",
        "{network_settings: {memory: {memory_size: 8}}}",
        "{reward_signals: {curiosity: {strength: 0.1}}}",
        "{reward_signals: {gail: {demo_path: a.demo}}}",
        "{reward_signals: {rnd: {}}}",
        "{self_play: {window: 3}}",
        "{behavioral_cloning: {demo_path: a.demo}}",
    ],
)
def test_a_missing_feature_is_refused_in_one_line(load, behavior):
    with pytest.raises(CorralError, match=r"\A.*not supported yet\.\Z"):
        load(f"behaviors: {{A: {behavior}}}")
