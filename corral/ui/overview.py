"""The view of one run: is it learning, what holds it back, and what to do."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import numpy as np
from nicegui import background_tasks, ui
from typing_extensions import override

from corral.results.curves import Curve
from corral.results.run_source import RunSource
from corral.ui import formats, meanings, widgets
from corral.ui.charts import LineChart
from corral.ui.run_page import RunView
from corral.ui.widgets import Section, box, card, hint, share_bars
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.episode_stats import LESSON_NUMBER, RESUMED_FROM
from trainer_service.core.stats.run_stats import BehaviorStats, Finding, RunStats, TimeUse
from trainer_service.runs.stored_run import RunStatus
from trainer_service.stats.progress import BOTTLENECK_ADVICE, describe_scene_stats, time_left

_MAX_CHARTS = 90
# The small charts are many, and the browser may share its cores with the run.
_SMALL_CHARTS_REFRESH_S = 15.0
_REWARD_FIRST_S = 0.5  # The browser gets this long to draw the reward before the small charts.
# The Agent tab shows sensors and actions. Resumes and lessons are marks on the reward's curve.
_NOT_CHARTED = ("Sensors/", "Actions/", RESUMED_FROM, LESSON_NUMBER)
_NO_CURVE_YET = "The curve begins at the first summary in which an episode has ended."


class _Tile(NamedTuple):
    label: str
    figure: str
    remark: str


class OverviewView(RunView):
    """Reward first, then the findings and the time, then every other curve."""

    path = "/run"
    refresh_s = 2.0
    takes_partial_stats = True

    def __init__(self, source: RunSource) -> None:
        super().__init__(source)
        # Begin to read the curves while the browser loads the page.
        background_tasks.create(asyncio.to_thread(self._read_curves))
        self._tiles = Section(_draw_tiles, "tiles")
        with box("columns"):
            with card():
                self._score_title = Section(_draw_score_title)
                self._score = LineChart("The score by step", is_large=True)
                self._no_score = Section(_draw_absence)
            with box("stack"):
                with card("Findings") as self._findings_card:
                    self._findings = Section(_draw_findings)
                self._scene_stats = Section(partial(_draw_pairs, "The scene's stats"))
                self._time = Section(_draw_time)
                self._parameters = Section(partial(_draw_pairs, "Parameters"))
        self._charts: dict[str, LineChart] = {}
        self._others = Section(self._draw_others, "stack")
        self._others_due_s = 0.0

    @override
    async def refresh(self, status: RunStatus, behavior: str) -> None:
        assert status.stats is not None
        stats = status.stats
        own = status.stats.behaviors[behavior]
        label, score_tag, _ = formats.score_of(own)
        self._tiles.show(list(_tiles(status, stats, own)))
        self._score_title.show((label, meanings.meaning_of(score_tag)))
        self._findings.show((own.findings, own.is_too_early or not own.sensors))
        self._findings_card.set_visibility(bool(own.findings) or not status.is_partial)
        self._scene_stats.show(describe_scene_stats(own))
        self._time.show(stats.time)
        self._parameters.show(_describe_parameters(stats))

        by_key, problem = await asyncio.to_thread(self._read_curves)
        curves = {tag: curve for (name, tag), curve in by_key.items() if name == behavior}
        score = curves.pop(score_tag, None)
        self._no_score.show("" if score else problem or _NO_CURVE_YET)
        self._score.element.set_visibility(bool(score))
        if score:
            self._score.show({label: score}, list(_marks(curves)))
        if time.monotonic() >= self._others_due_s or not status.is_live:
            await asyncio.sleep(_REWARD_FIRST_S)
            self._show_others(curves)

    def _read_curves(self) -> tuple[Mapping[tuple[str, str], Curve], str]:
        try:
            return self.source.curves(), ""
        except CorralError as error:
            return {}, printable(str(error))

    def _show_others(self, curves: Mapping[str, Curve]) -> None:
        tags = [tag for tag in curves if not tag.startswith(_NOT_CHARTED)]
        # If there are too many charts, those about learning are kept.
        tags.sort(key=lambda tag: (meanings.group_of(tag) != "Learning", tag))
        self._others.show(tags)
        for tag, chart in self._charts.items():
            chart.show({meanings.title_of(tag): curves[tag]})
        wait_s = _SMALL_CHARTS_REFRESH_S if tags else 0.0
        self._others_due_s = time.monotonic() + wait_s

    def _draw_others(self, tags: Sequence[str]) -> None:
        self._charts = {}
        for group in ("The game", "Learning"):
            own = [tag for tag in tags[:_MAX_CHARTS] if meanings.group_of(tag) == group]
            if not own:
                continue
            widgets.heading(group).classes("group")
            with box("grid"):
                for tag in own:
                    with card(meanings.title_of(tag), meanings.meaning_of(tag)):
                        self._charts[tag] = LineChart(tag)
        if len(tags) > _MAX_CHARTS:
            hint(f"{len(tags) - _MAX_CHARTS:,} more curves can be chosen under Compare.")


def _tiles(status: RunStatus, stats: RunStats, own: BehaviorStats) -> Iterator[_Tile]:
    score = formats.score_of(own)
    # A score that was read from a curve rests on no known episodes.
    may_be_from_curve = status.is_partial or status.state == "killed"
    is_from_curve = may_be_from_curve and own.score is not None and not own.score.episodes
    remark = "at the last summary" if is_from_curve else _describe_score(own)
    yield _Tile(score.label, formats.number(score.value), remark)

    share = min(1.0, own.step / max(1, own.max_steps))
    remark = f"{share:.0%} of {formats.count(own.max_steps)}" if own.max_steps else ""
    yield _Tile("Steps", formats.count(own.step), remark)

    elapsed = formats.duration(timedelta(seconds=min(stats.elapsed_s, 1e9)))
    if status.is_live:
        left = time_left(own) if status.state == "training" else None
        yield _Tile("Time left", formats.duration(left), f"{elapsed} so far")
        workers = formats.counted(stats.workers, "worker")
        yield _Tile("Speed", f"{formats.count(own.steps_per_s)} steps/s", f"from {workers}")
        return
    mean_speed = own.step / max(1.0, stats.elapsed_s)
    yield _Tile("Time", elapsed, f"{formats.count(mean_speed)} steps/s on average")
    if not is_from_curve:
        length = own.episode_length
        remark = "" if length is None else f"mean length {formats.number(length)}"
        yield _Tile("Episodes", formats.count(own.episodes), remark)


def _describe_score(own: BehaviorStats) -> str:
    if not own.episodes:
        return "no episode has ended"
    score = own.score
    if score is None:
        return "the first episodes have not all ended" if own.elo is None else "no winner yet"
    if own.elo is not None:
        basis = "against past policies"
    elif own.mean_group_reward is not None:
        basis = f"mean of {score.episodes:,} groups, with their reward"
    else:
        basis = f"mean of {score.episodes:,} episodes"
    if score.low is None:
        return basis
    return f"{basis}; 95%: {formats.number(score.low)} to {formats.number(score.high)}"


def _describe_parameters(stats: RunStats) -> dict[str, str]:
    described = {}
    for name, lesson in stats.current_lessons.items():
        is_named = lesson.name != "default"
        described[name] = f"{lesson.value} (lesson {lesson.name})" if is_named else lesson.value
    for name, value in stats.steered.items():
        described[name] = f"{value:.3g} (steered by a limit)"
    for name, value in stats.parameters.items():
        described[name] = f"{value:g} (set by hand)"
    return described


def _marks(curves: Mapping[str, Curve]) -> Iterator[tuple[float, str]]:
    """Yield the step and the label of each resume and each change of lesson."""
    for tag, (steps, _, values) in curves.items():
        if tag == RESUMED_FROM:
            yield from ((step, "resumed") for step in values.tolist())
        elif tag.startswith(LESSON_NUMBER):
            parameter = tag.removeprefix(LESSON_NUMBER)
            changes = np.flatnonzero(np.diff(values, prepend=values[0]))
            for index in changes.tolist():
                yield float(steps[index]), f"{parameter}: lesson {values[index]:g}"


def _draw_tiles(tiles: Sequence[_Tile]) -> None:
    for label, figure, remark in tiles:
        with box("card tile"):
            hint(label)
            ui.label(figure).classes("big")
            hint(remark)


def _draw_score_title(title: tuple[str, str]) -> None:
    label, meaning = title
    with box("card-title"):
        widgets.heading(f"{label} by step")
        hint(meaning)


def _draw_absence(text: str) -> None:
    if text:
        widgets.empty_state("show_chart", "No curve yet", text)


def _draw_findings(data: tuple[Sequence[Finding], bool]) -> None:
    findings, is_too_early = data
    for each in findings:
        title = f"{each.severity.capitalize()}: {each.code}"
        if each.severity == "warning":
            widgets.notice("warning", "caution", title, printable(each.message))
        else:
            widgets.notice("info", "neutral", title, printable(each.message))
    if not findings and is_too_early:
        text = "The scene is examined at each update, and some faults show only after 40,000 steps."
        widgets.notice("hourglass_top", "neutral", "Too early to tell", text)
    elif not findings:
        widgets.notice("check_circle", "good", "Nothing seems wrong")


def _draw_time(time_use: TimeUse) -> None:
    if not time_use.limit:
        return
    shares = {
        "Workers simulate": time_use.workers.environment,
        "Workers decide": time_use.workers.inference,
        "Workers wait": time_use.workers.waiting,
        "Learner updates": time_use.updating,
    }
    advice = BOTTLENECK_ADVICE.get(time_use.limit, time_use.limit)
    with card("Where the time goes", f"Limited by {advice}."):
        share_bars((label, share, f"{share:.0%}") for label, share in shares.items())


def _draw_pairs(title: str, figures: Mapping[str, str]) -> None:
    if figures:
        with card(title):
            for name, value in figures.items():
                with box("pair"):
                    ui.label(printable(name))
                    ui.label(printable(value)).classes("figure")
