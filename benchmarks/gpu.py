"""`make gpu-check`: checks and times corral on a GPU, and writes one report.

It compares every algorithm, encoder and reward signal with the CPU, and trains scenes to their
targets through the real learner and a worker. It needs corral's dependencies, but neither Ray, nor
Unity, nor a network, nor an installed corral. It exits 1 if any check fails.
"""

import argparse
import logging
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

import corral  # noqa: E402
from benchmarks.arithmetic import flops_per_s  # noqa: E402
from benchmarks.updates import CASES, TOLERANCE, WEIGHT_TOLERANCE, compare, flops_of  # noqa: E402
from trainer_service.compute import device as devices  # noqa: E402
from workers.scenes.catalog import SCENES  # noqa: E402

_UPDATE_COLUMNS = (
    "CPU, eager",
    "Device, eager",
    "Device, captured",
    "Arithmetic alone",
    "Steps/s",
    "Differences",
)
_RUN_COLUMNS = "Steps to the target", "Seconds", "Mean policy lag"


class Report:
    """Prints a Markdown report and writes it line by line, so that a crash loses none of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failures: list[str] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self._warnings = BufferingHandler(capacity=10_000)
        self._warnings.setLevel(logging.WARNING)
        logging.getLogger().addHandler(self._warnings)

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")

    def begin_table(self, title: str, columns: Sequence[str]) -> None:
        self.write(f"\n| {' | '.join([title, *columns])} |\n{'|---' * (len(columns) + 1)}|")

    def check(self, name: str, measure: Callable[[], Sequence[str]]) -> None:
        """Add a row. An exception or a warning, such as that of a failed capture, is a failure."""
        try:
            cells = measure()
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{name}: {error!r}")
            cells = ["FAILED"]
        self.failures += [f"{name}: {record.getMessage()}" for record in self._warnings.buffer]
        self._warnings.flush()
        self.write(f"| {' | '.join([name, *cells])} |")


def _compare_update(name: str, device: torch.device, *, tf32: bool) -> list[str]:
    with devices.gpu_options(tf32=tf32):
        result = compare(CASES[name], device)
    *times_s, statistics, weights = result
    errors = f"{statistics:.1e} in the statistics, {weights:.1e} in the weights"
    if not (tf32 or (statistics <= TOLERANCE and weights <= WEIGHT_TOLERANCE)):
        raise ValueError(f"the results differ from the CPU's by {errors}")
    rate = CASES[name].buffer_size / result.captured_s
    times_s.append(flops_of(CASES[name]) / flops_per_s(device))
    return [*(f"{seconds:.3f} s" for seconds in times_s), f"{rate:,.0f}", errors]


def _train(scene: str, flags: dict[str, Any]) -> list[str]:
    began_s = time.monotonic()
    target = SCENES[scene].target
    with tempfile.TemporaryDirectory() as folder:
        result = corral.train(
            env=f"builtin:{scene}",
            num_workers=0,
            seed=1,
            results_dir=folder,
            target_reward=target,
            **flags,
        )
    ((name, behavior),) = result.stats.behaviors.items()
    if not (behavior.reached_target and name in result.models):
        raise ValueError(f"it reached {behavior.mean_reward}, and not {target}")
    return [f"{behavior.step:,}", f"{time.monotonic() - began_s:.0f}", f"{behavior.lag:.1f}"]


def _training_runs(device: torch.device) -> Iterator[tuple[str, dict[str, Any]]]:
    flags = {"torch_device": str(device)}
    yield from ((scene, flags) for scene in ("ball", "orchard"))
    yield "ball", flags | {"auto": False}
    if device.type == "cuda":
        yield from ((scene, flags | {"cuda_graphs": True}) for scene in ("ball", "orchard"))
        yield "orchard", flags | {"worker_device": str(device)}
        yield "orchard", {}  # corral times both devices, and chooses.


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu checks this script itself")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="only these, and no training")
    parser.add_argument("--tf32", action="store_true", help="time with it, and do not compare")
    parser.add_argument("--report", type=Path, default=Path("results/gpu-check.md"))
    arguments = parser.parse_args()
    began_s = time.monotonic()
    try:
        (device,) = devices.usable_devices(arguments.device)
    except corral.CorralError as error:
        parser.exit(2, f"{error}\n")
    devices.keep_freed_memory()
    # For the worker's process.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))

    report = Report(arguments.report)
    report.write(
        f"# corral on {device}\n\n{devices.describe_software(devices.find_nvidia_gpu())} Python "
        f"{platform.python_version()} on {platform.platform()}, {torch.get_num_threads()} threads."
    )
    report.begin_table("One update", _UPDATE_COLUMNS)
    for name in arguments.cases or CASES:
        report.check(name, partial(_compare_update, name, device, tf32=arguments.tf32))
    if not arguments.cases:
        report.begin_table("Training", _RUN_COLUMNS)
        for scene, flags in _training_runs(device):
            name = ", ".join([scene, *(f"{flag}={value}" for flag, value in flags.items())])
            report.check(name, partial(_train, scene, flags))
    verdict = "FAILED" if report.failures else "Passed"
    report.write(f"\n{verdict} in {time.monotonic() - began_s:.0f} s.")
    for failure in report.failures:
        report.write(f"- {failure}")
    print(f"The report is {report.path}.")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(_main())
