"""The view of what an agent sees and does."""

import asyncio
import base64
from collections.abc import Sequence

from nicegui import ui
from typing_extensions import override

from corral.results.run_source import RunSource
from corral.ui import formats, widgets
from corral.ui.opponents import draw_self_play, draw_win_rates
from corral.ui.run_page import RunView
from corral.ui.widgets import Section, box, card, column, hint, share_bars
from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import (
    MAX_TABLE_ROWS,
    ActionStats,
    BranchStats,
    Frames,
    SensorStats,
)
from trainer_service.runs.stored_run import RunStatus

_SENSOR_NAME = '<div class="wrapped">{{ row.name }}</div>'
_STATISTICS = {"min": "Lowest", "max": "Highest", "mean": "Mean", "std": "Spread"}


class AgentView(RunView):
    """Camera frames, the sensors' ranges, the actions' spread, and self-play."""

    path = "/agent"

    def __init__(self, source: RunSource) -> None:
        super().__init__(source)
        self._images: list[ui.element] = []
        self._cameras = Section(self._draw_cameras)
        self._win_rates = Section(draw_win_rates)
        self._self_play = Section(draw_self_play)
        with card(
            "Sensors",
            "Values within about ±1 are learned best, unless normalize is on. "
            "A spread of 0 means that the sensor never changes.",
        ):
            columns = [column("name", "Sensor", align="left")]
            for name, label in _STATISTICS.items():
                columns.append(
                    column(name, label, sort_by=f"{name}_value", on_phones=name != "mean")
                )
            self._sensors = widgets.table(columns, {"name": _SENSOR_NAME})
            self._unmeasured = hint(
                "Sensors are measured at each update, and the run has not had an update since it "
                "started."
            )
        self._continuous = Section(_draw_continuous)
        self._discrete = Section(_draw_discrete)

    @override
    async def refresh(self, status: RunStatus, behavior: str) -> None:
        assert status.stats is not None
        own = status.stats.behaviors[behavior]
        rows = [_describe_sensor(index, sensor) for index, sensor in enumerate(own.sensors)]
        widgets.set_rows(self._sensors, rows)
        self._sensors.set_visibility(bool(rows))
        self._unmeasured.set_visibility(not rows)
        self._continuous.show(own.actions)
        self._discrete.show(own.branches)
        self._win_rates.show(own.win_rates)
        self._self_play.show((own.self_play, own.elo))

        frames = await self._fetch_frames(behavior) if status.is_live else []
        self._cameras.show([each.sensor for each in frames])
        for image, each in zip(self._images, frames, strict=True):
            image.props["src"] = f"data:image/png;base64,{base64.b64encode(each.png).decode()}"

    async def _fetch_frames(self, behavior: str) -> list[Frames]:
        try:
            frames = await asyncio.to_thread(lambda: self.source.client().frames())
        except CorralError:  # The banner already says that the learner does not answer.
            return []
        return [each for each in frames if each.behavior == behavior]

    def _draw_cameras(self, sensors: Sequence[str]) -> None:
        self._images = []
        if not sensors:
            return
        note = "These are the last frames that the agents sent, as the network gets them."
        with card("What the agent sees", note):
            for name in sensors:
                ui.label(name).classes("strong")
                image = ui.element("img").classes("frames")
                image.props["alt"] = f"The last frames of {name}"
                self._images.append(image)


def _describe_sensor(index: int, sensor: SensorStats) -> dict[str, object]:
    """Make a table's row, with each figure as text and as a number to sort by."""
    row: dict[str, object] = {"key": index, "name": sensor.name}
    for name in _STATISTICS:
        value = getattr(sensor, name)
        row[name] = formats.number(value)
        row[f"{name}_value"] = value
    return row


def _draw_continuous(actions: Sequence[ActionStats]) -> None:
    if not actions:
        return
    note = "The line is an action's range, the band its usual values, and the mark its mean."
    with card("Continuous actions", note), box("grid compact"):
        for index, action in enumerate(actions):
            with box("spread"):
                with box("pair"):
                    ui.label(f"Action {index}").classes("strong")
                    hint(
                        f"{action.mean:.2f} ± {action.std:.2f}, "
                        f"at a limit {action.saturation:.0%} of the time"
                    )
                with box("axis"):
                    _span("range", action.min, action.max)
                    _span("band", action.mean - action.std, action.mean + action.std)
                    _span("mean", action.mean, action.mean)
                with box("pair"):
                    for tick in ("\N{MINUS SIGN}1", "0", "1"):
                        hint(tick)
        _mention_limit(len(actions), "actions")


def _span(kind: str, low: float, high: float) -> None:
    left = _percent_along_axis(low)
    right = _percent_along_axis(high)
    box(kind).style(f"left: {left:.1f}%; width: {right - left:.1f}%")


def _percent_along_axis(value: float) -> float:
    """Place a value on an axis from -1 to 1."""
    clipped = min(max(value, -1), 1)
    return 50 * (clipped + 1)


def _draw_discrete(branches: Sequence[BranchStats]) -> None:
    if not branches:
        return
    with card("Discrete actions", "How often each choice is taken."), box("grid compact"):
        for index, branch in enumerate(branches):
            with box("spread"):
                ui.label(f"Branch {index}").classes("strong")
                shares = zip(branch.taken, branch.masked, strict=False)
                share_bars(
                    (f"Choice {choice}", taken, f"{taken:.0%}" + _describe_masking(masked))
                    for choice, (taken, masked) in enumerate(shares)
                )
                _mention_limit(len(branch.taken), "choices")
        _mention_limit(len(branches), "branches")


def _mention_limit(count: int, noun: str) -> None:
    if count >= MAX_TABLE_ROWS:
        hint(f"Only the first {count} {noun} are measured.").classes("whole")


def _describe_masking(share: float) -> str:
    return f" (masked {share:.0%})" if share >= 0.005 else ""
