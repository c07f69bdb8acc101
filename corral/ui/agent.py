"""The view of what an agent sees and does."""

import asyncio
import base64
from collections.abc import Sequence
from contextlib import suppress

from nicegui import ui
from typing_extensions import override

from corral.results.run_source import RunSource
from corral.ui import formats, widgets
from corral.ui.run_page import RunView
from corral.ui.widgets import Section, box, card, column, hint, share_bars
from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import ActionStats, BranchStats, Frames, SelfPlayStats
from trainer_service.runs.stored_run import RunStatus

_MAX_MEASURED = 256  # The learner measures this many actions, branches, and choices of a branch.
_SENSOR_NAME = '<div class="wrapped">{{ row.name }}</div>'
_STATISTICS = {"min": "Lowest", "max": "Highest", "mean": "Mean", "std": "Spread"}


class AgentView(RunView):
    """Camera frames, the sensors' ranges, the actions' spread, and self-play."""

    path = "/agent"

    def __init__(self, source: RunSource) -> None:
        super().__init__(source)
        self._images: list[ui.element] = []
        self._cameras = Section(self._draw_cameras)
        self._self_play = Section(_draw_self_play)
        with card(
            "Sensors",
            "Values within about ±1 are learned best, unless normalize is on. "
            "A spread of 0 means that nothing changes.",
        ):
            figures = (
                column(name, label, sort_by=f"{name}_value", narrow=name != "mean")
                for name, label in _STATISTICS.items()
            )
            self._sensors = widgets.table(
                [column("name", "Sensor", align="left"), *figures], {"name": _SENSOR_NAME}
            )
            self._unmeasured = hint(
                "These are measured at each update. There has been none since the run started."
            )
        self._continuous = Section(_draw_continuous)
        self._discrete = Section(_draw_discrete)

    @override
    async def refresh(self, status: RunStatus, behavior: str) -> None:
        assert status.stats is not None
        own = status.stats.behaviors[behavior]
        rows = [
            {"key": index, "name": sensor.name}
            | {name: formats.number(getattr(sensor, name)) for name in _STATISTICS}
            | {f"{name}_value": getattr(sensor, name) for name in _STATISTICS}
            for index, sensor in enumerate(own.sensors)
        ]
        widgets.set_rows(self._sensors, rows)
        self._sensors.set_visibility(bool(rows))
        self._unmeasured.set_visibility(not rows)
        self._continuous.show(own.actions)
        self._discrete.show(own.branches)
        self._self_play.show((own.self_play, own.elo))

        frames: list[Frames] = []
        with suppress(CorralError):  # The banner tells of a learner that does not answer.
            if status.is_live:
                frames = await asyncio.to_thread(lambda: self.source.client().frames())
        frames = [each for each in frames if each.behavior == behavior]
        self._cameras.show([each.sensor for each in frames])
        for image, each in zip(self._images, frames, strict=True):
            image.props["src"] = f"data:image/png;base64,{base64.b64encode(each.png).decode()}"

    def _draw_cameras(self, sensors: Sequence[str]) -> None:
        self._images = []
        if sensors:
            with card(
                "What it sees", "The last frames that its agents sent, as the network gets them."
            ):
                for name in sensors:
                    ui.label(name).classes("strong")
                    self._images.append(image := ui.element("img").classes("frames"))
                    image.props["alt"] = f"The last frames of {name}"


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
    left, right = (50 * (min(max(each, -1), 1) + 1) for each in (low, high))
    box(kind).style(f"left: {left:.1f}%; width: {right - left:.1f}%")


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
    if count >= _MAX_MEASURED:
        hint(f"Only the first {count} {noun} are measured.").classes("whole")


def _describe_masking(share: float) -> str:
    return f" (masked {share:.0%})" if share >= 0.005 else ""


def _draw_self_play(data: tuple[SelfPlayStats | None, float | None]) -> None:
    self_play, elo = data
    if self_play is None or elo is None:
        return
    with card("Self-play", "One team learns at a time, against past policies."):
        with box("actions"):
            for team in self_play.teams:
                is_learning = team == self_play.learning_team
                with box(f"chip {'good' if is_learning else 'neutral'}"):
                    ui.icon("school" if is_learning else "history")
                    ui.label(f"Team {team}: {'learning' if is_learning else 'opponent'}")
        ratings = self_play.opponent_ratings
        by_label = {"Now": elo} | {
            f"{age} snapshot{'s' * (age > 1)} ago": r for age, r in enumerate(reversed(ratings), 1)
        }
        low = min(by_label.values()) - 50
        high = max(by_label.values())
        share_bars((k, (r - low) / (high - low), f"ELO {r:,.0f}") for k, r in by_label.items())
