from types import SimpleNamespace

from tests.support.in_process import run_settings, train
from trainer_service.config.parameters import ParameterSettings
from trainer_service.core.protocol import Episode, PlayerStat, Sampler
from trainer_service.learner.curriculum import Curriculum
from trainer_service.runs.metadata import CurriculumState


def make_curriculum(start=None, **criteria):
    criteria = {"behavior": "A", "signal_smoothing": False} | criteria
    lessons = [{"name": n, "value": n, "completion_criteria": criteria} for n in range(3)]
    parameters = {
        "size": ParameterSettings.model_validate({"curriculum": lessons}),
        "mass": ParameterSettings.model_validate(
            {"sampler_type": "gaussian", "sampler_parameters": {"mean": 3}}
        ),
    }
    announced = []
    workers = SimpleNamespace(broadcast=lambda message: announced.append(message.lesson))
    curriculum = Curriculum(parameters, 100, start or CurriculumState(), workers)
    assert announced.pop() == curriculum.current
    return curriculum, announced


def finish(curriculum, *rewards, lesson=0, behavior="A", progress=0.0):
    for cohort in [[Episode(reward, 1, lesson)] for reward in rewards] or [[]]:
        curriculum.observe(behavior, cohort, progress)
    return curriculum.lessons["size"]


def test_a_lesson_ends_when_the_mean_of_enough_episodes_is_strictly_above_the_threshold():
    curriculum, announced = make_curriculum(threshold=1, min_lesson_length=3)
    assert finish(curriculum, 9, 9, 9, behavior="Other") == 0
    assert finish(curriculum, -1, 2) == 0
    assert finish(curriculum, 2) == 0
    assert finish(curriculum, 0) == 1
    (lesson,) = announced
    assert (lesson.serial, lesson.reset_serial) == (1, 0)
    assert lesson.parameters == {
        "size": Sampler("constant", (1,), 100),
        "mass": Sampler("gaussian", (3, 1), 101),
    }


def test_episodes_that_began_under_an_earlier_lesson_do_not_count():
    curriculum, _ = make_curriculum(threshold=1)
    assert finish(curriculum, 5, 5, 5) == 1
    assert finish(curriculum, 5, 5, lesson=1) == 2
    assert finish(curriculum, 5, lesson=2) == 2, "the last lesson never ends"


def test_smoothing_moves_once_for_each_episode():
    curriculum, _ = make_curriculum(threshold=0.95, signal_smoothing=True)
    assert [finish(curriculum, 0, 1), finish(curriculum), finish(curriculum, 1)] == [0, 0, 0]
    assert finish(curriculum, 1) == 1  # 0, 0.75, 0.9375, 0.984


def test_smoothing_cannot_lift_a_reward_above_a_threshold_that_it_never_reached():
    curriculum, _ = make_curriculum(threshold=-0.9, signal_smoothing=True)
    assert finish(curriculum, -1, -1, -1) == 0
    assert finish(curriculum, 9) == 1
    assert finish(curriculum, -1, lesson=1) == 1, "nor can the rewards of the lesson before"


def test_a_lesson_that_watches_a_misspelt_behavior_is_reported_at_the_first_connection(
    tmp_path, caplog
):
    criteria = {"behavior": "fery", "measure": "progress", "threshold": 0.1}
    lessons = [{"name": n, "value": n, "completion_criteria": criteria} for n in range(2)]
    parameters = {"distance": {"curriculum": lessons}}
    train(run_settings(tmp_path, behavior={"max_steps": 1}, environment_parameters=parameters))
    (warning,) = caplog.messages
    assert "waits for the behavior 'fery'" in warning
    assert "Did you mean 'Ferry'?" in warning


def test_progress_ends_a_lesson_without_any_episode_and_may_require_a_reset():
    curriculum, announced = make_curriculum(measure="progress", threshold=0.5, require_reset=True)
    assert [finish(curriculum, progress=0.5), finish(curriculum, progress=0.51)] == [0, 1]
    assert announced[0].reset_serial == 1


def test_a_resumed_lesson_is_kept_within_a_shortened_curriculum():
    assert make_curriculum(CurriculumState(lessons={"size": 7}))[0].current.parameters[
        "size"
    ].values == (2,)


def test_a_value_set_by_hand_holds_until_that_parameters_next_lesson():
    curriculum, announced = make_curriculum(threshold=1)
    curriculum.set_parameter("size", 7)
    curriculum.set_parameter("mass", 8)
    assert [sampler.values for sampler in announced[-1].parameters.values()] == [(7,), (8,)]
    assert finish(curriculum, 5, lesson=2) == 1
    assert [sampler.values for sampler in announced[-1].parameters.values()] == [(1,), (8,)]


def test_a_resume_keeps_the_lessons_episodes_and_what_was_set_unless_its_settings_changed():
    curriculum, _ = make_curriculum(threshold=1, min_lesson_length=2)
    finish(curriculum, 5)
    for name in ("size", "mass", "unlisted"):
        curriculum.set_parameter(name, 9)
    resumed, _ = make_curriculum(curriculum.state(), threshold=2, min_lesson_length=2)
    assert resumed.overrides == {"mass": 9, "unlisted": 9}
    assert finish(resumed, 5) == 1


def report(curriculum, tag, *values, lesson=0):
    curriculum.observe_stats("A", [PlayerStat(tag, value) for value in values], lesson)
    return curriculum.lessons["size"]


def test_a_lesson_can_wait_for_a_stat_to_fall_and_forgets_the_earlier_lessons_values():
    criteria = {"measure": "stat", "stat": "Miss", "below": True, "min_lesson_length": 2}
    curriculum, _ = make_curriculum(threshold=1, **criteria)
    assert report(curriculum, "Other", 0, 0) == finish(curriculum, 0, 0) == 0
    assert report(curriculum, "Miss", 0, float("nan"), 2) == 0
    curriculum, _ = make_curriculum(curriculum.state(), threshold=1, **criteria)
    assert report(curriculum, "Miss", -1, 0, 0, 0) == 1
    assert report(curriculum, "Miss", 0, lesson=1) == 1
    assert report(curriculum, "Miss", 0, lesson=1) == 2


def test_a_lesson_can_wait_for_the_present_rating_or_for_an_episodes_figure():
    curriculum, _ = make_curriculum(measure="elo", threshold=1210, min_lesson_length=3)
    assert report(curriculum, "Self-play/ELO", 1220, 1000, 1210) == 0
    assert report(curriculum, "Self-play/ELO", 1211) == 1
    curriculum, _ = make_curriculum(measure="stat", stat="Environment/Episode Length", threshold=0)
    assert finish(curriculum, -1) == 1


def test_a_stat_that_has_not_come_is_listed():
    curriculum, _ = make_curriculum(measure="stat", stat="Miss", threshold=5)
    assert list(curriculum.unreported_stats("A").values()) == ["Miss"]
    report(curriculum, "Miss", 0)
    assert not curriculum.unreported_stats("A")


def test_a_lesson_waits_for_an_episode_of_each_agent_and_counts_the_groups_reward():
    curriculum, _ = make_curriculum(threshold=0.8)
    curriculum.observe("A", [Episode(1, 1, 0)] * 3, 0.0, agents=4)
    curriculum.observe("A", [Episode(0, 1, 0)], 0.0, agents=4)
    assert curriculum.lessons["size"] == 0
    curriculum.observe("A", [Episode(0, 1, 0), Episode(0, 1, 0, group_reward=0.9)] * 2, 0.0, 4)
    assert curriculum.lessons["size"] == 1
