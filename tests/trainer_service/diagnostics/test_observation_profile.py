import numpy as np
import pytest

from trainer_service.core.fragment import Fragment
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.diagnostics.observation_profile import ObservationProfile, PlayWatch

SPEC = BehaviorSpec("Kart", (ObservationSpec("Rays", (4,)),), ActionSpec(1))


def play(watch, steps, scale=1.0, offset=0.0):
    """Return after how many steps the Play was called changed, if it was."""
    rng = np.random.default_rng(steps)
    watch.begin_play()
    for step in range(10, steps + 1, 10):
        fragment = Fragment.zeros(10, SPEC, 0)
        fragment.observations[0][:] = rng.uniform(-1, 1, (10, 4)) * scale + offset
        if watch.observe(fragment):
            return step
    return None


@pytest.fixture
def watch():
    watch = PlayWatch(SPEC, ObservationProfile(), ObservationProfile())
    assert play(watch, 8000) is None
    return watch


def test_the_same_scene_is_no_change(watch):
    assert [play(watch, steps) for steps in (10, 300, 6000)] == [None] * 3


@pytest.mark.parametrize(("change", "steps"), [({"offset": 500}, 10), ({"scale": 0}, 200)])
def test_far_values_show_at_once_and_stillness_after_some_steps(watch, change, steps):
    assert play(watch, 1000, **change) == steps


def test_a_play_too_short_to_judge_does_not_become_what_was_learned(watch):
    assert [play(watch, 150, scale=0) for _ in range(9)] == [None] * 9
    assert play(watch, 1000, scale=0) == 200


def test_a_checkpoint_without_a_profile_goes_by_its_normalizer():
    prefix = "policy.normalizer.sensors.0"
    tensors = {f"{prefix}.mean": np.zeros(4), f"{prefix}.std": np.full(4, 0.6)}
    for known, expected in ((tensors, 10), ({}, None)):
        watch = PlayWatch(
            SPEC, ObservationProfile(), ObservationProfile.from_normalizer(SPEC, known)
        )
        assert play(watch, 1000, offset=500) == expected
