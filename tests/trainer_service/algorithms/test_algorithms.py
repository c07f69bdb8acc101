"""What POCA and SAC must have in common with PPO, with every other learned part beside them."""

import numpy as np
import pytest
import torch

from tests.support.data import (
    ACTION_SPECS,
    BUFFER,
    DECISION,
    GOAL,
    MEMORY,
    TERMINATED,
    make_buffer,
    make_fragment,
    make_optimizer,
    make_settings,
    make_spec,
    random_readings,
    run_update,
)
from trainer_service.compute.capture.flat_step import flatten

pytestmark = pytest.mark.slow

CASES = pytest.mark.parametrize(
    ("trainer", "actions", "memory"),
    [
        ("poca", "hybrid", MEMORY),
        ("poca", "discrete", None),
        ("sac", "hybrid", MEMORY),
        ("sac", "continuous", None),
        ("sac", "branches", None),
    ],
)


def build(trainer, actions, memory, **options):
    """Return an optimizer and two updates' steps, of which the second has larger groups."""
    spec = make_spec(ACTION_SPECS[actions], (3, BUFFER, GOAL))
    network = {"hidden_units": 6}
    signal = {"network_settings": network}
    settings = make_settings(
        trainer_type=trainer,
        hyperparameters={"batch_size": 8, "buffer_size": 99}
        | ({"steps_per_update": 4} if trainer == "sac" else {"num_epoch": 1}),
        network_settings=network | {"normalize": True, "memory": memory},
        reward_signals={"extrinsic": {}, "curiosity": signal, "gail": signal | {"demo_path": "a"}},
        behavioral_cloning={"demo_path": "a", "num_epoch": 1, "samples_per_update": 8},
    )
    buffer = make_buffer(settings)
    rng = np.random.default_rng(0)
    updates = []
    for agents in (2, 3):
        tick, agent = np.divmod(np.arange(rows := 9 * agents), agents)
        columns = {f"obs_{i}": each for i, each in enumerate(random_readings(spec, rows, rng))}
        columns |= {"tick": tick, "agent": agent, "group": 1, "reward": rng.normal(size=rows)}
        kinds = np.where(tick == 8, TERMINATED, DECISION)
        buffer.add(0, make_fragment(kinds, spec, settings.policy.memory_size, **columns))
        updates.append(buffer.pop_trajectories())
    return make_optimizer(spec, settings, **options), updates


@CASES
@pytest.mark.long
def test_a_captured_step_changes_every_weight_and_just_as_the_eager_one(
    trainer, actions, memory, caplog, monkeypatch
):
    for module in ("attention", "layers"):  # As on a GPU. A step that skips work is not captured.
        monkeypatch.setattr(f"trainer_service.policy.{module}.can_skip_work", lambda _tensor: False)
    results = []
    for captures in (True, False):
        optimizer, updates = build(trainer, actions, memory, captures=captures)
        before = {name: tensor.clone() for name, tensor in optimizer.state().items()}
        results.append(([run_update(optimizer, each) for each in updates], dict(optimizer.state())))
        assert len(optimizer._inner._capturer._captured) == 2 * captures
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not caplog.text
    after = results[0][1]
    assert not [name for name in before if "weight" in name and before[name].equal(after[name])]


@CASES
@pytest.mark.usefixtures("meta_adam")
def test_an_update_stays_on_its_device_and_never_reads_from_it(trainer, actions, memory):
    optimizer, (trajectories, _) = build(trainer, actions, memory, device="meta")
    tensors = list(optimizer.state().values())
    prepared = optimizer.prepare(trajectories, 0.0)
    for minibatch in {type(each): each for each in prepared.minibatches}.values():
        tensors += [*optimizer.update(minibatch).values(), *flatten([minibatch])]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
