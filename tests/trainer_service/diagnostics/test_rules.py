"""The measurements and the rules, on made-up evidence."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.data import (
    DECISION,
    TERMINATED,
    TRUNCATED,
    make_fragment,
    make_settings,
    make_spec,
    make_trajectories,
)
from trainer_service.algorithms.statistics import approximate_kl, clip_fraction, explained_variance
from trainer_service.config.plausibility import find_implausible_settings
from trainer_service.core.protocol import Episode
from trainer_service.core.specs import ActionSpec, ObservationSpec
from trainer_service.core.stats.run_stats import Finding
from trainer_service.diagnostics.action_effect import actions_have_effect
from trainer_service.diagnostics.evidence import Cycle, Evidence
from trainer_service.diagnostics.experience import Experience, measure_experience
from trainer_service.diagnostics.findings import FindingLog, diagnose
from trainer_service.diagnostics.progress import ProgressTracker

ROWS = 12_000
NOISE = np.random.default_rng(0).normal(size=(ROWS, 2))


def measure(sensor=2, earlier=None, *, choices=3, ending=TRUNCATED, **columns):
    """Measure one episode."""
    spec = make_spec(ActionSpec(1, (choices,)), [sensor])
    columns = {"obs_0": NOISE, "reward": 0.1} | columns
    rows = make_fragment([DECISION] * (ROWS - 1) + [ending], spec, **columns)
    rng = np.random.default_rng(0)
    return measure_experience(spec, make_trajectories(rows), earlier, rng, squashed=False)


def measure_episodes(episodes=4, **options):
    experience = None
    for _ in range(episodes):
        experience = measure(earlier=experience, **options)
    return experience


def findings(experience=None, settings=None, **facts):
    evidence = Evidence(
        settings=make_settings(**settings or {}), experience=experience or measure(), **facts
    )
    return {(each.code, each.severity): each.message for each in diagnose(evidence)}


def progress_of(*means):
    """Each mean lasts for five blocks of noisy episodes."""
    tracker = ProgressTracker(0)
    rng = np.random.default_rng(0)
    for block, mean in enumerate(np.repeat(means, 5), start=1):
        tracker.add([Episode(r, 20, 0) for r in rng.normal(mean, 0.3, 100)], 10_000 * block)
    return {
        "progress": tracker.progress,
        "last_improvement": tracker.last_improvement,
        "lesson_steps": 50_000 * len(means),
    }


def test_the_tables_describe_what_unity_receives_and_forget_all_but_the_range():
    first = measure(obs_0=NOISE + 100, continuous=-9.0)
    mask = np.tile([True, True, False], (ROWS, 1))
    later = measure(earlier=first, continuous=1.5, discrete=1, action_mask=mask)
    assert (first.action_table[0].mean, first.action_table[0].saturation) == (-1, 1)
    assert (later.action_table[0].min, later.action_table[0].mean) == (-1, 0.5)
    (sensor,) = later.sensor_table
    (branch,) = later.branch_table
    assert sensor.max > 100
    assert (sensor.mean, sensor.std) == pytest.approx((0, 1), abs=0.15)
    assert (branch.taken, branch.masked) == ([0, 1, 0], [0, 0, 1])


def test_one_change_in_thousands_of_steps_is_not_constant():
    readings = np.zeros((ROWS, 2))
    assert list(findings(measure(obs_0=readings))) == [("constant-observation", "warning")]
    readings[7777, 0] = 1
    assert "at index 1" in findings(measure(obs_0=readings))["constant-observation", "note"]


def test_the_zeros_that_a_stack_begins_with_do_not_hide_a_constant():
    stack = ObservationSpec("StackingSensor_size2_VectorSensor_size1", (2,))
    readings = np.c_[np.arange(ROWS) % 50 > 0, np.ones(ROWS)]
    assert ("constant-observation", "warning") in findings(measure(stack, obs_0=readings))


@pytest.mark.parametrize(
    ("name", "can_be_removed"),
    [
        ("VectorSensor_size2", True),
        ("RayPerceptionSensor", False),
        ("StackingSensor_size1_Whiskers", False),
    ],
)
def test_only_values_of_collect_observations_are_said_to_be_removable(name, can_be_removed):
    experience = measure(ObservationSpec(name, (2,)), obs_0=NOISE * [1, 0])
    assert ("remove" in findings(experience)["constant-observation", "note"]) == can_be_removed


def test_a_lucky_ending_does_not_hide_a_missing_max_step():
    facts = {"episodes": [Episode(1.0, 4000, 0)], "steps_without_episode": 100}
    lucky = replace(measure_episodes(ending=TERMINATED), agents=10)
    message = findings(lucky, **facts)["endless-episodes", "warning"]
    assert "Only 4 episode(s) of 10 agent(s)" in message
    assert not findings(replace(measure_episodes(), agents=10), **facts)
    assert list(findings(measure_episodes(5, ending=TERMINATED), **facts)) == [
        ("endless-episodes", "note")
    ]


def test_among_many_agents_a_few_endings_are_too_few_only_late_in_the_run():
    crowd = replace(measure_episodes(ending=TERMINATED), agents=100)
    episodes = [Episode(1.0, 90, 0)]
    assert not findings(crowd, episodes=episodes)
    assert ("endless-episodes", "warning") in findings(
        crowd, {"max_steps": 50_000}, episodes=episodes
    )


def test_a_choice_that_is_allowed_once_is_not_always_masked():
    mask = np.tile([True, False], (ROWS, 1))
    never = measure_episodes(choices=2, action_mask=mask)
    assert "Choice 1 of branch 0" in findings(never)["masked-choice", "warning"]
    assert list(findings(never, open_lessons=["tools"])) == [("masked-choice", "note")]
    mask[7777] = True
    assert not findings(measure(earlier=never, choices=2, action_mask=mask))


@pytest.mark.parametrize(
    ("choices", "max_steps", "severity"),
    [(4, 100_000, "warning"), (4, 10**7, "note"), (81, 100_000, "note")],
)
def test_one_masked_choice_of_several_may_yet_be_unlocked(choices, max_steps, severity):
    mask = np.tile(np.arange(choices) != 2, (ROWS, 1))
    found = findings(measure_episodes(choices=choices, action_mask=mask), {"max_steps": max_steps})
    assert list(found) == [("masked-choice", severity)]


def every(steps):
    return np.arange(ROWS) % steps == 0


@pytest.mark.parametrize(
    ("gamma", "reward", "severity"),
    [
        (0.8, 1.0 * every(300), "warning"),
        (0.8, every(300) - 0.005, "warning"),
        (0.95, every(300) - 0.005, "warning"),
        (0.8, -0.005, "warning"),
        (0.8, -1.0 * every(300), "note"),
        (0.99, 1.0 * every(3000), "note"),
        (0.99, 1.0 * every(300), None),
        (1.0, 1.0 * every(3000), None),
        (0.8, 1.0 * every(40), "note"),
        (0.8, 1.0 * every(10), None),
        (0.5, 0.1, None),
        (0.5, -np.abs(NOISE[:, 0]), None),
    ],
)
def test_gamma_is_judged_by_how_far_apart_the_rewards_are(gamma, reward, severity):
    settings = {"reward_signals": {"extrinsic": {"gamma": gamma}}}
    experience = measure_episodes(reward=reward)
    episodes = [Episode(1.0, 600, 0)]
    found = findings(experience, settings, episodes=episodes)
    assert list(found) == ([("distant-rewards", severity)] if severity else [])
    learned = findings(experience, settings, episodes=episodes, **progress_of(0, 1, 1))
    assert ("distant-rewards", "warning") not in learned


def test_outcomes_last_over_a_resume_and_an_older_checkpoint_has_none():
    experience = measure_episodes(2, ending=TERMINATED)
    arrays = experience.to_arrays()
    assert Experience.from_arrays(experience.spec, arrays).outcomes == experience.outcomes
    del arrays["outcomes"]
    assert not findings(Experience.from_arrays(experience.spec, arrays))


def test_normalize_excuses_a_large_vector_but_not_a_large_buffer():
    settings = {"network_settings": {"normalize": True}}
    assert not findings(measure(obs_0=NOISE * 500), settings)
    buffer = measure(ObservationSpec("Enemies", (1, 2)), obs_0=NOISE[:, None] * [1, 500])
    message = findings(buffer, settings)["observation-scale", "warning"]
    assert "Index 0, 1 of the sensor 'Enemies'" in message


@pytest.mark.parametrize(
    ("settings", "severity"),
    [
        ({"max_steps": 50_000}, "warning"),
        ({"max_steps": 10**7}, "note"),
        ({"max_steps": 50_000, "reward_signals": {"extrinsic": {}, "curiosity": {}}}, "note"),
        ({"max_steps": 50_000, "behavioral_cloning": {"demo_path": "any"}}, "note"),
    ],
)
def test_a_missing_reward_is_only_a_note_where_it_may_be_expected(settings, severity):
    experience = replace(measure(reward=0), steps=30_000)
    empty = [Episode(0.0, 9, 0)]
    assert list(findings(experience, settings, episodes=empty)) == [("no-reward", severity)]
    assert list(findings(experience, settings)) == [("no-reward", "note")]
    assert not findings(experience, settings, episodes=[Episode(1.0, 9, 0)])


def test_a_small_penalty_for_each_step_is_not_a_small_return():
    assert not findings(measure(reward=-1e-3), episodes=[Episode(-1.0, 1000, 0)])


def test_progress_is_judged_against_the_start_and_the_best():
    episodes = {"episodes": [Episode(1.0, 20, 0)]}
    assert findings(**progress_of(0, 1, 1, 0.9), **episodes).keys() == {("plateau", "note")}
    assert list(findings(**progress_of(0, 0, 0, 0), **episodes)) == [("no-progress", "warning")]
    resumed = findings(**progress_of(1, 1, 1), began_untrained=False, **episodes)
    assert list(resumed) == [("no-progress", "note")]
    fallen = findings(**progress_of(0, 1, 0.1), best_model="A-best.onnx", **episodes)
    assert list(fallen) == [("collapse", "warning")]
    assert "A-best.onnx" in fallen["collapse", "warning"]
    assert not findings(settings={"self_play": {}}, **progress_of(0, 1, 0), **episodes)


@pytest.mark.parametrize(
    ("auto", "severity", "cure"), [(False, "warning", "--auto"), (True, "note", "magnet")]
)
def test_a_cycle_is_named_with_the_cure_that_is_left(auto, severity, cure):
    cycle = Cycle("step 2,000", 4000, 0.7, 9000, 0.3)
    message = findings(settings={"self_play": {}, "auto": auto}, cycle=cycle)[
        "going-in-circles", severity
    ]
    assert all(text in message for text in ("step 2,000", "70%", "30%", cure))


def test_a_sensor_has_a_printable_name():
    (sensor,) = measure(ObservationSpec("a\nb\x1b", (2,))).sensor_table
    assert sensor.name == "a?b?"


def test_imitation_may_move_far_and_pay_off_late():
    settings = {"reward_signals": {"extrinsic": {}, "gail": {"demo_path": "any"}}}
    facts = progress_of(0, 0, 0, 0) | {"episodes": [Episode(1.0, 20, 0)]}
    facts["updates"] = [{"Policy/Approximate KL": 2}] * 5
    assert not findings(settings=settings, **facts)
    facts["lesson_steps"] = 400_000
    assert list(findings(settings=settings, **facts)) == [("no-progress", "warning")]


def test_auto_may_take_large_updates():
    updates = [{"Policy/Approximate KL": 2}] * 5
    assert list(findings(updates=updates)) == [("large-updates", "warning")]
    assert not findings(settings={"auto": True}, updates=updates)


def test_large_updates_are_no_fault_in_a_policy_that_has_learned_and_holds():
    facts = {"updates": [{"Policy/Approximate KL": 2}] * 5, "episodes": [Episode(1.0, 20, 0)]}
    assert not findings(**progress_of(0, 1, 1), **facts)
    assert ("large-updates", "warning") in findings(**progress_of(0, 1, 0.6), **facts)


def test_a_fall_within_the_spread_of_the_episodes_is_no_collapse():
    episodes = [Episode(5.0, 20, 0), Episode(-5.0, 20, 0)]
    assert not findings(**progress_of(0, 1, 0.1), episodes=episodes)


def test_a_fault_of_scale_hides_its_symptoms():
    facts = progress_of(0, 0, 0, 0) | {"episodes": [Episode(1.0, 20, 0)]}
    facts["updates"] = [{"Policy/Approximate KL": 30}] * 5
    assert {code for code, _ in findings(**facts)} == {"large-updates", "no-progress"}
    assert list(findings(measure(obs_0=NOISE * 500), **facts)) == [("observation-scale", "warning")]


def test_a_large_lag_names_the_buffer_size_that_cures_it():
    settings = {"hyperparameters": {"buffer_size": 100, "batch_size": 10}}
    experience = replace(measure(), agents=50)
    assert not findings(experience, settings, updates=[{"Policy/Lag": 3.5}] * 5)
    (message,) = findings(experience, settings, updates=[{"Policy/Lag": 4.5}] * 5).values()
    assert "For its 50 agents, raise buffer_size from 100 to 225" in message


def test_an_updates_statistics_reveal_large_steps_and_a_dominant_signal():
    update = {"Policy/Approximate KL": 3, "Policy/Extrinsic Reward": 1, "Policy/Rnd Reward": 50}
    found = findings(
        settings={"reward_signals": {"extrinsic": {}, "rnd": {}}}, updates=[update] * 5
    )
    assert list(found) == [("large-updates", "warning"), ("intrinsic-reward", "note")]


def test_a_lesson_that_waits_for_a_misspelt_stat_gets_the_spelling():
    facts = {"unreported_stats": {"size": "Duel/miss rate"}, "known_tags": ["Duel/Miss Rate"]}
    assert not findings(lesson_steps=1000, **facts)
    (message,) = findings(lesson_steps=200_000, **facts).values()
    assert "Did you mean 'Duel/Miss Rate'?" in message


def test_a_finding_is_shown_once_and_withdrawn_once(caplog):
    caplog.set_level("INFO", "trainer_service")
    log = FindingLog("A")
    warning = [Finding("collapse", "warning", "It fell.")]
    changes = [log.update(each) for each in (warning, warning, [], warning, [])]
    assert changes == [True, False, True, True, True]
    assert caplog.messages == [
        "A [collapse] It fell.",
        "A [collapse] This warning no longer applies.",
    ]


def test_an_effect_of_actions_is_told_from_a_policy_that_follows_its_observations():
    before, noise, drift = np.random.default_rng(0).normal(size=(3, 2048, 2))
    actions = 2 * before + noise
    after = 0.5 * before + drift
    reward = before[:, 0] ** 2
    assert not actions_have_effect(before, actions, after, reward)
    assert actions_have_effect(before, actions, after + 0.2 * actions, reward)
    assert actions_have_effect(before, noise, after, 1.0 * (noise[:, 0] * before[:, 0] > 0))


def test_the_statistics_of_an_update_have_known_values_and_stay_finite():
    log_ratios = torch.tensor([[0.5, 1.0], [1.1, 2.0]]).log()
    assert clip_fraction(log_ratios, 0.2) == 0.5
    assert approximate_kl(log_ratios) == pytest.approx((0.6 - np.log(1.1)) / 2, rel=1e-4)
    assert approximate_kl(torch.full((1, 1), 1e9)).isfinite()
    targets = torch.tensor([[0.0], [4.0]])
    assert explained_variance(targets / 2, targets) == 0.75
    assert [explained_variance(e, 0 * targets) for e in (targets, 0 * targets)] == [-1, 0]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"hyperparameters": {"learning_rate": 3}}, "learning_rate"),
        ({"reward_signals": {"extrinsic": {"gamma": 0}}}, "gamma"),
        ({"max_steps": 5000}, "buffer_size"),
        ({"max_steps": 5000, "auto": True}, None),
        ({"max_steps": 5000, "trainer_type": "sac"}, None),
    ],
)
def test_settings_that_cannot_work_are_named(settings, key):
    found = [keys[-1] for keys, _ in find_implausible_settings(make_settings(**settings))]
    assert found == ([key] if key else [])


@pytest.mark.parametrize(
    ("means", "is_level"),
    [
        ((0, 1, 2, 2, 2, 2), True),
        ((0, 1, 2, 3, 4, 5), False),
        ((0, 2, 2), False),
        ((0,) * 6, False),
    ],
)
def test_a_plateau_is_a_long_level_stretch_after_a_rise(means, is_level):
    found = findings(episodes=[Episode(2, 20, 0)], **progress_of(*means))
    assert (("plateau", "note") in found) == is_level
