"""`--initialize-from` after entries that were placeholders have come into use."""

import numpy as np
import pytest
import torch

from tests.support.data import BUFFER, GOAL, MEMORY, make_settings, make_spec, random_readings
from tests.support.restoring import (
    assert_alike,
    checkpoint_after,
    features,
    initialize,
    random_optimizer,
)

SPEC = make_spec(sensors=[BUFFER, GOAL, 5])
KINDS = {
    "ppo": {"reward_signals": {"extrinsic": {}, "curiosity": {}}},
    "sac": {"trainer_type": "sac"},
    "poca": {"trainer_type": "poca"},
}


def settings_of(kind="ppo", *, normalize):
    network = {"hidden_units": 8, "normalize": normalize, "goal_conditioning_type": "hyper"}
    sections = KINDS[kind] | {"network_settings": network | {"memory": MEMORY}}
    if kind == "ppo":
        small = {"network_settings": network | {"hidden_units": 4}}
        sections["reward_signals"] = {"extrinsic": {}, "curiosity": small}
    return make_settings(**sections)


def readings(*, are_held):
    _, goal, vector = found = random_readings(SPEC, 300, np.random.default_rng(0))
    if are_held:
        goal[:, 1] = 1
        vector[:, 1:4] = (-1, 0, 200)
    return found


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("known", ["normaliser", "evidence", "both"])
def test_entries_that_were_constant_are_ignored_at_first(kind, known):
    settings = settings_of(kind, normalize=known != "evidence")
    held = readings(are_held=True)
    before = random_optimizer(SPEC, settings)
    source = checkpoint_after(before, settings, held, has_evidence=known != "normaliser")
    after, _ = initialize(SPEC, settings, source)
    for now in (held, readings(are_held=False)):
        assert_alike(features(after, now), features(before, held))


def test_they_are_then_normalised_by_their_new_values_alone():
    settings = settings_of(normalize=True)
    used = readings(are_held=False)
    source = checkpoint_after(random_optimizer(SPEC, settings), settings, readings(are_held=True))
    after, _ = initialize(SPEC, settings, source)
    tensors = checkpoint_after(after, settings, used).tensors
    for owner in ("policy", "signals.curiosity"):
        mean = tensors[f"{owner}.normalizer.sensors.2.mean"]
        assert mean == pytest.approx(used[2].mean(axis=0), rel=0.01)


def test_they_are_found_beside_a_new_sensor():
    settings = settings_of(normalize=True)
    held = readings(are_held=True)
    before = random_optimizer(SPEC, settings)
    larger = make_spec(sensors=[3, *SPEC.observations])
    after, _ = initialize(larger, settings, checkpoint_after(before, settings, held))
    now = [np.ones((300, 3), "f4"), *readings(are_held=False)]
    assert_alike(features(after, now), features(before, held))


@pytest.mark.parametrize("normalize", [False, True])
def test_what_an_earlier_run_learned_outlasts_a_run_in_which_the_entry_was_constant(normalize):
    settings = settings_of(normalize=normalize)
    used = readings(are_held=False)
    first = checkpoint_after(random_optimizer(SPEC, settings), settings, used)
    second, restored = initialize(SPEC, settings, first)
    source = checkpoint_after(second, settings, readings(are_held=True), restored.inherited)
    third, _ = initialize(SPEC, settings, source)
    torch.testing.assert_close(features(third, used), features(second, used))


def test_what_was_learned_before_a_broken_build_is_kept():
    settings = settings_of(normalize=False)
    used = readings(are_held=False)
    before = random_optimizer(SPEC, settings)
    source = checkpoint_after(before, settings, readings(are_held=True))
    source.metadata.evidence["has_dropped_experience"] = True
    after, _ = initialize(SPEC, settings, source)
    assert_alike(features(after, used), features(before, used))
