"""The view of all runs."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from nicegui import ui

from corral.results.catalog import RunCatalog
from corral.results.run_source import RunSource
from corral.ui import formats, widgets
from corral.ui.widgets import Section, box, column
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import BehaviorStats
from trainer_service.runs.stored_run import RunStatus
from trainer_service.stats.progress import describe_scene_stats, time_left

_REFRESH_S = 2.0
_WAITS_S = (0.4, 0.4, 0.8)  # A refresh shows what has been read after each of these waits.
_MAX_SCENE_STATS = 3
_SPARKLINE_POINTS = 48
_SPARKLINE_WIDTH = 100
_SPARKLINE_HEIGHT = 26
_STORED_BATCH = ""  # No run has this name.
_LIVE_FIRST = -1e99  # A row's `order` is otherwise minus the time of its last change.
_COLUMNS = (
    column("name", "Run", align="left"),
    column("state", "State", align="left", on_phones=False),
    column("steps", "Progress", sort_by="progress", align="left", on_phones=False),
    column("left", "Time left", sort_by="left_s", on_phones=False),
    column("score", "Reward", sort_by="score_value"),
    column("warnings", "Warnings", align="left", on_phones=False),
)
_STATE = """<span :class="['chip', row.tone]"><q-icon :name="row.icon" />{{ row.state }}</span>"""
_WARNINGS = """
    <div v-if="row.warnings" class="caution wrapped">
        <q-icon name="warning" /> {{ row.warnings }}
    </div>"""
_CELLS = {
    "name": """
        <a :href="row.link" class="strong">{{ row.name }}</a>
        <div class="hint clipped" :title="row.detail">{{ row.detail }}</div>
        <div class="narrow-only">"""
    + _STATE
    + _WARNINGS
    + "</div>",
    "state": _STATE,
    "steps": """
        <div v-if="row.steps" class="progress">
            <div class="track"><div class="fill" :style="{width: 100 * row.progress + '%'}" /></div>
            {{ row.steps }}
        </div>""",
    "score": """
        <div v-for="each in row.scores" class="score">
            <a v-if="row.scores.length > 1" :href="each.link" class="clipped">{{ each.name }}</a>
            {{ each.score }}
            <svg viewBox="-2 -2 104 30" class="sparkline wide-only" aria-hidden="true">
                <polyline :points="row.sparklines[each.name]" />
            </svg>
        </div>
        <div v-for="each in row.scene_stats" class="hint wide-only">{{ each }}</div>""",
    "warnings": _WARNINGS,
}
_CHECKBOX = """
    <q-checkbox v-model="props.selected" dense :aria-label="'Select ' + props.row.name" />"""


class RunsView:
    """A table that can be searched and sorted. Live runs come first, and then the latest."""

    def __init__(self, catalog: RunCatalog) -> None:
        self._catalog = catalog
        self._rows: dict[str, dict[str, Any]] = {}
        self._reads: dict[str, asyncio.Task[None]] = {}
        with widgets.page_frame("Runs", "/"):
            with box("title-row"):
                widgets.heading("Runs", 1)
                with box("actions"):
                    self._search = widgets.search_box("Search runs", self._show_rows)
                    self._compare = widgets.button(
                        "Compare", "stacked_line_chart", self._open_comparison
                    )
            with widgets.card():
                self._table = widgets.table(_COLUMNS, _CELLS, selection="multiple")
                self._table.add_slot("body-selection", _CHECKBOX)
                self._table.add_slot("header-selection", "<span></span>")
                self._table.set_visibility(False)
                self._placeholder = Section(self._draw_placeholder)
                self._placeholder.show("loading")
        self._compare.bind_enabled_from(self._table, "selected", lambda rows: len(rows) > 1)
        ui.timer(_REFRESH_S, self._refresh)

    async def _refresh(self) -> None:
        """Show what is known after a moment, so that one slow run holds up no other."""
        batches = await asyncio.to_thread(self._find_batches)
        self._rows = {
            source.name: self._rows.get(source.name) or _loading_row(source)
            for source in chain(*batches.values())
        }
        for key, batch in batches.items():
            if key not in self._reads or self._reads[key].done():
                self._reads[key] = asyncio.create_task(asyncio.to_thread(self._read, batch))
        for wait_s in _WAITS_S:
            await asyncio.wait(self._reads.values(), timeout=wait_s)
            self._show_rows()

    def _find_batches(self) -> dict[str, list[RunSource]]:
        """Put all stored runs in one batch, and each run that may be live in a batch of its own."""
        batches: dict[str, list[RunSource]] = {_STORED_BATCH: []}
        for source in self._catalog.scan():
            if source.folder and not source.folder.may_be_live:
                batches[_STORED_BATCH].append(source)
            else:
                batches[source.name] = [source]
        return batches

    def _read(self, sources: Sequence[RunSource]) -> None:
        """Read every run's figures before any curve, and the curves from the top row down."""
        for source in sources:
            row = self._row_of(source)
            if row.get("is_loading"):
                row.update(_describe(source, source.status()))
        for source in sorted(sources, key=lambda source: self._row_of(source).get("order", 0)):
            status = source.full_status()
            row = self._row_of(source)
            row.update(_describe(source, status))
            row["sparklines"] = dict(_sparklines(source, status))

    def _row_of(self, source: RunSource) -> dict[str, Any]:
        """Return a run's row, or a row that nothing shows if the run has since disappeared."""
        return self._rows.get(source.name, {})

    def _show_rows(self) -> None:
        words = (self._search.value or "").casefold().split()
        copies = [dict(row) for row in self._rows.values()]  # Other threads update the rows.
        rows = [row for row in copies if _has_words(row, words)]
        rows.sort(key=lambda row: (row["order"], row["name"]))
        widgets.set_rows(self._table, rows)
        self._table.set_visibility(bool(rows))
        if rows:
            self._placeholder.show("")
        elif self._rows:
            self._placeholder.show("no match")
        else:
            self._placeholder.show("empty")

    def _draw_placeholder(self, kind: str) -> None:
        if kind == "loading":
            widgets.loading()
        elif kind == "no match":
            widgets.empty_state("search_off", "No run matches the search")
        elif kind == "empty":
            where = printable(", ".join(map(str, self._catalog.locations)))
            text = f"Runs appear here as they start in {where}. To try a run that needs no Unity:"
            widgets.empty_state(
                "rocket_launch", "No runs yet", text, "corral train --env builtin:ball"
            )

    def _open_comparison(self) -> None:
        rows = self._table.selected
        tags = {row["score_tag"] for row in rows}
        tag = tags.pop() if len(tags) == 1 else ""
        ui.navigate.to(formats.link("/compare", run=[row["name"] for row in rows], tag=tag))


def _has_words(row: Mapping[str, Any], words: Sequence[str]) -> bool:
    text = " ".join(row[key] for key in ("name", "state", "detail", "warnings")).casefold()
    return all(word in text for word in words)


def _loading_row(source: RunSource) -> dict[str, Any]:
    return _describe(source, RunStatus("loading")) | {"sparklines": {}}


def _describe(source: RunSource, status: RunStatus) -> dict[str, Any]:
    """Make a run's row, without its sparklines."""
    icon, tone = formats.STATES.get(status.state, formats.UNKNOWN_STATE)
    behaviors = dict(sorted(status.stats.behaviors.items())) if status.stats else {}
    changed_s = _last_change_s(source) if behaviors else 0.0
    first_line_of_problem = status.problem.partition("\n")[0]
    return {
        "key": source.name,
        "name": source.name,
        "link": formats.link("/run", name=source.name),
        "detail": printable(first_line_of_problem or ", ".join(behaviors)),
        "state": formats.state_label(status.state),
        "icon": icon,
        "tone": tone,
        "is_loading": status.state == "loading",
        "order": _LIVE_FIRST if status.is_live or status.is_unreachable else -changed_s,
        "warnings": ", ".join(_list_warnings(status, behaviors.values())),
        "scores": [_describe_score(source, name, each) for name, each in behaviors.items()],
        "scene_stats": _list_scene_stats(behaviors.values()),
        **_describe_progress(behaviors, is_training=status.state == "training"),
    }


def _list_scene_stats(behaviors: Iterable[BehaviorStats]) -> list[str]:
    figures = {key: text for each in behaviors for key, text in describe_scene_stats(each).items()}
    return [printable(f"{key} {text}") for key, text in figures.items()][:_MAX_SCENE_STATS]


def _last_change_s(source: RunSource) -> float:
    if source.folder is None:
        return 0.0
    try:
        return max(source.folder.status_times(), default=0.0)
    except (OSError, CorralError):
        return 0.0


def _list_warnings(status: RunStatus, behaviors: Iterable[BehaviorStats]) -> list[str]:
    findings = [finding for behavior in behaviors for finding in behavior.findings]
    warnings = [finding.code for finding in findings if finding.severity == "warning"]
    if status.is_live and status.stats and status.stats.troubles:
        warnings.append(f"{len(status.stats.troubles)} worker(s) in trouble")
    warnings += [damage.partition(". ")[0] for damage in status.damage]
    return list(dict.fromkeys(warnings))


def _describe_progress(
    behaviors: Mapping[str, BehaviorStats], *, is_training: bool
) -> dict[str, Any]:
    """Give the progress of the slowest behaviour, and the score of the first for sorting."""
    if not behaviors:
        return {
            "steps": "",
            "progress": None,
            "left": "",
            "left_s": None,
            "score_value": None,
            "score_tag": "",
        }
    name = min(behaviors, key=lambda name: _progress(behaviors[name]))
    slowest = behaviors[name]
    steps = formats.count(slowest.step)
    if slowest.max_steps:
        steps += f" of {formats.count(slowest.max_steps)}"
    if len(behaviors) > 1:
        steps = f"{printable(name)}: {steps}"
    left = time_left(slowest) if is_training else None
    score = formats.score_of(next(iter(behaviors.values())))
    return {
        "steps": f"{steps} steps",
        "progress": _progress(slowest),
        "left": formats.duration(left) if left else "",
        "left_s": None if left is None else left.total_seconds(),
        "score_value": score.value,
        "score_tag": score.tag,
    }


def _progress(behavior: BehaviorStats) -> float:
    return min(1.0, behavior.step / behavior.max_steps) if behavior.max_steps else 0.0


def _describe_score(source: RunSource, name: str, behavior: BehaviorStats) -> dict[str, str]:
    score = formats.score_of(behavior)
    figure = formats.number(score.value)
    return {
        "name": printable(name),
        "link": formats.link("/run", name=source.name, behavior=name),
        "score": f"ELO {figure}" if score.label == "ELO" else figure,
    }


def _sparklines(source: RunSource, status: RunStatus) -> Iterator[tuple[str, str]]:
    """Yield each behaviour's name, and its score as the points of an SVG line."""
    if status.stats is None:
        return
    for name, behavior in status.stats.behaviors.items():
        with suppress(CorralError, KeyError):
            curve = source.curves(only_scores=True)[name, formats.score_of(behavior).tag]
            steps, _, values = curve.thinned(_SPARKLINE_POINTS)
            xs = _stretched(steps, _SPARKLINE_WIDTH)
            ys = _stretched(-values, _SPARKLINE_HEIGHT)  # In SVG, y grows downwards.
            yield printable(name), " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True))


def _stretched(values: Array, size: int) -> Array:
    """Scale values to run from 0 to `size`."""
    stretched: Array = size * (values - values.min()) / (np.ptp(values) or 1)
    return stretched
