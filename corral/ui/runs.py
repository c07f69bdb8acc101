"""The view of all runs."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from nicegui import ui

from corral.results.catalog import RunCatalog
from corral.results.run_source import RunSource
from corral.ui import formats, widgets
from corral.ui.widgets import Section, box, column
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import BehaviorStats
from trainer_service.runs.stored_run import RunStatus
from trainer_service.stats.progress import time_left

_REFRESH_S = 2.0
_WAITS_S = (0.4, 0.4, 0.8)
_SPARKLINE_POINTS = 48
_SPARKLINE_SIZE = (100, 26)
_COLUMNS = (
    column("name", "Run", align="left"),
    column("state", "State", align="left", narrow=False),
    column("steps", "Progress", sort_by="progress", align="left", narrow=False),
    column("left", "Time left", sort_by="left_s", narrow=False),
    column("score", "Reward", sort_by="score_value"),
    column("warnings", "Warnings", align="left", narrow=False),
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
        </div>""",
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
            source.name: self._rows.get(source.name)
            or _describe(source, RunStatus("loading")) | {"sparklines": {}}
            for source in chain(*batches.values())
        }
        for key, batch in batches.items():
            if key not in self._reads or self._reads[key].done():
                self._reads[key] = asyncio.create_task(asyncio.to_thread(self._read, batch))
        for wait_s in _WAITS_S:
            await asyncio.wait(self._reads.values(), timeout=wait_s)
            self._show_rows()

    def _find_batches(self) -> dict[str, list[RunSource]]:
        """Group the stored runs, and give a batch of its own to each that may have a learner."""
        batches: dict[str, list[RunSource]] = {"": []}
        for source in self._catalog.scan():
            is_stored = source.folder and not source.folder.may_be_live
            batches.setdefault("" if is_stored else source.name, []).append(source)
        return batches

    def _read(self, sources: Sequence[RunSource]) -> None:
        """Read every run's figures before any curve, and the curves from the top row down."""
        for source in sources:
            if (row := self._rows.get(source.name, {})).get("is_loading"):
                row.update(_describe(source, source.status()))
        for source in sorted(sources, key=lambda s: self._rows.get(s.name, {}).get("order", 0)):
            status = source.full_status()
            row = self._rows.get(source.name, {})
            row.update(_describe(source, status))
            row["sparklines"] = dict(_sparklines(source, status))

    def _show_rows(self) -> None:
        words = (self._search.value or "").casefold().split()
        rows = sorted(map(dict, self._rows.values()), key=lambda row: (row["order"], row["name"]))
        texts = (
            " ".join(row[key] for key in ("name", "state", "detail", "warnings")).casefold()
            for row in rows
        )
        rows = [row for row, text in zip(rows, texts, strict=True) if all(w in text for w in words)]
        widgets.set_rows(self._table, rows)
        self._table.set_visibility(bool(rows))
        self._placeholder.show("" if rows else "no match" if self._rows else "empty")

    def _draw_placeholder(self, kind: str) -> None:
        if kind == "loading":
            widgets.loading()
        elif kind == "no match":
            widgets.empty_state("search_off", "No run matches the search")
        elif kind == "empty":
            where = printable(", ".join(map(str, self._catalog.locations)))
            text = f"Runs appear here as they start in {where}. To try one that needs no Unity:"
            widgets.empty_state(
                "rocket_launch", "No runs yet", text, "corral train --env builtin:ball"
            )

    def _open_comparison(self) -> None:
        rows = self._table.selected
        tags = {row["score_tag"] for row in rows}
        tag = tags.pop() if len(tags) == 1 else ""
        ui.navigate.to(formats.link("/compare", run=[row["name"] for row in rows], tag=tag))


def _describe(source: RunSource, status: RunStatus) -> dict[str, Any]:
    icon, tone = formats.STATES.get(status.state, formats.UNKNOWN_STATE)
    behaviors = dict(sorted(status.stats.behaviors.items())) if status.stats else {}
    changed_s = 0.0
    with suppress(OSError, CorralError):
        changed_s = (
            max(source.folder.status_times(), default=0.0) if source.folder and behaviors else 0.0
        )
    findings = (finding for each in behaviors.values() for finding in each.findings)
    warnings = [each.code for each in findings if each.severity == "warning"]
    if status.is_live and status.stats and (troubles := status.stats.troubles):
        warnings.append(f"{len(troubles)} worker(s) in trouble")
    warnings += [damage.partition(". ")[0] for damage in status.damage]
    row = {
        "key": source.name,
        "name": source.name,
        "link": formats.link("/run", name=source.name),
        "detail": printable(status.problem.partition("\n")[0] or ", ".join(behaviors)),
        "state": formats.state_label(status.state),
        "icon": icon,
        "tone": tone,
        "is_loading": status.state == "loading",
        "order": -1e99 if status.is_live or status.is_unreachable else -changed_s,
        "warnings": ", ".join(dict.fromkeys(warnings)),
        "scores": [_describe_score(source, *each) for each in behaviors.items()],
        **dict.fromkeys(("steps", "left", "score_tag"), ""),
        **dict.fromkeys(("progress", "left_s", "score_value")),
    }
    if behaviors:
        name, slowest = min(behaviors.items(), key=lambda item: _progress(item[1]))
        whose = f"{printable(name)}: " * (len(behaviors) > 1)
        limit = f" of {formats.count(slowest.max_steps)}" * bool(slowest.max_steps)
        _, tag, score = formats.score_of(next(iter(behaviors.values())))
        left = time_left(slowest) if status.state == "training" else None
        row |= {
            "steps": f"{whose}{formats.count(slowest.step)}{limit} steps",
            "progress": _progress(slowest),
            "left": formats.duration(left) if left else "",
            "left_s": left and left.total_seconds(),
            "score_value": score,
            "score_tag": tag,
        }
    return row


def _progress(behavior: BehaviorStats) -> float:
    return min(1.0, behavior.step / behavior.max_steps) if behavior.max_steps else 0.0


def _describe_score(source: RunSource, name: str, behavior: BehaviorStats) -> dict[str, str]:
    label, _, score = formats.score_of(behavior)
    return {
        "name": printable(name),
        "link": formats.link("/run", name=source.name, behavior=name),
        "score": "ELO " * (label == "ELO") + formats.number(score),
    }


def _sparklines(source: RunSource, status: RunStatus) -> Iterator[tuple[str, str]]:
    """Yield each behaviour's name, and its score as the points of an SVG line."""
    for name, behavior in status.stats.behaviors.items() if status.stats else ():
        with suppress(CorralError, KeyError):
            curve = source.curves(only_scores=True)[name, formats.score_of(behavior)[1]]
            steps, _, values = curve.thinned(_SPARKLINE_POINTS)
            x, y = (
                size * (each - each.min()) / (np.ptp(each) or 1)
                for size, each in zip(_SPARKLINE_SIZE, (steps, -values), strict=True)
            )
            yield printable(name), " ".join(f"{a:.0f},{b:.0f}" for a, b in zip(x, y, strict=True))
