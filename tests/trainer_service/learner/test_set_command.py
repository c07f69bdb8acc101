"""What `corral set` makes of a name, and what it says about a likely mistake."""

from dataclasses import replace
from datetime import timedelta

import pytest

from tests.support.in_process import run_settings, running
from trainer_service.core.errors import CorralError
from trainer_service.stats.progress import time_left


@pytest.fixture
def run(tmp_path):
    parameters = {"environment_parameters": {"wind_speed": 1.0}}
    with running(run_settings(tmp_path, behavior={"max_steps": 10**9}, **parameters)) as run:
        run.wait_for(lambda: (ferry := run.behavior("Ferry")) and ferry.step > 10)
        yield run


def test_spaces_around_a_name_are_dropped(run):
    assert not run.learner.set("learning_rate ", 1e-4).warning
    assert not run.learner.set(" wind_speed\t", 2).warning
    path = "behaviors.Ferry.hyperparameters.learning_rate"
    assert run.learner.stats().parameters == {path: 1e-4, "wind_speed": 2}
    run.learner.set(" learning_rate", None)
    assert run.learner.stats().parameters == {"wind_speed": 2}


def test_a_name_that_the_configuration_lacks_is_questioned(run):
    meant = {"lr": "learning_rate", "LR": "learning_rate", "eps": "epsilon", "wind": "wind_speed"}
    for name, expected in meant.items():
        outcome, warning = run.learner.set(name, 1)
        assert outcome == f"The environment parameter {name} is set to 1."
        assert f"Did you mean {expected!r}?" in warning
    assert "changes nothing unless the scene reads" in run.learner.set("gravity", 1).warning
    assert not run.learner.set("gravity", 2).warning
    assert run.learner.set("lr", 2).warning
    assert not run.learner.set("environment_parameters.mass", 1).warning


def test_max_steps_below_the_step_says_that_training_ends(run):
    assert "ends" not in run.learner.set("max_steps", 10**8).outcome
    assert "so its training ends" in run.learner.set("max_steps", 5).outcome


def test_undoing_max_steps_does_not_end_the_training(tmp_path):
    slow = {"engine_settings": {"target_frame_rate": 30}}
    with running(run_settings(tmp_path, behavior={"max_steps": 1500}, **slow)) as run:
        run.wait_for(lambda: run.behavior("Ferry"))
        run.learner.set("max_steps", 10**9)
        run.wait_for(lambda: run.behavior("Ferry").step > 1500)
        with pytest.raises(CorralError, match="past its configured max_steps of 1,500"):
            run.learner.set("max_steps", None)
        assert run.behavior("Ferry").training


def test_the_time_left_is_positive_or_none(run):
    ferry = replace(run.behavior("Ferry"), max_steps=1000, steps_per_s=100.0)
    left = [time_left(replace(ferry, step=step)) for step in (0, 999, 1000, 1200)]
    assert left == [timedelta(seconds=10), timedelta(seconds=1), None, None]
