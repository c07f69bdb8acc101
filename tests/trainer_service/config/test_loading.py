from itertools import pairwise

import pytest

from tests.support.processes import home_at
from trainer_service.config.loading import Draft, load_configuration
from trainer_service.config.parsing.document import Key
from trainer_service.core.errors import CorralError


def load_settings(*arguments):
    return load_configuration(*arguments).settings


def test_defaults_are_those_of_mlagents():
    behavior = load_settings(None).for_behavior("Any")
    hyper = behavior.hyperparameters
    assert (hyper.batch_size, hyper.buffer_size, hyper.num_epoch) == (1024, 10240, 3)
    assert (hyper.learning_rate, hyper.beta, hyper.epsilon, hyper.lambd) == (3e-4, 0.005, 0.2, 0.95)
    assert (behavior.max_steps, behavior.time_horizon, behavior.summary_freq) == (5e5, 64, 5e4)
    assert behavior.reward_signals.extrinsic.gamma == 0.99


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
    assert 0 <= load_settings(None, flags).with_seed().env_settings.seed < 10_000


def test_deterministic_reaches_unlisted_behaviors_too():
    forced = {"network_settings": {"deterministic": True}}
    settings = Draft({"default_settings": {}, "behaviors": {"A": {}}}).validate(forced).settings
    assert all(settings.for_behavior(name).network_settings.deterministic for name in "AB")


@pytest.mark.parametrize(
    ("in_file", "flags", "expected"),
    [
        ("{resume: true, initialize_from: a}", {}, (True, "a")),
        ("{resume: true}", {"initialize_from": "a"}, (False, "a")),
        ("{initialize_from: a}", {"resume": True}, (True, "a")),
        ("{}", {"load_model": True}, (True, None)),
    ],
)
def test_a_resume_in_the_file_yields_only_to_the_flag_initialize_from(
    load, in_file, flags, expected
):
    settings = load(f"checkpoint_settings: {in_file}", {"checkpoint_settings": flags})
    options = settings.checkpoint_settings
    assert (options.resume, options.initialize_from) == expected


def test_a_resume_that_yields_is_pointed_at(load, caplog):
    load("checkpoint_settings:\n  resume: true", {"checkpoint_settings": {"initialize_from": "a"}})
    assert "config.yaml:2: checkpoint_settings.resume: ignored" in caplog.text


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
    again = load(settings.to_yaml())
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
        ("behaviors: {A: {batch_size: 1}}", "It belongs directly under 'hyperparameters'"),
        ("behaviors: {A: {reward_signals: {extrinsic: {gama: 1}}}}", "Did you mean 'gamma'"),
        ("behaviors: {A: {max_steps: lots}}", "max_steps: .* integer.*, not 'lots'"),
        ("behaviors: {A: {max_steps: many}}", "max_steps: .* integer"),
        ("behaviors: {A: {network_settings: {hidden_units: 0}}}", "greater than or equal to 1"),
        ("behaviors: {A: {hyperparameters: {beta: .nan}}}", "finite"),
        ("behaviors: {A: 3}", "behaviors.A: expected indented"),
        ("behaviors:\n\tA: {}", "config.yaml:2: invalid YAML.* not tabs"),
        ("behaviors:\n  A:\n    max_steps:\xa01\n\n    threaded: no", "line 3.* no-break space"),
        ("behaviors:\n  A:\n    threaded: no\n    max_steps:\xa01\n", "line 4.* no-break space"),
        ("behaviors:\n  A:\n    max_steps:\u30001", r"yaml:2: .* ideographic space \(U\+3000"),
        ("behaviors:\n\xa0\xa0A:", "yaml:2: .* no-break space"),
        (r'env_settings: {env_path: "C:\Users\me"}', "backslashes in single quotes"),
        ("", "holds no settings"),
        ("behaviors: {A: {hyperparameters: {max_steps: 1}}}", "directly under a behavior"),
        ("behaviors: {A: {hyperparameters: {tau: 1}}}", "belongs to trainer_type sac"),
        ("behaviors: {A: {trainer_type: dqn, hyperparameters: {tau: 1}}}", r"\A.*not 'dqn'.\Z"),
        ("behaviors: {A: {reward_signals: {curiousity: }}}", "Did you mean 'curiosity'"),
        ("behaviors: {A: {reward_signals: {rnd: , extrinsc: false}}}", "Did you mean 'extrinsic'"),
        ("behaviors: {A: {reward_signals: {}}}", "at least one reward signal"),
        ("behaviors: {A: {reward_signals: {gail: }}}", "signals.gail: demo_path is missing"),
        ("behaviors: {A: {reward_signals: {rnd: {use_vail: true}}}}", "belongs under 'gail'"),
        ("behaviors: {A: {network_settings: {memory: {memory_size: 7}}}}", "multiple of 2"),
        (
            "behaviors: {A: {network_settings: {memory: {sequence_length: 2e3}}}}",
            "memory.sequence_length: .*exceed batch_size",
        ),
        ("default_settings:\n  max_steps: -1\nbehaviors: {A: , B: }", r"\A.*yaml:2: default_s.*\Z"),
        ("debug: !!int a", "config.yaml:1: debug: not a valid int"),
        (
            "a: &a [1, 1]\n"
            + "".join(f"{n}: &{n} [{f'*{m}, ' * 9}]\n" for m, n in pairwise("abcdefgh")),
            "over 100,000",
        ),
        ("a: &a {b: *a}", "contains itself"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        ("environment_parameters: {mass: heavy}", "environment_parameters.mass: .* number"),
        ("environment_parameters: {mass: 1e60}", "environment_parameters.mass: .* less than"),
        (
            "environment_parameters: {größe: 1}",
            "yaml:1: environment_parameters.größe: .*ASCII.*'ö'",
        ),
        (
            "environment_parameters: {a: {sampler_type: uniform, sampler_parameters: {mean: 1}}}",
            r"sampler_parameters.mean: .*takes min_value and max_value, not mean.\Z",
        ),
        ("environment_parameters: {a: {curriculum: []}}", "a.curriculum: .*at least 1 item"),
        (
            (
                "environment_parameters:\n  a:\n    sampler_type: uniform\n"
                "    sampler_parameters: {min_value: 2}"
            ),
            "minimum 2 is above the maximum 1",
        ),
        (
            "environment_parameters: {a: {curriculum: [{name: x, value: 1}, {name: y, value: 2}]}}",
            "curriculum.0.name: lesson 'x' needs completion_criteria",
        ),
        (
            (
                "environment_parameters:\n  a:\n    curriculum:\n"
                "    - {name: x, value: 1, completion_criteria: {behavior: B}}\n"
                "    - {name: y, value: 2}"
            ),
            "waits for the behavior 'B'.* lists none",
        ),
        (
            (
                "behaviors: {Cube: , 3DBall: }\nenvironment_parameters:\n  a:\n    curriculum:\n"
                "    - {name: x, value: 1, completion_criteria: {behavior: 3dbal}}\n"
                "    - {name: y, value: 2}"
            ),
            r"yaml:5: .*\.a.curriculum.0.completion_criteria.behavior: .* mean '3DBall'\?\Z",
        ),
        (
            "behaviors: {Ball: }\ncurriculum:\n  Bal: {thresholds: [1], parameters: {a: [1, 2]}}",
            "yaml:3: curriculum.Bal: .* Did you mean 'Ball'",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(CorralError, match=message):
        load(text)


def test_a_bad_flag_is_named_as_a_flag():
    with pytest.raises(CorralError, match=r"^--num-areas: .*, not 'many'"):
        load_settings(None, {"env_settings": {Key("num_areas", "--num-areas"): "many"}})


def test_a_repeated_key_is_a_warning_and_the_last_one_counts(load, caplog):
    settings = load("behaviors:\n  A:\n    max_steps: 8\n    threaded: true\n    max_steps: 3\n")
    assert settings.behaviors["A"].max_steps == 3
    assert "config.yaml:5: behaviors.A.max_steps: repeats line 3" in caplog.text


def test_overriding_a_merged_anchor_is_no_repetition(load, caplog):
    text = "behaviors:\n  A: &a {max_steps: 1, time_horizon: 2}\n  B: {max_steps: 3, <<: *a}"
    second = load(text).behaviors["B"]
    assert (second.max_steps, second.time_horizon, caplog.text) == (3, 2, "")


def test_a_key_indented_too_far_is_told_where_it_belongs(load, caplog):
    text = "{reward_signals: {curiosity: {network_settings: {learning_rate: 0.5}}}}"
    assert (
        load(f"behaviors: {{A: {text}}}").behaviors["A"].reward_signals.curiosity.learning_rate
        == 3e-4
    )
    assert "belongs directly under 'curiosity'" in caplog.text


def test_python_tags_are_data_and_nothing_is_constructed(load, tmp_path):
    settings = load(f"""
        behaviors: !!python/object/apply:collections.defaultdict
          args: [!!python/object/apply:os.mkdir ['{tmp_path}/made'], !!python/name:os.abort '']
          dictitems:
            A: {{max_steps: 7}}
        env_settings:
          env_args: !!python/object/apply:os.mkdir ['{tmp_path}/made']
    """)
    assert settings.behaviors["A"].max_steps == 7
    assert settings.env_settings.env_args == (f"{tmp_path}/made",)
    assert not (tmp_path / "made").exists()


def test_given_signals_replace_extrinsic_unless_there_are_default_settings(load):
    def signals(text):
        return list(load(text).behaviors["A"].reward_signals.enabled)

    own = "behaviors: {A: {reward_signals: {rnd: }}}"
    assert signals(own) == ["rnd"]
    assert signals("default_settings: {max_steps: 1}\n" + own) == ["extrinsic", "rnd"]
    assert signals("default_settings: {}\n" + own.replace("rnd:", "extrinsic: false, rnd:")) == [
        "rnd"
    ]


def test_null_switches_an_inherited_section_off(load):
    settings = load("""
        default_settings: {network_settings: {memory: {memory_size: 8}}, self_play: {window: 2}}
        behaviors: {Off: {network_settings: {memory: null}, self_play: null}, On: {}}
    """)
    off, on = settings.behaviors.values()
    assert (off.network_settings.memory_size, off.self_play) == (0, None)
    assert (on.network_settings.memory_size, on.self_play.window) == (8, 2)


def test_each_trainer_has_its_own_hyperparameters_and_inherits_no_others(load):
    settings = load("""
        default_settings: {hyperparameters: {beta: 0.5, batch_size: 9, shared_critic: true}}
        behaviors: {S: {trainer_type: sac, hyperparameters: {tau: 0.25}}, P: {trainer_type: poca}}
    """)
    sac, poca = (behavior.hyperparameters for behavior in settings.behaviors.values())
    assert (sac.tau, sac.batch_size, sac.buffer_size, poca.beta) == (0.25, 9, 50_000, 0.5)
    assert load(settings.to_yaml()) == settings


def test_signals_and_cloning_have_mlagents_defaults(load):
    behavior = load("""
        behaviors:
          A:
            reward_signals: {rnd: , curiosity: , gail: {demo_path: a}}
            behavioral_cloning: {demo_path: b}
    """).behaviors["A"]
    rates = {name: signal.learning_rate for name, signal in behavior.reward_signals.enabled.items()}
    assert rates == {"curiosity": 3e-4, "gail": 3e-4, "rnd": 1e-4}
    cloning = behavior.behavioral_cloning
    assert (cloning.strength, cloning.steps, cloning.num_epoch, cloning.batch_size) == (
        1,
        0,
        3,
        None,
    )


def test_zero_epochs_or_batch_size_in_cloning_mean_the_default(load):
    text = "behaviors: {A: {behavioral_cloning: {demo_path: a, num_epoch: 0, batch_size: '0'}}}"
    cloning = load(text).behaviors["A"].behavioral_cloning
    assert (cloning.num_epoch, cloning.batch_size) == (3, None)


PATHS = (
    "behaviors: {A: {behavioral_cloning: {demo_path: %s}}}",
    "behaviors: {A: {reward_signals: {gail: {demo_path: %s}}}}",
    "behaviors: {A: {init_path: %s}}",
    "checkpoint_settings: {results_dir: %s}",
)
PARTS_OF_PATHS = (
    "checkpoint_settings: {run_id: %s}",
    "checkpoint_settings: {initialize_from: %s}",
    "env_settings: {env_path: %s}",
)


@pytest.mark.parametrize("text", PATHS)
def test_a_path_may_start_at_a_home_folder_that_exists(load, monkeypatch, text):
    for name, value in home_at("/somewhere").items():
        monkeypatch.setenv(name, value)
    assert load(text % "~/a") == load(text % "/somewhere/a")
    with pytest.raises(CorralError, match=r"yaml:1: .*: ~no-such-user is nobody's home folder"):
        load(text % "~no-such-user/a")


@pytest.mark.parametrize("text", PATHS + PARTS_OF_PATHS)
def test_a_path_that_no_file_can_have_is_refused(load, text):
    problems = {"é" * 128: "too long", "a/" * 2100: "too long", r'"Demos\0.demo"': "single quotes"}
    for path, message in problems.items():
        with pytest.raises(CorralError, match=f"yaml:1: .*{message}"):
            load(text % path)
