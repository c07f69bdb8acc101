"""`make gpu-check`: checks and times corral on a GPU, and writes one report.

It compares every algorithm, encoder and reward signal with the CPU, and trains scenes to their
targets through the real learner and a worker. It needs corral's dependencies, but neither Ray, nor
Unity, nor a network, nor an installed corral. It exits 1 if any check fails.
"""

import argparse
import logging
import os
import platform
import re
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
from trainer_service.runs.checkpoint import read_newest  # noqa: E402
from workers.scenes.catalog import SCENES  # noqa: E402

_PARTS = "updates", "training", "other"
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
    with devices.gpu_options(device, tf32=tf32, is_repeatable=False):
        result = compare(CASES[name], device)
    *times_s, statistics, weights = result
    errors = f"{statistics:.1e} in the statistics, {weights:.1e} in the weights"
    if not (tf32 or (statistics <= TOLERANCE and weights <= WEIGHT_TOLERANCE)):
        raise ValueError(f"the results differ from the CPU's by {errors}")
    rate = CASES[name].buffer_size / result.captured_s
    times_s.append(flops_of(CASES[name]) / flops_per_s(device))
    return [*(f"{seconds:.3f} s" for seconds in times_s), f"{rate:,.0f}", errors]


def _run(scene: str, folder: str, **flags: Any) -> corral.Result:
    return corral.train(env=f"builtin:{scene}", num_workers=0, seed=1, results_dir=folder, **flags)


def _train(scene: str, flags: dict[str, Any]) -> list[str]:
    """Train a scene to its target."""
    began_s = time.monotonic()
    target = SCENES[scene].target
    with tempfile.TemporaryDirectory() as folder:
        result = _run(scene, folder, target_reward=target, **flags)
    ((name, behavior),) = result.stats.behaviors.items()
    if not (behavior.reached_target and name in result.models):
        raise ValueError(f"it reached {behavior.mean_reward}, and not {target}")
    return [f"{behavior.step:,}", f"{time.monotonic() - began_s:.0f}", f"{behavior.lag:.1f}"]


def _training_runs(device: torch.device) -> Iterator[tuple[str, dict[str, Any]]]:
    flags = {"torch_device": str(device)}
    for scene in ("ball", "orchard", "signpost", "drawbridge"):
        yield scene, flags
    yield "ball", flags | {"auto": False}
    yield "ball", flags | {"eager": True}
    if devices.has_bf16(device):
        yield "orchard", flags | {"bf16": True}
    if device.type == "cuda":
        yield "orchard", flags | {"worker_device": str(device)}


def _for_steps(steps: int) -> dict[str, Any]:
    return {"default_settings.max_steps": steps}


def _check_repeatable(scene: str, device: torch.device) -> list[str]:
    weights = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            flags = {"policy_lag": 0, "torch_device": str(device), "set": _for_steps(3000)}
            result = _run(scene, folder, **flags)
            (name,) = result.models
            checkpoint = read_newest(result.folder / name)
            if checkpoint is None:
                raise ValueError("the run saved no checkpoint")
            weights.append({name: each.tobytes() for name, each in checkpoint.tensors.items()})
    if weights[0] != weights[1]:
        raise ValueError("two runs with one seed ended with different weights")
    return ["Two runs end with the same weights"]


def _check_two_behaviors(device: torch.device) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        flags = {"auto": True, "torch_device": str(device), "set": _for_steps(10_000)}
        result = _run("fencing=Left,Right", folder, **flags)
    if result.models.keys() != {"Left", "Right"}:
        raise ValueError(f"it exported {list(result.models)}")
    return ["Both train and are exported"]


def _check_resume_on_cpu(device: torch.device) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        _run("ball", folder, torch_device=str(device), set=_for_steps(3000))
        result = _run("ball", folder, resume=True, torch_device="cpu", set=_for_steps(6000))
    if result.stats.behaviors["Ball"].step < 6000:
        raise ValueError("the resumed run did not finish")
    return ["The checkpoint loads and trains on"]


def _check_move(device: torch.device) -> list[str]:
    """With many agents, `--auto` soon wants a batch that suits the GPU."""
    target = SCENES["ball"].target
    with tempfile.TemporaryDirectory() as folder:
        result = _run("ball", folder, num_areas=20, target_reward=target)
        log = "".join(path.read_text("utf-8") for path in result.folder.glob("run_logs/*.log"))
    chosen = re.findall(r"Ball trains on (\w+)", log)
    if chosen != ["cpu", device.type] or not result.stats.behaviors["Ball"].reached_target:
        raise ValueError(f"it trained on {chosen}, to {result.stats.behaviors['Ball'].mean_reward}")
    return ["The run starts on the CPU, moves to the GPU and reaches its target"]


def _check_memory_limit(device: torch.device) -> list[str]:
    """The limit is set only on Windows, but works anywhere."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    with devices.within_free_memory(device, share=0.01):
        try:
            torch.empty(free_bytes // 10, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            return ["An allocation past the limit is refused"]
    raise ValueError("an allocation past the limit succeeded")


def _other_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    for scene in ("orchard", "signpost"):
        yield f"{scene}, --policy-lag 0", partial(_check_repeatable, scene, device)
    yield "Two behaviours at once", partial(_check_two_behaviors, device)
    yield "A resume on the CPU", partial(_check_resume_on_cpu, device)
    if device.type == "cuda":
        yield "A growing batch", partial(_check_move, device)
        yield "A memory limit", partial(_check_memory_limit, device)


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu checks this script itself")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="only these cases' updates")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, help="only these tables")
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
    parts = arguments.parts or (["updates"] if arguments.cases else _PARTS)
    if "updates" in parts:
        report.begin_table("One update", _UPDATE_COLUMNS)
        for name in arguments.cases or CASES:
            report.check(name, partial(_compare_update, name, device, tf32=arguments.tf32))
    if "training" in parts:
        report.begin_table("Training", _RUN_COLUMNS)
        for scene, flags in _training_runs(device):
            name = ", ".join([scene, *(f"{flag}={value}" for flag, value in flags.items())])
            report.check(name, partial(_train, scene, flags))
    if "other" in parts:
        report.begin_table("Other checks", ["Result"])
        for name, check in _other_checks(device):
            report.check(name, check)
    verdict = "FAILED" if report.failures else "Passed"
    report.write(f"\n{verdict} in {time.monotonic() - began_s:.0f} s.")
    for failure in report.failures:
        report.write(f"- {failure}")
    print(f"The report is {report.path}.")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(_main())
