"""Which settings `--auto` takes over, and what it chooses."""

import pytest
import yaml

from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_settings
from tests.support.data import BUFFER, CAMERA, GOAL, make_optimizer, make_spec
from trainer_service.config.auto import Measurements, Recipe
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.loading import load_configuration
from trainer_service.core.specs import ObservationSpec
from trainer_service.runs.run_folder import RunFolder

TUNED = """
default_settings:
  hyperparameters: {beta: 0.5}
behaviors:
  A:
    hyperparameters: {batch_size: 7, learning_rate: 0.5}
    network_settings: {hidden_units: 9, vis_encode_type: resnet, memory: {sequence_length: 4}}
    reward_signals: {extrinsic: {gamma: 0.5}, curiosity: {network_settings: {hidden_units: 9}}}
    time_horizon: 3
    max_steps: 77
"""


@pytest.fixture
def resolve(tmp_path):
    def resolve(text, *assignments, **flags):
        if text is not None:
            (tmp_path / "c.yaml").write_text(text)
        flags["results_dir"] = tmp_path
        path = text and tmp_path / "c.yaml"
        return resolve_settings(RunRequest.from_flags(path, assignments, flags))

    return resolve


def chosen(settings, step=0, agents=0, spec=None):
    return Recipe(settings, spec or make_spec()).settings_at(step, Measurements(agents))


def store(settings):
    options = settings.checkpoint_settings
    folder = RunFolder(options.results_dir, options.run_id)
    folder.path.mkdir()
    folder.configuration.write_text(settings.to_yaml())


def test_the_flag_takes_over_the_tuning_lists_it_and_leaves_the_task(resolve, caplog):
    caplog.set_level("INFO")
    found = chosen(resolve(TUNED, auto=True).behaviors["A"])
    assert caplog.text.partition("c.yaml: ")[2].strip() == (
        "hyperparameters.batch_size, hyperparameters.beta, hyperparameters.learning_rate, "
        "network_settings.hidden_units, time_horizon."
    )
    plain = chosen(BehaviorSettings(auto=True))
    assert (found.hyperparameters, found.time_horizon) == (plain.hyperparameters, 1000)
    network = found.network_settings
    written = resolve(TUNED).behaviors["A"]
    assert (network.hidden_units, network.vis_encode_type) == (128, "resnet")
    signals = found.reward_signals
    assert (signals.extrinsic.gamma, signals.curiosity.network_settings.hidden_units) == (0.5, 9)
    assert found.max_steps == 77
    assert network.memory == written.network_settings.memory


def test_a_file_without_the_flag_keeps_its_meaning(resolve):
    written = resolve(TUNED).behaviors["A"]
    assert chosen(written, step=10**6, agents=1000) is written
    assert (written.auto, written.hyperparameters.batch_size) == (False, 7)


@pytest.mark.parametrize("env", [None, "builtin:ball"])
def test_it_is_the_default_without_a_file(resolve, env):
    assert resolve(None, env=env).for_behavior("Ball").auto
    assert not resolve(None, env=env, auto=False).for_behavior("Ball").auto
    assert resolve(None, auto=False).default_settings == BehaviorSettings()


def test_a_value_from_set_is_neither_replaced_nor_adapted_and_is_stored(resolve):
    given = {"learning_rate": 0.25, "buffer_size": 300, "batch_size": 30}
    assignments = [f"behaviors.A.hyperparameters.{key}={value}" for key, value in given.items()]
    store(first := resolve(TUNED, *assignments, auto=True))
    for settings in (first, resolve(None, resume=True), resolve(None, resume=True, auto=True)):
        found = chosen(settings.behaviors["A"], step=10**7).hyperparameters
        assert found.model_dump(include=set(given)) == given
        assert found.beta != 0.5


@pytest.mark.parametrize("was_auto", [True, None])
@pytest.mark.parametrize("text", [TUNED, None])
def test_a_resume_needs_no_flag(resolve, was_auto, text):
    store(first := resolve(TUNED, auto=was_auto))
    assert chosen(resolve(text, resume=True).behaviors["A"]) == chosen(first.behaviors["A"])
    assert not resolve(TUNED, force=True).behaviors["A"].auto


def test_a_file_may_ask_for_it_and_its_own_keys_then_count(tmp_path):
    (path := tmp_path / "c.yaml").write_text(TUNED + "    auto: true\n  B:\n")
    for _ in ("as written", "as stored"):
        settings = load_configuration(path).settings
        a, b = (chosen(settings.behaviors[name]).hyperparameters for name in "AB")
        assert (a.batch_size, a.normalize_returns, a.beta) == (7, True, 0.025)
        assert (b.batch_size, b.normalize_returns, b.beta) == (1024, False, 0.5)
        path.write_text(settings.to_yaml())


def test_updates_grow_with_the_step_and_the_agents_within_a_limit_of_memory():
    def sizes(*arguments):
        found = chosen(BehaviorSettings(auto=True), *arguments).hyperparameters
        return found.buffer_size, found.batch_size

    assert [sizes(0), sizes(10**6), sizes(0, 1000)] == [(256, 64), (4096, 512), (16384, 2048)]
    camera = ObservationSpec("large", (4, 256, 256), is_8_bit=True)
    assert sizes(10**9, 0, make_spec(sensors=[camera])) == (2048, 256)


@pytest.mark.parametrize("trainer", ["ppo", "poca", "sac"])
def test_the_choice_suits_any_memory_and_ignores_names(trainer):
    network = {"memory": {"sequence_length": 2000}}
    settings = BehaviorSettings(auto=True, trainer_type=trainer, network_settings=network)
    one, other = (chosen(settings, spec=make_spec(sensors=[CAMERA, GOAL], name=n)) for n in "AB")
    assert (one, one.hyperparameters.batch_size >= 2000) == (other, True)


@pytest.mark.parametrize(("gamma", "lambd"), [(0.999, 0.95), (0.98, 0.9), (0.5, 0.8)])
def test_advantages_look_less_far_ahead_under_a_lower_gamma(gamma, lambd):
    signals = {"extrinsic": {"gamma": gamma}}
    settings = BehaviorSettings.model_validate({"auto": True, "reward_signals": signals})
    assert chosen(settings).hyperparameters.lambd == pytest.approx(lambd)


def test_a_written_false_holds_unless_the_flag_itself_is_given(resolve):
    assert not resolve(None, "default_settings.auto=false").default_settings.auto
    store(resolve(TUNED, auto=True))
    refusing = TUNED + "    auto: false\n"
    assert chosen(resolve(refusing, resume=True).behaviors["A"]).hyperparameters.batch_size == 7
    assert resolve(refusing, resume=True, auto=True).behaviors["A"].auto


def test_a_hypernetwork_gets_a_lower_learning_rate():
    def rate(sensors, **network):
        written = BehaviorSettings(auto=True, network_settings=network)
        settings = Recipe(written, make_spec(sensors=sensors)).settings_at(0)
        return settings.hyperparameters.learning_rate

    assert rate([GOAL], goal_conditioning_type="hyper") == rate([2]) / 10 == rate([GOAL]) / 10
    assert rate([BUFFER, GOAL]) == rate([2])


def test_a_goal_is_an_input_like_any_other_also_for_the_reward_signals():
    signals = {"extrinsic": {}, "curiosity": {}}
    written = BehaviorSettings.model_validate({"auto": True, "reward_signals": signals})
    written = BehaviorSettings.model_validate(written.model_dump())  # as a resume reads it

    def shapes(sensors):
        spec = make_spec(sensors=sensors)
        state = make_optimizer(spec, chosen(written, spec=spec)).state()
        return {name: tensor.shape for name, tensor in state.items()}

    assert shapes([GOAL, 3]) == shapes([2, 3])


@pytest.mark.parametrize(
    ("defaults", "own", "expected"),
    [
        (None, None, "auto"),
        (None, "Simple", "auto"),
        ("simple", None, "auto"),
        (None, "match3", "match3"),
        ("resnet", None, "resnet"),
        ("resnet", "simple", "simple"),
    ],
)
def test_the_flag_sets_aside_only_the_encoder_that_people_leave_in(
    resolve, defaults, own, expected
):
    def section(encoder):
        return {"network_settings": {"vis_encode_type": encoder} if encoder else {}}

    text = yaml.safe_dump({"default_settings": section(defaults), "behaviors": {"A": section(own)}})
    found = chosen(resolve(text, auto=True).behaviors["A"])
    assert found.network_settings.vis_encode_type == expected


@pytest.mark.parametrize(("sensor", "is_shared"), [(3, False), (CAMERA, True), (BUFFER, True)])
def test_the_critic_shares_an_encoder_unless_the_stored_one_did_not(sensor, is_shared):
    spec = make_spec(sensors=[sensor])
    written = BehaviorSettings(auto=True)
    assert chosen(written, spec=spec).has_shared_critic == is_shared
    resumed = Recipe(written, spec, stored=BehaviorSettings().model_dump()).settings_at(0)
    assert (resumed.has_shared_critic, resumed.network_settings.vis_encode_type) == (
        False,
        "simple",
    )


@pytest.mark.parametrize(
    ("written", "expected"), [({}, [512, 8192]), ({"samples_per_update": 0}, [0, 0])]
)
def test_cloning_reads_two_recorded_steps_for_each_step_of_the_scene(written, expected):
    cloning = {"demo_path": "expert.demo", **written}
    settings = BehaviorSettings.model_validate({"auto": True, "behavioral_cloning": cloning})
    found = [chosen(settings, step).behavioral_cloning.samples_per_update for step in (0, 10**6)]
    assert found == expected


@pytest.mark.parametrize("trainer", ["ppo", "poca", "sac"])
@pytest.mark.parametrize("sensor", [3, CAMERA, GOAL])
def test_a_resume_finds_the_settings_unchanged(trainer, sensor):
    signals = {"extrinsic": {}, "rnd": {}}
    written = BehaviorSettings(auto=True, trainer_type=trainer, reward_signals=signals)
    spec = make_spec(sensors=[sensor])
    stored = chosen(written, spec=spec).model_dump()
    assert Recipe(written, spec, stored).settings_at(0).model_dump() == stored


def measured(figures, **written):
    stored = BehaviorSettings.model_validate({"auto": True} | written).model_dump()
    recipe = Recipe(BehaviorSettings.model_validate(stored), make_spec())
    return recipe.settings_at(0, Measurements(**figures))


@pytest.mark.parametrize(
    ("figures", "gamma", "lambd"),
    [
        ({}, 0.99, 0.95),
        ({"episode_length": 100, "reward_interval": 1}, 0.99, 0.87),
        ({"episode_length": 1000, "reward_interval": 10}, 0.995, 0.95),
        ({"episode_length": 1000, "reward_interval": 1000}, 0.998, 0.95),
    ],
)
def test_the_horizons_follow_the_episodes_and_the_rewards(figures, gamma, lambd):
    found = measured(figures)
    assert found.reward_signals.extrinsic.gamma == gamma
    assert found.hyperparameters.lambd == pytest.approx(lambd)
    written = measured(figures, reward_signals={"extrinsic": {"gamma": 0.99}})
    assert written.reward_signals.extrinsic.gamma == 0.99


@pytest.mark.parametrize(
    ("steps", "epochs", "steps_per_update"),
    [(0, 4, 8), (0.1, 8, 1), (1.7, 8, 2), (9, 6, 8), (99, 4, 8)],
)
def test_a_slow_scenes_idle_time_goes_to_more_gradient_steps(steps, epochs, steps_per_update):
    figures = {"steps_in_gradient_step": steps}
    assert measured(figures).hyperparameters.num_epoch == epochs
    sac = measured(figures, trainer_type="sac").hyperparameters
    assert sac.steps_per_update == steps_per_update


def test_the_flags_end_every_behaviour_and_without_them_a_stored_run_stays_open_ended(resolve):
    found = resolve(TUNED, max_steps="5e6", max_time="2h").behaviors["A"]
    assert (found.max_steps, found.max_time) == (5_000_000, 7200)
    store(resolve(None))
    assert not resolve(None, resume=True).for_behavior("A").has_max_steps
