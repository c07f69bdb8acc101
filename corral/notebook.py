"""A run's progress in a Jupyter or Colab cell."""

import sys
import time
from collections.abc import Callable
from html import escape

from trainer_service.core.stats.run_stats import BehaviorStats, RunStats
from trainer_service.stats.progress import describe_progress

_REFRESH_S = 1.0


def make_progress_display() -> Callable[[RunStats], None]:
    """Return a function that redraws the cell's output, and outside a notebook does nothing."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return lambda _stats: None
    display = sys.modules["IPython.display"]
    handle = display.display(display.HTML("Starting…"), display_id=True)
    due_s = 0.0

    def show(stats: RunStats) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s or stats.state in ("finished", "stopped"):
            due_s = time.monotonic() + _REFRESH_S
            rows = "".join(_describe(name, each) for name, each in stats.behaviors.items())
            handle.update(display.HTML(f"<b>{escape(stats.run_id)}</b>: {stats.state}{rows}"))

    return show


def _describe(name: str, behavior: BehaviorStats) -> str:
    bar = f'<progress value="{behavior.step}" max="{max(1, behavior.max_steps)}"></progress>'
    warnings = [finding.message for finding in behavior.findings if finding.severity == "warning"]
    lines = "".join(f"<div>Warning: {escape(message)}</div>" for message in warnings)
    return f"<div>{bar} {escape(name)}: {describe_progress(behavior)}</div>{lines}"
