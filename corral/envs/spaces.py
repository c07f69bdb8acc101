"""A behaviour's sensors and actions, as Gymnasium's spaces."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from corral.envs.values import pack_observations
from trainer_service.core.specs import BehaviorSpec


def observation_space(spec: BehaviorSpec) -> Space[Any]:
    boxes = [
        spaces.Box(0, 255, sensor.shape, np.uint8)
        if sensor.is_8_bit
        else spaces.Box(-np.inf, np.inf, sensor.shape, np.float32)
        for sensor in spec.observations
    ]
    packed = pack_observations(spec.sensor_names, boxes)
    # A list of pairs, since Gymnasium would sort a dict's keys.
    return spaces.Dict(list(packed.items())) if isinstance(packed, dict) else packed


def action_space(spec: BehaviorSpec) -> Space[Any]:
    size = spec.actions.continuous_size
    branches = spec.actions.branch_sizes
    continuous = spaces.Box(-1, 1, (size,), np.float32)
    if not branches:
        return continuous
    discrete = (
        spaces.Discrete(*branches) if len(branches) == 1 else spaces.MultiDiscrete(list(branches))
    )
    return spaces.Dict(continuous=continuous, discrete=discrete) if size else discrete
