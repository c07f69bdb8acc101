"""The benchmarks still run, and read their figures rightly. None of this asserts a speed."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.games.aggregate import describe_suite, interquartile_mean
from benchmarks.race import Curve, race
from tests.support.processes import ROOT, posix_only

pytestmark = pytest.mark.slow


def test_a_curve_knows_its_rate_and_when_it_reached_a_target():
    curve = Curve(np.array([2.0, 3, 6]), np.array([0, 100, 800]), np.array([np.nan, 5, 9]))
    assert (curve.steps_per_s, curve.reaching(5), curve.reaching(10)[0]) == (200, (3, 100), np.inf)


@posix_only("shell for the stand-in build that a race launches")
def test_a_race_adds_up_its_players():
    trainer = [sys.executable, "-m", "benchmarks.idle_trainer", "--num-envs", "2"]
    curve = race(trainer, ["--scene", "ball", "--frame-ms", "50"], seconds=2)
    assert 0 < curve.steps[-1] <= 2 * 24 * (1 + 20 * curve.seconds[-1])


def test_the_load_generator_reports_a_row():
    command = [sys.executable, "-m", "benchmarks.load", "--streams", "2", "--seconds", "0.5"]
    assert "| 2 | 24,000 |" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_the_suites_figure_ignores_its_outer_quarters_and_resamples_only_the_seeds():
    assert interquartile_mean(np.array([-99, 0, 1, 2, 3, 4, 5, 99])) == 2.5
    assert describe_suite(np.array([[0.2, 0.2], [0.6, 0.6]])) == "0.40 (95%: 0.40 to 0.40)"
    assert describe_suite(np.array([[0.0, 1.0]])) == "0.50 (95%: 0.00 to 1.00)"
