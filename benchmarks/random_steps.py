"""Random experience of any shape, with which an update runs without a scene."""

import math

import numpy as np

from trainer_service.algorithms.registry import build_buffer
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories

_AGENTS = 16


def random_trajectories(
    spec: BehaviorSpec, settings: BehaviorSettings, steps: int, seed: int = 0, group_size: int = 4
) -> Trajectories:
    """Make at least `steps` random steps, in episodes of one length. Group size 0 is no groups."""
    rng = np.random.default_rng(seed)
    ticks = math.ceil(steps / _AGENTS) + 1
    rows = Fragment.zeros(ticks * _AGENTS, spec, settings.network_settings.memory_size)
    for column in (*rows.observations, rows.continuous, rows.reward):
        if column.dtype == np.uint8:
            column[:] = rng.integers(256, size=column.shape)
        else:
            column[:] = rng.normal(size=column.shape)
    rows.discrete[:] = rng.integers(spec.actions.branch_sizes, size=rows.discrete.shape)
    rows.log_probs[:] = -1.0
    rows.action_mask[:] = True
    rows.tick[:], rows.agent[:] = np.divmod(np.arange(len(rows)), _AGENTS)
    if group_size:
        rows.group[:] = 1 + rows.agent // group_size
    rows.kind[-_AGENTS:] = RowKind.TRUNCATED
    uncut = settings.model_copy(update={"time_horizon": ticks})
    buffer = build_buffer(uncut)
    buffer.add(0, rows)
    return buffer.pop_trajectories()
