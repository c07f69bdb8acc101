"""Runs the same PPO updates on the CPU and on a GPU, and compares their results and their times.

    .venv/bin/python benchmarks/gpu.py

It needs no Ray and no Unity. It exits 1 if the results differ, or if the host waits for a CUDA
device inside an update.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.learner.device import choose_device
from trainer_service.optimizers.ppo import PPO
from trainer_service.optimizers.rollout_buffer import RolloutBuffer

AGENTS = 16
COMPARED_MINIBATCHES = 10  # Rounding differences grow with every step, so only a few are compared.
TOLERANCE = 1e-3


class Case(NamedTuple):
    """A behaviour's shape, and the size of its network and its updates."""

    observed: int
    actions: ActionSpec
    hidden_units: int
    num_layers: int
    batch_size: int
    buffer_size: int


CASES = {
    "3DBall": Case(8, ActionSpec(2), 128, 2, 64, 12_000),
    "Walker": Case(243, ActionSpec(39), 512, 3, 2048, 20_480),
    "Hybrid": Case(32, ActionSpec(3, (3, 2)), 256, 2, 1024, 10_240),
}


def _spec(case: Case) -> BehaviorSpec:
    return BehaviorSpec("Benchmark", (ObservationSpec("vector", (case.observed,)),), case.actions)


def _optimizer(case: Case, device: torch.device) -> PPO:
    network = {"normalize": True, "hidden_units": case.hidden_units, "num_layers": case.num_layers}
    sizes = {"batch_size": case.batch_size, "buffer_size": case.buffer_size}
    settings = BehaviorSettings.model_validate(
        {"network_settings": network, "hyperparameters": sizes}
    )
    return PPO(_spec(case), settings, device, seed=0)


def _random_experience(case: Case) -> Trajectories:
    rng, rows = np.random.default_rng(0), case.buffer_size + AGENTS
    layout = Fragment.layout(_spec(case))
    columns = {name: np.zeros((rows, *c.shape), c.dtype) for name, c in layout.items()}
    for name in ("obs_0", "continuous", "reward"):
        columns[name][:] = rng.normal(size=columns[name].shape)
    columns["discrete"][:] = rng.integers(2, size=columns["discrete"].shape)
    columns["log_probs"][:], columns["action_mask"][:] = -1.0, True
    columns["agent"][:] = np.arange(rows) % AGENTS
    columns["kind"][-AGENTS:] = RowKind.TRUNCATED
    buffer = RolloutBuffer(case.buffer_size, time_horizon=1000)
    buffer.take(0, Fragment.from_columns(columns))
    return buffer.draw()


@contextmanager
def _host_may_not_wait(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def _update(
    optimizer: PPO, experience: Trajectories, device: torch.device, limit: int | None = None
) -> torch.Tensor:
    """Run an update, and return each minibatch's statistics once the device has finished."""
    with _host_may_not_wait(device):
        minibatches = islice(optimizer.prepare(experience, progress=0.0).minibatches, limit)
        statistics = [value for each in minibatches for value in optimizer.update(each).values()]
    return torch.stack(statistics).cpu()


def _measure(case: Case, device: torch.device) -> tuple[torch.Tensor, float]:
    """Return the first minibatches' statistics, and the seconds that a whole update then takes."""
    optimizer, experience = _optimizer(case, device), _random_experience(case)
    statistics = _update(optimizer, experience, device, COMPARED_MINIBATCHES)  # also the warm-up
    began_s = time.perf_counter()
    _update(optimizer, experience, device)
    return statistics, time.perf_counter() - began_s


def _main() -> int:
    parser = argparse.ArgumentParser(description="Compare PPO updates on the CPU and on a GPU.")
    parser.add_argument("--device", default="cuda", help="what to compare with the CPU")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    try:
        device = choose_device(arguments.device)
    except CorralError as error:
        parser.exit(2, f"{error}\n")

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads, against {name}\n")
    print("| Case | CPU s/update | Device s/update | Speed-up | Largest difference |")
    print("|---|---|---|---|---|")
    differences = []
    for case in arguments.cases:
        expected, cpu_s = _measure(CASES[case], torch.device("cpu"))
        found, device_s = _measure(CASES[case], device)
        differences.append(float(((found - expected).abs() / (1 + expected.abs())).max()))
        times = f"{cpu_s:.3f} | {device_s:.3f} | {cpu_s / device_s:.1f}"
        print(f"| {case} | {times} | {differences[-1]:.1e} |")
    return 0 if all(difference <= TOLERANCE for difference in differences) else 1


if __name__ == "__main__":
    sys.exit(_main())
