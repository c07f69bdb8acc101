"""`--initialize-from` after the sensors or actions have changed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.data import (
    MEMORY,
    make_optimizer,
    make_settings,
    make_spec,
    random_readings,
    random_trajectories,
    run_update,
)
from trainer_service.core.errors import CorralError
from trainer_service.core.scene_change import SceneChange
from trainer_service.core.specs import ActionSpec, ObservationSpec
from trainer_service.policy.normalizer import Normalizer
from trainer_service.restore.growth import grow
from trainer_service.restore.tensors import initialize_from, without_adam


def vector(size, stacks=1, **traits):
    prefix = f"StackingSensor_size{stacks}_" if stacks > 1 else ""
    return ObservationSpec(f"{prefix}VectorSensor_size{size}", (size * stacks,), **traits)


def camera(channels, name="Camera"):
    return ObservationSpec(name, (channels, 20, 20), is_8_bit=True)


WIND = ObservationSpec("Anemometer", (2,))
GOAL = ObservationSpec("Goal", (2,), is_goal=True)
ENEMIES = ObservationSpec("Enemies", (4, 3))

# The old sensors, the new ones, and for each old sensor how to read it from the new readings.
CHANGES = {
    "entry": ([vector(4)], [vector(6)], lambda r: [r[0][:, :4]]),
    "sensor that sorts first": ([vector(2)], [WIND, vector(2)], lambda r: [r[1]]),
    "swap": ([WIND, vector(2)], [vector(2), WIND], lambda r: [r[1], r[0]]),
    "stacking": ([vector(2)], [vector(2, 3)], lambda r: [r[0][:, 4:]]),
    "stacked entry": ([vector(2, 2)], [vector(3, 3)], lambda r: [r[0][:, [3, 4, 6, 7]]]),
    "table": (
        [ObservationSpec("Rays", (2, 2), is_table=True)],
        [ObservationSpec("Rays", (3, 4), is_table=True)],
        lambda r: [r[0][:, :2, :2]],
    ),
    "camera": ([vector(2)], [camera(3), vector(2)], lambda r: [r[1]]),
    "beside a camera": (
        [camera(3), vector(2)],
        [WIND, camera(3), vector(3)],
        lambda r: [r[1], r[2][:, :2]],
    ),
    "stacked camera": (
        [camera(3)],
        [camera(6, "StackingSensor_size2_Camera")],
        lambda r: [r[0][:, 3:]],
    ),
    "buffer": ([vector(2)], [ENEMIES, vector(2)], lambda r: [r[1]]),
    "beside a buffer": ([ENEMIES], [WIND, ENEMIES], lambda r: [r[1]]),
    "entity's feature": (
        [ENEMIES, vector(2)],
        [replace(ENEMIES, shape=(4, 5)), vector(3)],
        lambda r: [r[0][:, :, :3], r[1][:, :2]],
    ),
    "goal": ([vector(2)], [GOAL, vector(3)], lambda r: [r[1][:, :2]]),
    "larger goal": (
        [GOAL, vector(2)],
        [WIND, replace(GOAL, shape=(3,)), vector(2)],
        lambda r: [r[1][:, :2], r[2]],
    ),
}
NETWORK = {"hidden_units": 8, "normalize": True}
SIGNALS = {
    "extrinsic": {},
    "curiosity": {"network_settings": {"hidden_units": 6}},
    "rnd": {"network_settings": {"hidden_units": 5, "normalize": True}},
    "gail": {"demo_path": "any", "use_actions": True, "network_settings": {"hidden_units": 7}},
}
SETTINGS = {
    "ppo": {"network_settings": NETWORK, "reward_signals": SIGNALS},
    "one layer": {
        "network_settings": NETWORK | {"num_layers": 1, "vis_encode_type": "fully_connected"}
    },
    "memory": {"network_settings": NETWORK | {"memory": MEMORY, "layer_norm": True}},
    "sac": {"network_settings": NETWORK, "trainer_type": "sac"},
    "poca": {"network_settings": NETWORK, "trainer_type": "poca"},
}


def grown_pair(old, new, settings, changed_at=None):
    """A network with random weights for the old scene, and its like grown for the new one."""
    before = make_optimizer(old, settings)
    after = make_optimizer(new, settings, seed=1)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in without_adam(before.state()).items():
        if tensor.is_floating_point() and tensor.ndim:
            noise = torch.rand(tensor.shape, generator=generator)
            tensor.detach().add_(0.2 * noise if name.endswith(".std") else 0.2 * noise - 0.1)
    saved, fresh = (
        {name: t.detach().numpy().copy() for name, t in without_adam(each.state()).items()}
        for each in (before, after)
    )
    change = SceneChange(old, new, changed_at or {})
    initialize_from("old", grow(saved, fresh, change, settings), after.state())
    return before, after


@torch.no_grad()
def outputs(optimizer, readings):
    policy = optimizer.policy
    observations = [torch.from_numpy(np.ascontiguousarray(each)) for each in readings]
    memory = torch.ones(len(readings[0]), policy.settings.memory_size)
    distributions, memory = policy(observations, torch.ones(()), memory[:, :])
    found = {kind: each.describe() for kind, each in distributions.items()} | {"memory": memory}
    critic = getattr(optimizer, "critic", None)
    if trunk := getattr(getattr(critic, "value", critic), "trunk", None):
        found["critic"] = trunk.body(policy.normalizer(observations))
    return found


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_grown_network_acts_exactly_as_before(change, kind, caplog):
    old_sensors, new_sensors, read_as_before = CHANGES[change]
    old = make_spec(sensors=old_sensors)
    new = make_spec(sensors=new_sensors)
    before, after = grown_pair(old, new, make_settings(**SETTINGS[kind]))
    readings = random_readings(new, 9, np.random.default_rng(0))
    expected = outputs(before, read_as_before(readings))
    torch.testing.assert_close(outputs(after, readings), expected, atol=1e-4, rtol=1e-4)
    assert "afresh" not in caplog.text


@pytest.mark.parametrize("kind", SETTINGS)
def test_new_actions_leave_the_old_ones_as_they_were(kind, caplog):
    old = make_spec(ActionSpec(2, (3, 2)))
    new = make_spec(ActionSpec(3, (4, 2, 5)))
    before, after = grown_pair(old, new, make_settings(**SETTINGS[kind]))
    readings = random_readings(new, 9, np.random.default_rng(0))
    was = outputs(before, readings)
    now = outputs(after, readings)
    torch.testing.assert_close(now["continuous"][:, [0, 1, 3, 4]], was["continuous"])
    new_choice = now["discrete"][:, 3:4]
    assert 0 < new_choice.max() < 0.05
    torch.testing.assert_close(now["discrete"][:, :3] / (1 - new_choice), was["discrete"][:, :3])
    torch.testing.assert_close(now["discrete"][:, 4:6], was["discrete"][:, 3:])
    assert "afresh" not in caplog.text


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_left_after_a_removal_is_kept_and_trains(change):
    new_sensors, old_sensors, _ = CHANGES[change]
    old = make_spec(sensors=old_sensors)
    new = make_spec(ActionSpec(1), new_sensors)
    before, after = grown_pair(old, new, make_settings(**SETTINGS["ppo"]))
    heads = (each.policy.heads["continuous"].mean.weight[0] for each in (before, after))
    torch.testing.assert_close(*heads)
    assert np.isfinite(run_update(after, random_trajectories(new))[-1]["Losses/Value Loss"])


@pytest.mark.parametrize("is_added", [True, False])
def test_the_user_can_say_where_entries_came_or_went(is_added):
    short = make_spec(sensors=[vector(3, 2)])
    long = make_spec(sensors=[vector(5, 2)])
    specs = (short, long) if is_added else (long, short)
    pair = grown_pair(*specs, make_settings(), {"VectorSensor": {1, 2}})
    small, large = pair if is_added else reversed(pair)
    weights = [each.policy.trunk.body.layers[0].weight for each in (small, large)]
    torch.testing.assert_close(weights[0], weights[1][:, [0, 3, 4, 5, 8, 9]])
    with pytest.raises(CorralError, match="must name 2 of the positions 0 to 4"):
        SceneChange(*specs, {"VectorSensor": {1}})


def test_a_change_is_put_into_words():
    old = make_spec(ActionSpec(2), [ENEMIES, ObservationSpec("Eye", (7,)), vector(4)])
    new = make_spec(ActionSpec(3), [WIND, ObservationSpec("Ear", (7,)), vector(5, 2)])
    assert list(SceneChange(old, new, {}).describe()) == [
        "The sensor 'Anemometer' is new.",
        "The sensor 'Ear' was 'Eye'.",
        (
            "The sensor 'StackingSensor_size2_VectorSensor_size5' was 'VectorSensor_size4', and "
            "went from 4 to 5 entries, with the difference assumed to be at the end, and stacks 2 "
            "observations instead of 1."
        ),
        "The sensor 'Enemies' is gone, and so is what was learned from it.",
        (
            "The agent has continuous actions [3], and had continuous actions [2]. Old and new "
            "actions are matched in order, from the first."
        ),
    ]
    assert SceneChange(old, old, {}).is_empty


def test_an_entry_that_is_added_to_a_trained_sensor_is_normalised_at_once():
    normalizer = Normalizer([vector(2)], enabled=True)
    statistics = normalizer.sensors[0]
    statistics.count.fill_(10**7)
    statistics.mean[0] = 5.0
    readings = 200 + 30 * torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    normalizer.absorb([readings])
    assert statistics.mean.tolist() == pytest.approx([5, 200], rel=0.02)
    for _ in range(3):
        normalizer.absorb([readings + 100])
    assert statistics.mean[1].item() == pytest.approx(275, rel=0.02)
    assert statistics.std[1].item() == pytest.approx(np.hypot(30, 100 * 3**0.5 / 4), rel=0.05)


def test_a_camera_of_another_resolution_is_not_said_to_be_kept():
    old, new = (make_spec(sensors=[replace(camera(3), shape=(3, n, n)), WIND]) for n in (20, 24))
    assert list(SceneChange(old, new, {}).describe()) == [
        "The sensor 'Camera' has another resolution, so it must be learned again.",
        "The sensor 'Anemometer' is unchanged.",
    ]
