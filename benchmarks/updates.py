"""Runs the same updates on the CPU and on a device, eager and captured, and compares them."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from benchmarks.arithmetic import count_flops
from benchmarks.random_steps import random_trajectories
from trainer_service.algorithms.optimizer import Optimizer
from trainer_service.algorithms.registry import build_optimizer
from trainer_service.compute.device import CPU
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.trajectories import Trajectories

COMPARED_MINIBATCHES = 2  # from each end of an update: rounding differences grow with every step
TOLERANCE = 1e-3  # of 1 plus a statistic's size
WEIGHT_TOLERANCE = 0.05  # Adam scales a gradient that is only rounding error up to a full step.


class Case(NamedTuple):
    """A behaviour's shape, and its settings. Most are those of the ML-Agents example so named."""

    sensors: tuple[ObservationSpec, ...]
    actions: ActionSpec
    batch_size: int
    buffer_size: int
    network: dict[str, Any]
    sections: Mapping[str, Any] = {}
    group_size: int = 4


def _sensor(*shape: int, is_goal: bool = False) -> ObservationSpec:
    return ObservationSpec("sensor", shape, is_goal, is_8_bit=len(shape) == 3)


def _signals(**signals: dict[str, Any]) -> dict[str, Any]:
    return {"reward_signals": {"extrinsic": {}, **signals}}


_SAC = {"trainer_type": "sac", "hyperparameters": {"steps_per_update": 10}}
_AUTO = {"hyperparameters": {"normalize_returns": True, "optimizer": "soap", "noise_floor": 0.12}}
_AUTO_SAC = _SAC | {
    "hyperparameters": {"normalize_returns": True, "steps_per_update": 8, "n_step": 3}
}
_DEMO = {"demo_path": "random"}
_CAMERA = (_sensor(3, 84, 84),)
_STEERING = ActionSpec(0, (5,))
_HYBRID = ActionSpec(3, (3, 2))
_PYRAMIDS = (_sensor(172),), _STEERING, 128, 2048, {"hidden_units": 512}
CASES = {
    "3DBall": Case((_sensor(8),), ActionSpec(2), 64, 12_000, {}),
    "Walker": Case(
        (_sensor(243),), ActionSpec(39), 2048, 20_480, {"hidden_units": 512, "num_layers": 3}
    ),
    "Hybrid": Case((_sensor(32),), _HYBRID, 1024, 10_240, {"hidden_units": 256}),
    "Hallway": Case((_sensor(108),), _STEERING, 128, 1024, {"memory": {}}),
    "Sorter": Case((_sensor(20, 23), _sensor(4)), ActionSpec(0, (3, 3, 3)), 512, 4096, {}),
    "Goal": Case((_sensor(8), _sensor(2, is_goal=True)), _STEERING, 256, 2048, {}),
    **{
        encoder: Case(_CAMERA, _HYBRID, 64, 512, {"vis_encode_type": encoder})
        for encoder in ("simple", "nature_cnn", "fully_connected")
    },
    "resnet": Case(_CAMERA, _HYBRID, 32, 128, {"vis_encode_type": "resnet"}),
    "match3": Case((_sensor(6, 8, 9),), _STEERING, 16, 120, {"vis_encode_type": "match3"}),
    "Curiosity": Case(*_PYRAMIDS, _signals(curiosity={})),
    "RND": Case(*_PYRAMIDS, _signals(rnd={})),
    "GAIL": Case(*_PYRAMIDS, _signals(gail=_DEMO | {"use_actions": True, "use_vail": True})),
    "Cloning": Case(*_PYRAMIDS, {"behavioral_cloning": _DEMO}),
    "POCA": Case(
        (_sensor(336),),
        ActionSpec(0, (3, 3, 3)),
        1024,
        4096,
        {"hidden_units": 256},
        {"trainer_type": "poca"},
    ),
    "POCA, no groups": Case((_sensor(8),), _STEERING, 256, 2048, {}, {"trainer_type": "poca"}, 0),
    "SAC": Case((_sensor(8),), _HYBRID, 64, 2048, {"hidden_units": 64}, _SAC),
    "--auto": Case((_sensor(32),), _HYBRID, 128, 512, {"layer_norm": True}, _AUTO),
    "SAC, --auto": Case((_sensor(8),), _HYBRID, 128, 256, {"hidden_units": 64}, _AUTO_SAC),
    "Everything": Case(
        (_sensor(3, 20, 20), _sensor(4, 5), _sensor(6), _sensor(2, is_goal=True)),
        _HYBRID,
        32,
        64,
        {"hidden_units": 32, "memory": {"sequence_length": 4, "memory_size": 16}},
        _signals(curiosity={}, rnd={}, gail=_DEMO | {"use_actions": True, "use_vail": True})
        | {"behavioral_cloning": _DEMO},
    ),
}


def _spec_and_settings(case: Case) -> tuple[BehaviorSpec, BehaviorSettings]:
    sizes = {"batch_size": case.batch_size, "buffer_size": case.buffer_size}
    sizes |= case.sections.get("hyperparameters", {})
    network = {"normalize": True, **case.network}
    settings = BehaviorSettings.model_validate(
        {**case.sections, "network_settings": network, "hyperparameters": sizes}
    )
    return BehaviorSpec("Benchmark", case.sensors, case.actions), settings


def build(case: Case, device: torch.device, captures: bool) -> tuple[Optimizer[Any], Trajectories]:
    spec, settings = _spec_and_settings(case)
    experience = _random_experience(case, seed=0)
    shop = Workshop(spec, device, 0, lambda _path: _random_experience(case, seed=1), captures)
    return build_optimizer(settings, shop), experience


def _random_experience(case: Case, seed: int, fraction: float = 1.0) -> Trajectories:
    spec, settings = _spec_and_settings(case)
    steps = int(fraction * case.buffer_size)
    return random_trajectories(spec, settings, steps, seed, case.group_size)


@contextmanager
def _forbid_host_sync(device: torch.device, *, enabled: bool) -> Iterator[None]:
    if device.type == "cuda" and enabled:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def _update(
    optimizer: Optimizer[Any],
    experience: Trajectories,
    device: torch.device,
    *,
    is_whole: bool,
    progress: float = 0.0,
) -> torch.Tensor:
    """Run an update, and return each minibatch's statistics once the device has finished."""
    with _forbid_host_sync(device, enabled=is_whole):  # The first call checks its capture.
        prepared = optimizer.prepare(experience, progress=progress)
        minibatches = list(prepared.minibatches)
        if not is_whole:  # The last ones are cloning's, if there is any.
            minibatches = minibatches[:COMPARED_MINIBATCHES] + minibatches[-COMPARED_MINIBATCHES:]
        statistics = [value for each in minibatches for value in optimizer.update(each).values()]
        if is_whole:
            statistics += prepared.measure_change().values()
    return torch.stack(statistics).cpu()


class _Measurement(NamedTuple):
    statistics: torch.Tensor  # of a few minibatches
    weight_change: torch.Tensor  # flat: what those minibatches did to the policy
    seconds: float  # of a whole update after them


def _measure(case: Case, device: torch.device, *, captures: bool) -> _Measurement:
    optimizer, experience = build(case, device, captures)
    before = _flat_weights(optimizer)
    statistics = [_update(optimizer, experience, device, is_whole=False)]  # also the warm-up
    # A captured step must also take a shorter buffer, a much longer one, and new schedules.
    for fraction in (0.75, 1.5):
        other = _random_experience(case, seed=2, fraction=fraction)
        statistics.append(_update(optimizer, other, device, is_whole=False, progress=fraction / 2))
    change = _flat_weights(optimizer) - before
    start_s = time.perf_counter()
    _update(optimizer, experience, device, is_whole=True)
    return _Measurement(torch.cat(statistics), change, time.perf_counter() - start_s)


def flops_of(case: Case) -> int:
    """Count the arithmetic of the update that `compare` times."""
    optimizer, experience = build(case, CPU, captures=False)
    return count_flops(lambda: _update(optimizer, experience, CPU, is_whole=True))


def gradient_steps(case: Case) -> Iterator[None]:
    """Run captured updates on the CPU for ever, and yield after each gradient step."""
    optimizer, experience = build(case, CPU, captures=True)
    while True:
        for minibatch in optimizer.prepare(experience, progress=0.0).minibatches:
            optimizer.update(minibatch)
            yield


def _flat_weights(optimizer: Optimizer[Any]) -> torch.Tensor:
    return torch.cat([each.detach().flatten() for each in optimizer.policy.parameters()]).cpu()


class Comparison(NamedTuple):
    """One case's times for an update, and its largest differences from the CPU."""

    cpu_s: float
    eager_s: float
    captured_s: float
    statistics_error: float
    weights_error: float  # relative to the weights' change


def compare(case: Case, device: torch.device) -> Comparison:
    """Run a case on the CPU, and on the device both eagerly and captured.

    Raises:
        RuntimeError: The host has waited for a CUDA device inside an update.
    """
    cpu = _measure(case, CPU, captures=False)
    eager = cpu if device == CPU else _measure(case, device, captures=False)
    captured = _measure(case, device, captures=True)
    statistics = torch.stack([eager.statistics, captured.statistics]) - cpu.statistics
    weights = torch.stack([eager.weight_change, captured.weight_change]) - cpu.weight_change
    return Comparison(
        cpu.seconds,
        eager.seconds,
        captured.seconds,
        statistics_error=float((statistics.abs() / (1 + cpu.statistics.abs())).max()),
        weights_error=float(weights.norm(dim=1).max() / cpu.weight_change.norm()),
    )
