"""A run that plays far worse than the checkpoint that it starts from."""

import numpy as np
import pytest

from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.score import Score, score_episodes
from trainer_service.diagnostics.weak_start import SourceScore, StartWatch

RETURNS = {
    "wins": lambda rng, n: rng.random(n) < 0.9,
    "rare wins": lambda rng, n: rng.random(n) < 0.1,
    "around zero": lambda rng, n: rng.normal(0, 1, n),
    "long tail": lambda rng, n: rng.exponential(10, n),
    "rare disasters": lambda rng, n: np.where(rng.random(n) < 0.03, -50, 1),
}


def episodes(returns):
    return [Episode(float(each), 1, 0) for each in returns]


def watch(source, returns, parameters=None):
    """Return the finding after each four episodes."""
    start = StartWatch(SourceScore(source, "The cause."))
    found = []
    for index in range(0, len(returns), 4):
        start.add(episodes(returns[index : index + 4]), parameters or {})
        found.append(start.finding)
    return found


@pytest.mark.parametrize("kind", RETURNS)
def test_a_run_that_plays_as_well_as_its_source_is_hardly_ever_reported(kind):
    rng = np.random.default_rng(0)
    draw = RETURNS[kind]
    runs = (watch(score_episodes(episodes(draw(rng, 100))), draw(rng, 120)) for _ in range(200))
    assert sum(map(any, runs)) <= 1


def test_a_small_but_certain_loss_is_not_reported():
    assert not any(watch(score_episodes(episodes([1.0] * 100)), [0.9] * 200))


@pytest.mark.parametrize("source", [Score(0.95), score_episodes(episodes([1] * 95 + [0] * 5))])
def test_a_fall_is_reported_early_and_withdrawn_once_it_is_made_up(source):
    found = watch(source, [0, 0, 0, 0, 1] * 40 + [1] * 100 + [0] * 200)
    assert found[7].severity == "warning"
    assert found[7].message.endswith("The cause.")
    assert found[60]
    assert not any(found[75:])


def test_under_other_environment_parameters_a_fall_is_only_a_note():
    assert watch(Score(1.0), [0] * 40, {"distance": (9.0,)})[-1].severity == "note"
