"""`--initialize-from` after a ray sensor's tags or rays have changed."""

import re
import shlex

import numpy as np
import pytest

from tests.support.data import make_settings, make_spec
from tests.support.restoring import (
    assert_alike,
    checkpoint_after,
    features,
    initialize,
    random_optimizer,
)
from trainer_service.config.run import CheckpointSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ObservationSpec
from trainer_service.restore.entry_statistics import EntryStatistics
from trainer_service.restore.ray_sensors import find_ray_change

ROWS = 400


def scan(rays, tags, stacks=1, reach=1.0):
    """Readings as Unity sends them, [ROWS, stacks, rays, tags + 2]. Some hits have no tag."""
    rng = np.random.default_rng(0)
    hit = rng.integers(tags + 2, size=(ROWS, stacks, rays))
    readings = np.eye(tags + 2, dtype="f4")[hit]
    readings[..., -1] = np.where(hit == tags, 1, reach * rng.random(hit.shape))
    return readings


def spec_of(readings, name):
    stacks = readings.shape[1]
    prefix = f"StackingSensor_size{stacks}_" if stacks > 1 else ""
    return make_spec(sensors=[ObservationSpec(prefix + name, (readings[0].size,))])


def check(old, new, name="RayPerceptionSensor", known="all", changed_at=None):
    """Assert that the grown network reads `new` as the first one read `old`."""
    is_normalized = known in ("all", "normaliser")
    settings = make_settings(network_settings={"hidden_units": 8, "normalize": is_normalized})
    before = random_optimizer(spec_of(old, name), settings)
    flat = [old.reshape(ROWS, -1)]
    source = checkpoint_after(before, settings, flat, has_evidence=known in ("all", "evidence"))
    after, _ = initialize(spec_of(new, name), settings, source, changed_at)
    assert_alike(features(after, [new.reshape(ROWS, -1)]), features(before, flat))


def offered(error, case):
    """Read the flag that an error offers for a case, as the command line would."""
    _, value = shlex.split(re.search(rf"If [^\n]*{case}: (.*)", str(error.value))[1])
    return CheckpointSettings(changed_at=value).changed_entries


@pytest.mark.parametrize("known", ["all", "normaliser", "evidence", "nothing"])
@pytest.mark.parametrize(
    ("rays", "tags", "stacks"), [(5, 2, 1), (7, 1, 3), (3, 1, 1), (11, 4, 2), (1, 3, 1), (9, 7, 1)]
)
def test_a_new_tag_is_found_in_every_ray(rays, tags, stacks, known, caplog):
    caplog.set_level("INFO")
    old = scan(rays, tags, stacks)
    check(old, np.insert(old, tags, 1, axis=-1), known=known)
    assert re.search(rf"to {rays} rays? and {tags + 1} tags", caplog.text)


@pytest.mark.parametrize("known", ["normaliser", "evidence"])
def test_a_ray_sensor_of_any_name_is_known_by_its_values(known):
    old = scan(7, 3)
    check(old, np.insert(old, [3, 3], 1, axis=-1), "Whiskers", known)


@pytest.mark.parametrize("name", ["Whiskers", "ArraySensor"])
def test_another_sensor_of_the_same_sizes_grows_at_its_end(name):
    new = np.random.default_rng(0).random((ROWS, 1, 1, 25), "f4")
    check(new[..., :20], new, name)


def test_with_more_rays_the_old_ones_keep_their_angles():
    new = scan(9, 2, stacks=2)  # at 0, -1, 1, -2, 2, -3, 3, -4 and 4 quarters of Max Ray Degrees
    check(new[:, :, [0, 3, 4, 7, 8]], new)


def test_rays_that_seem_to_run_from_left_to_right_are_asked_about():
    new = scan(9, 2, reach=1 - abs(np.linspace(-0.8, 0.8, 9)))
    with pytest.raises(CorralError) as error:
        check(new[:, :, ::2], new)
    check(new[:, :, ::2], new, changed_at=offered(error, "Alternating Ray Order off"))


def test_sizes_that_fit_both_more_rays_and_more_tags_are_asked_about():
    old = scan(3, 1)
    new = np.insert(old, [1, 1], 1, axis=-1)
    with pytest.raises(CorralError, match="to 5 rays and 1 tag: --changed-at") as error:
        check(old, new)
    check(old, new, changed_at=offered(error, "to 3 rays and 3 tags"))


def test_a_change_of_both_rays_and_tags_is_not_taken_for_more_tags():
    new = scan(7, 3)
    old = np.delete(new[:, :, [0, 3, 4, 5, 6]], 2, axis=-1)
    with pytest.raises(CorralError) as error:
        check(old, new)
    check(old, new, changed_at=offered(error, "to 7 rays and 3 tags"))


def test_a_removed_tag_is_asked_about():
    new = scan(5, 2)
    old = np.insert(new, 1, 0, axis=-1)
    with pytest.raises(CorralError) as error:
        check(old, new, known="evidence")
    check(old, new, known="evidence", changed_at=offered(error, "losing Element 1"))


def test_a_sensor_that_only_its_sizes_show_to_be_rays_is_asked_about():
    old = scan(5, 2)
    with pytest.raises(CorralError, match="last entries came or went: --changed-at Eyes:20-24"):
        check(old, np.insert(old, 2, 1, axis=-1), "Eyes", known="nothing")


@pytest.mark.parametrize(("old_size", "size"), [(9, 12), (6, 9), (9, 10), (10, 15)])
def test_a_one_hot_vector_is_not_taken_for_rays(old_size, size):
    share = np.full(old_size, 1 / old_size)
    known = {0: EntryStatistics(share, share, np.zeros(old_size, bool))}
    old = ObservationSpec("Goal", (old_size,))
    new = ObservationSpec("Goal", (size,))
    assert find_ray_change(known, 0, old, new) is None


def test_without_statistics_three_more_rays_a_side_are_not_taken_for_one():
    new = scan(9, 2)
    old = new[:, :, [0, 7, 8]]
    with pytest.raises(CorralError) as error:
        check(old, new, known="nothing")
    check(old, new, known="nothing", changed_at=offered(error, "to 9 rays and 2 tags"))
