"""How soon `corral ui` shows large results, and what an open page costs a run. Needs Chromium.

python -m benchmarks.page
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import click
import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

import corral
from benchmarks.long_runs import add_summaries
from corral.runtime.options.table import TrainOptions
from trainer_service.core.arrays import Array

_CORRAL = [sys.executable, "-m", "corral"]
_VIEWS = {  # by what is shown: the path, and the last part of the first screen to appear
    "200 runs": ("/", "tbody tr:nth-child(25) .progress"),
    "Their small curves": ("/", "tbody tr:nth-child(25) polyline[points]"),
    "50,000 summaries": ("/run?name=long", ".chart.large path[stroke='#3b82f6']"),
    "Three runs compared": (
        "/compare?run=long&run=run-1&run=run-2",
        ".chart.large path[stroke='#12a37f']",
    ),
}


def _make_results(results: Path) -> None:
    """Copy a real run 200 times, with noise for its curves."""
    first = corral.train(
        env="builtin:ferry", results_dir=results.parent, run_id="first", num_workers=0, seed=1
    )
    last = first.stats.history[-1]
    counts = {"long": 50_000, **{f"run-{n}": 500 for n in range(1, 200)}}
    for seed, (name, count) in enumerate(counts.items()):
        shutil.copytree(first.folder, results / name)
        add_summaries(results / name, last, count, seed)
    print(f"A summary has {len(last.scalars)} scalars.")


@contextmanager
def _serving(results: Path) -> Iterator[tuple[Page, str, psutil.Process]]:
    """Yield a new browser that has opened no view yet, the URL of the views, and a new server."""
    command = [*_CORRAL, "ui", str(results), "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            (base, query), *_ = re.findall(r"(http\S+)/(\S+)", server.stdout.readline())
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page()
                # This signs in, and is redirected to the secret path that all views are under.
                page.goto(f"{base}/favicon.ico{query}")
                root, _, _ = page.url.partition("/favicon.ico")
                yield page, root, psutil.Process(server.pid)
        finally:
            server.terminate()


def _time_views(results: Path) -> None:
    for title, (path, selector) in _VIEWS.items():
        times_s = []
        for _ in range(3):
            with _serving(results) as (page, root, _server):
                began_s = time.monotonic()
                page.goto(root + path)
                page.wait_for_selector(selector, state="attached")
                times_s.append(time.monotonic() - began_s)
        print(f"{title}: {median(times_s):.1f} s ({min(times_s):.1f} to {max(times_s):.1f})")


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _time_training(results: Path, seconds: float) -> None:
    """Open and close a run's overview by turns, while the run takes all that it can."""
    changes = {
        "behaviors.Ball.max_steps": 1e12,
        "behaviors.Ball.hyperparameters.learning_rate": 1e-5,
    }
    options = TrainOptions(env="builtin:ball", num_workers=0, auto=False, set=changes)
    options |= {"results_dir": results, "run_id": "live"}
    with (
        corral.start(**options) as run,
        _serving(results) as (page, root, server),
    ):
        next(run.summaries())
        client = corral.Client(run.folder)

        def counts() -> Array:
            step = client.stats().behaviors["Ball"].step
            browser = (p for p in psutil.Process().children(True) if "chromium" in p.name())
            browser_s = sum(map(_cpu_seconds, browser))
            return np.array([step, _cpu_seconds(server), browser_s, time.monotonic()])

        def rates(url: str) -> Array:
            page.goto(url)
            time.sleep(4)
            before = counts()
            time.sleep(seconds)
            change = counts() - before
            return np.asarray(change / change[-1])

        pairs = [(rates(f"{root}/run?name=live"), rates("about:blank")) for _ in range(6)]
    ratios = sorted(opened[0] / closed[0] for opened, closed in pairs)
    print(f"Steps/s, open against closed: {median(ratios):.1%}, of {np.round(ratios, 3)}")
    _, server_share, browser_share, _ = np.median([opened for opened, _ in pairs], axis=0)
    print(f"Of a core, the server takes {server_share:.1%} and the browser {browser_share:.1%}.")


@click.command(help=__doc__)
@click.option("--seconds", default=10.0, help="For each turn with the page open or closed.")
def _main(seconds: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stored = Path(scratch, "stored")
        _make_results(stored)
        _time_views(stored)
        if seconds:
            _time_training(Path(scratch), seconds)


if __name__ == "__main__":
    _main()
