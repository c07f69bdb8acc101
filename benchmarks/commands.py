"""How long everything but training takes, on a small run and on a large one.

    python -m benchmarks.commands

The small run is `builtin:ferry` as it comes. The large one has a network of five million weights
and 50,000 summaries. A command's time includes Python's start. A call's time does not.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import corral
from benchmarks.long_runs import add_summaries
from corral.envs import make_vec

_ENV = "builtin:ferry"
_PLAYING: dict[str, Any] = {"env": _ENV, "seed": 1}
_LARGE = {"network_settings.hidden_units": 1280, "network_settings.num_layers": 4}
_ENV_STEPS = 1000
_POLLS = 100


def _seconds(call: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    call()
    return time.perf_counter() - began_s


def _make_run(results: Path, *, is_large: bool) -> Path:
    changes = {"max_steps": 3000, "summary_freq": 1000} | (_LARGE if is_large else {})
    result = corral.train(
        results_dir=results,
        run_id="large" if is_large else "small",
        num_workers=0,
        set={f"default_settings.{key}": value for key, value in changes.items()},
        **_PLAYING,
    )
    if is_large:
        add_summaries(result.folder, result.stats.history[-1], count=50_000)
    return result.folder


def _time_commands(run: Path) -> Iterator[tuple[str, float]]:
    results = ["--results-dir", str(run.parent)]
    training = [*results, "--env", _ENV, "--num-workers", "0"]
    commands: dict[str, list[str | Path]] = {
        "evaluate": ["evaluate", run, "--env", _ENV],
        "export": ["export", run, "--output", run.parent / "exported"],
        "inspect": ["inspect", run / "Ferry.onnx"],
        "compare": ["compare", run, run.parent / "small"],
        "diagnose": ["diagnose", run],
        "stats": ["stats", run],
        "distill": [
            "distill",
            run,
            *training,
            "--run-id",
            f"{run.name}-student",
            "--hidden-units",
            "32",
        ],
        "train --resume": ["train", *training, "--run-id", run.name, "--resume"],
    }
    for name, words in commands.items():
        began_s = time.perf_counter()
        subprocess.run([sys.executable, "-m", "corral", *words], check=True, capture_output=True)
        yield f"`corral {name}`", time.perf_counter() - began_s


def _time_calls(run: Path) -> Iterator[tuple[str, float]]:
    resume: dict[str, Any] = {"results_dir": run.parent, "run_id": run.name, "resume": True}
    yield "`corral.evaluate`", _seconds(lambda: corral.evaluate(run, **_PLAYING))
    yield "`corral.load_model`", _seconds(lambda: corral.load_model(run / "Ferry.onnx"))
    yield "`corral.train`, resuming", _seconds(lambda: corral.train(**resume, **_PLAYING))
    endless = {"default_settings.max_steps": 1e9}
    with corral.start(**resume, **_PLAYING, set=endless) as live:
        while not live.stats().behaviors:
            time.sleep(0.1)
        with corral.Client(live.folder) as client:
            yield "`Client.stats`", fmean(_seconds(client.stats) for _ in range(_POLLS))


def _time_environment(areas: int) -> float:
    began_s = time.perf_counter()
    env = make_vec(_ENV, num_areas=areas)
    env.reset()
    for _ in range(_ENV_STEPS):
        env.step(env.action_space.sample())
    env.close()
    return time.perf_counter() - began_s


def _main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = [_make_run(Path(folder), is_large=is_large) for is_large in (False, True)]
        small, large = (dict([*_time_commands(run), *_time_calls(run)]) for run in runs)
    print("| Seconds | Small | Large |\n|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:.3f} | {large[name]:.3f} |")
    name = f"{_ENV_STEPS:,} steps of `corral.envs.make_vec`, with 1 and 64 areas"
    print(f"| {name} | {_time_environment(1):.2f} | {_time_environment(64):.2f} |")


if __name__ == "__main__":
    _main()
