"""Small specs, settings and fragments."""

import numpy as np
import torch

from trainer_service.algorithms.registry import build_buffer, build_optimizer
from trainer_service.buffers.rollout_buffer import RolloutBuffer
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec

DECISION, TERMINATED, TRUNCATED, CUT, INVALID = RowKind
ACTION_SPECS = {
    "continuous": ActionSpec(3),
    "discrete": ActionSpec(0, (4,)),
    "branches": ActionSpec(0, (3, 1, 2)),
    "hybrid": ActionSpec(2, (3, 2)),
}
CAMERA = ObservationSpec("camera", (3, 36, 40), is_8_bit=True)
GRID = ObservationSpec("grid", (2, 37, 36))
BUFFER = ObservationSpec("buffer", (4, 3))
GOAL = ObservationSpec("goal", (2,), is_goal=True)
EVERY_SENSOR = (CAMERA, BUFFER, 5, GOAL, GRID)
MEMORY = {"sequence_length": 4, "memory_size": 6}


def make_spec(actions=ACTION_SPECS["hybrid"], sensors=(1,), name="Agent"):
    """A number among the sensors stands for a vector of that size."""
    specs = []
    for sensor in sensors:
        is_size = isinstance(sensor, int)
        specs.append(ObservationSpec(f"s{sensor}", (sensor,)) if is_size else sensor)
    return BehaviorSpec(name, tuple(specs), actions)


SPEC = make_spec()


def make_settings(**sections):
    return BehaviorSettings.model_validate({"network_settings": {"hidden_units": 16}} | sections)


def make_optimizer(spec, settings, device="cpu", demonstrations=None, seed=0, captures=False):
    def load(_path):
        return demonstrations or random_trajectories(spec, seed=1)

    return build_optimizer(settings, Workshop(spec, torch.device(device), seed, load, captures))


def make_buffer(settings):
    return build_buffer(settings)


def run_update(optimizer, trajectories, progress=0.0):
    """Return each minibatch's statistics."""
    minibatches = optimizer.prepare(trajectories, progress).minibatches
    statistics = []
    for minibatch in minibatches:
        tensors = optimizer.update(minibatch)
        statistics.append({tag: tensor.item() for tag, tensor in tensors.items()})
    return statistics


def random_readings(spec, rows, rng):
    """Return an array of readings for each sensor. Some of a buffer's entities are absent."""
    arrays = []
    for sensor in spec.observations:
        shape = (rows, *sensor.shape)
        readings = rng.integers(256, size=shape) if sensor.is_8_bit else rng.normal(3, 2, shape)
        if len(sensor.shape) == 2:
            readings[rng.random(shape[:2]) < 0.4] = 0
        arrays.append(readings.astype(sensor.dtype))
    return arrays


def make_fragment(kinds, spec=SPEC, memory_size=0, **given):
    """Make rows of the given kinds. Other columns are zeros, with every choice allowed."""
    columns = Fragment.zeros(len(kinds), spec, memory_size).columns()
    for name, values in {"kind": kinds, "action_mask": True, **given}.items():
        column = columns[name]
        values = np.asarray(values)
        column[:] = values[:, None] if values.ndim == 1 and column.ndim == 2 else values
    return Fragment.from_columns(columns)


def make_trajectories(fragment, time_horizon=1000):
    buffer = RolloutBuffer(1, time_horizon)
    buffer.add(0, fragment)
    return buffer.pop_trajectories()


def random_trajectories(spec=SPEC, steps=40, memory_size=0, seed=0):
    rng = np.random.default_rng(seed)
    rows = steps + 1
    observations = {f"obs_{i}": each for i, each in enumerate(random_readings(spec, rows, rng))}
    fragment = make_fragment(
        [DECISION] * steps + [TERMINATED],
        spec,
        memory_size,
        discrete=rng.integers(spec.actions.branch_sizes, size=(rows, spec.actions.branches)),
        continuous=rng.normal(size=(rows, spec.actions.continuous_size)),
        reward=rng.normal(size=rows),
        log_probs=-1.0,
        **observations,
    )
    return make_trajectories(fragment)


def steps_of(minibatch):
    return minibatch.data.steps.select(minibatch.indices.steps)


def target_of(minibatch, name):
    return minibatch.indices.gather(getattr(minibatch.data, name))
