"""A behaviour's sensors and actions, as Gymnasium's spaces."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from corral.envs.values import pack_observations
from trainer_service.core.specs import BehaviorSpec, ObservationSpec


def observation_space(spec: BehaviorSpec) -> Space[Any]:
    boxes = [_sensor_space(sensor) for sensor in spec.observations]
    packed = pack_observations(spec.sensor_names, boxes)
    if isinstance(packed, dict):
        return spaces.Dict(list(packed.items()))  # Gymnasium would sort a dict, but not a list.
    return packed


def _sensor_space(sensor: ObservationSpec) -> spaces.Box:
    if sensor.is_8_bit:
        return spaces.Box(0, 255, sensor.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, sensor.shape, np.float32)


def action_space(spec: BehaviorSpec) -> Space[Any]:
    size = spec.actions.continuous_size
    branches = spec.actions.branch_sizes
    continuous = spaces.Box(-1, 1, (size,), np.float32)
    if not branches:
        return continuous
    discrete: Space[Any]
    if len(branches) == 1:
        discrete = spaces.Discrete(branches[0])
    else:
        discrete = spaces.MultiDiscrete(list(branches))
    if size == 0:
        return discrete
    return spaces.Dict(continuous=continuous, discrete=discrete)
