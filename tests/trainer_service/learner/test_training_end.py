"""When training ends, on made-up returns and a made-up clock."""

import numpy as np
import pytest

from tests.support.data import make_settings
from trainer_service.config.auto import Measurements
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.protocol import Episode
from trainer_service.diagnostics.progress import ProgressTracker
from trainer_service.learner.training_end import TrainingEnd


def play(mean_at, *, agents=10, length=20, fixed=False, steps_per_s=1000, **written):
    """Return the step at which training ends, the end itself, and each step that was expected."""
    settings = BehaviorSettings.model_validate(make_settings(**written).model_dump())
    rng = np.random.default_rng(0)
    progress = ProgressTracker(0)
    step = 0
    end = TrainingEnd(step, lambda: step / steps_per_s, needs_fixed_end=fixed)
    expected = []
    while True:
        end.update(settings, step, progress, Measurements(agents, length))
        expected.append(end.expected_step)
        if step >= end.step_limit:
            return step, end, expected
        step += 5000
        progress.add([Episode(each, 20, 0) for each in rng.normal(mean_at(step), 1, 50)], step)


def rising_until(last_step):
    return lambda step: 50 * min(1, step / last_step)


@pytest.mark.parametrize("last_step", [300_000, 2_000_000])
def test_an_open_ended_run_waits_as_long_again_after_its_last_improvement(last_step):
    step, end, _ = play(rising_until(last_step), auto=True)
    assert step == pytest.approx(2 * last_step, rel=0.1)
    assert (end.reason, "has not improved since step" in end.describe()) == ("plateau", True)


@pytest.mark.parametrize(
    ("mean_at", "options", "expected"),
    [
        (rising_until(10_000), {}, 200_000),
        (rising_until(10_000), {"agents": 100}, 2_000_000),
        (lambda _: 0, {}, 500_000),
        (lambda _: 0, {"length": 5000}, 1_500_000),
        (rising_until(10_000), {"fixed": True}, 500_000),
        (rising_until(2_000_000), {"self_play": {}}, 500_000),
        (rising_until(2_000_000), {"max_steps": 50_000}, 50_000),
        (rising_until(2_000_000), {"auto": False}, 500_000),
    ],
)
def test_the_least_length_and_the_written_one(mean_at, options, expected):
    assert play(mean_at, **{"auto": True} | options)[0] == expected


@pytest.mark.parametrize("auto", [True, False])
def test_a_time_lifts_the_default_of_steps_and_the_schedules_aim_at_it(auto):
    step, end, expected = play(lambda _: 0, auto=auto, max_time="15m")
    assert (step, end.reason, set(expected[1:])) == (900_000, "max_time", {900_000})


def test_of_a_time_and_written_steps_the_first_ends_the_run():
    assert play(lambda _: 0, max_time="15m", max_steps=10**7)[0] == 900_000
    step, end, _ = play(lambda _: 0, max_time="15m", max_steps=20_000)
    assert (step, end.reason) == (20_000, "max_steps")


@pytest.mark.parametrize(
    ("text", "seconds"), [("1h30m", 5400), ("2.5 H", 9000), ("90", 90), (7, 7)]
)
def test_a_time_has_units_or_is_in_seconds(text, seconds):
    assert make_settings(max_time=text).max_time == seconds


@pytest.mark.parametrize("text", ["soon", "5 months", "-1h", "0s", "nan", "h", "1" * 10_000 + "x"])
def test_anything_else_is_not_a_time(text):
    with pytest.raises(ValueError, match="max_time"):
        make_settings(max_time=text)
