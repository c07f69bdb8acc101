"""The view that compares runs. All of its choices are in its URL."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from nicegui import background_tasks, ui

from corral.results.catalog import RunCatalog
from corral.results.comparison import Rows
from corral.results.comparison_tables import ComparisonTables, read_tables
from corral.results.curves import Curve
from corral.results.run_source import RunSource
from corral.ui import formats, meanings, widgets
from corral.ui.charts import LineChart
from corral.ui.widgets import Section, box, card, column, hint
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD

_REFRESH_S = 3.0
_WIDEST_SMOOTHING = 0.2  # the share of a curve's points that the slider's end averages

_RunCurves = Mapping[tuple[str, str], Curve]  # by behaviour and tag


class _Loaded(NamedTuple):
    """The names of all runs, and the sources and curves of the chosen runs."""

    all_names: list[str]
    sources: list[RunSource]
    curves: dict[str, _RunCurves]


class _Caption(NamedTuple):
    tag: str
    has_runs: bool
    has_lines: bool
    runs_without_curve: list[str]


class CompareView:
    """One tag's curves of several runs, their results, and the settings in which they differ."""

    def __init__(
        self,
        catalog: RunCatalog,
        names: Sequence[str],
        tag: str,
        axis: str,
        smoothing: str,
        zoom: str,
    ) -> None:
        self._catalog = catalog
        self._curves: dict[str, _RunCurves] = {}
        self._opened: set[str] = set()
        names = list(dict.fromkeys(names))
        # Begin to read the curves while the browser loads the page.
        background_tasks.create(asyncio.to_thread(self._read, names))
        with widgets.page_frame("Compare", "/compare"):
            widgets.heading("Compare", 1)
            with card(), box("choices"):
                self._draw_choices(names, tag or CUMULATIVE_REWARD, axis, smoothing)
            with card():
                self._caption = Section(_draw_caption)
                self._caption.show(None)
                self._chart = LineChart(
                    "The chosen curve of each run", is_large=True, zoom=_percents(zoom, [0, 100])
                )
                self._chart.element.on("chart:datazoom", self._record_choices, [], throttle=0.3)
                self._chart.element.set_visibility(False)
            self._remarks = Section(_draw_remarks)
            with card("Results") as self._results_card:
                self._results = _SideBySide()
                self._explanations = Section(_draw_explanations)
            with card("Settings that differ") as self._settings_card:
                self._settings = _SideBySide()
        self._show_tables(ComparisonTables([], {}, {}, []))
        ui.timer(_REFRESH_S, self._refresh)

    def _draw_choices(self, names: list[str], tag: str, axis: str, smoothing: str) -> None:
        self._runs = ui.select(
            names,
            value=names,
            label="Runs",
            multiple=True,
            with_input=True,
            on_change=self._refresh,
        )
        self._runs.props("outlined dense use-chips").classes("whole")
        self._tag = ui.select(
            [tag], value=tag, label="Curve", with_input=True, on_change=self._draw
        )
        self._tag.props("outlined dense")
        self._axis = ui.toggle(
            {"steps": "Steps", "time": "Time"},
            value="time" if axis == "time" else "steps",
            on_change=self._draw,
        )
        self._axis.props("no-caps unelevated")
        with box("slider"):
            ui.label("Smoothing")
            (percent,) = _percents(smoothing, [0])
            self._smoothing = ui.slider(
                min=0, max=100, step=5, value=round(percent), on_change=self._draw
            )
            self._smoothing.props("aria-label=Smoothing")

    async def _refresh(self) -> None:
        names = list(self._runs.value)
        loaded = await asyncio.to_thread(self._read, names)
        self._curves = loaded.curves
        tags = {tag for curves in self._curves.values() for _, tag in curves}
        tags.add(self._tag.value or CUMULATIVE_REWARD)
        _set_options(self._runs, list(dict.fromkeys([*loaded.all_names, *self._runs.value])))
        _set_options(self._tag, sorted(tags))
        self._draw()
        if tables := await asyncio.to_thread(read_tables, names, loaded.sources):
            self._show_tables(tables)

    def _show_tables(self, tables: ComparisonTables) -> None:
        self._remarks.show(tables.remarks)
        self._results.show(tables.runs, tables.results)
        self._explanations.show(meanings.explain_results(tables.results))
        self._settings.show(tables.runs, tables.settings)
        for each in (self._results_card, self._settings_card):
            each.set_visibility(bool(tables.runs))

    def _read(self, names: Sequence[str]) -> _Loaded:
        known = {source.name: source for source in self._catalog.scan()}
        sources = [known[name] for name in names if name in known]
        curves: dict[str, _RunCurves] = {}
        # Opening a run frees the curves of an earlier run. So each run is opened only once, or
        # every refresh of a large comparison would read all curves again.
        for name in set(names) - self._opened:
            self._catalog.open(name)
        self._opened = set(names)
        for source in sources:
            if source.folder is None:
                source.status()  # This fetches an address's summaries.
            curves[source.name] = {}
            with suppress(CorralError, OSError):  # The tables' remarks report the error.
                curves[source.name] = source.curves()
        return _Loaded(list(known), sources, curves)

    def _draw(self) -> None:
        tag = self._tag.value or CUMULATIVE_REWARD
        lines: dict[str, Curve] = {}
        lacking = []
        for name, by_key in self._curves.items():
            own = {behavior: curve for (behavior, each), curve in by_key.items() if each == tag}
            for behavior, curve in own.items():
                label = name if len(own) == 1 else f"{name}: {behavior}"
                lines[label] = curve
            if not own:
                lacking.append(name)
        share = _WIDEST_SMOOTHING * ((self._smoothing.value or 0) / 100) ** 2
        self._chart.show(lines, by_time=self._axis.value == "time", smoothing=share)
        self._chart.element.set_visibility(bool(lines))
        self._caption.show(_Caption(tag, bool(self._runs.value), bool(lines), lacking))
        self._record_choices()

    def _record_choices(self) -> None:
        """Put the choices into the URL, so that a bookmark restores them."""
        zoom = ""
        if self._chart.zoom != (0, 100):
            zoom = ",".join(f"{end:.1f}" for end in self._chart.zoom)
        url = formats.link(
            "/compare",
            run=self._runs.value,
            tag=self._tag.value,
            axis=self._axis.value,
            smoothing=self._smoothing.value,
            zoom=zoom,
        )
        ui.navigate.history.replace(url)


def _set_options(select: ui.select, options: list[str]) -> None:
    if select.options != options:
        select.set_options(options)


def _percents(text: str, default: list[float]) -> list[float]:
    """Parse as many percentages as `default` has, or return `default` if the text is invalid."""
    with suppress(ValueError):
        numbers = list(map(float, text.split(",")))
        if len(numbers) == len(default) and all(0 <= each <= 100 for each in numbers):
            return numbers
    return default


def _draw_caption(caption: _Caption | None) -> None:
    if caption is None:
        widgets.loading()
        return
    tag, has_runs, has_lines, lacking = caption
    if has_lines:
        with box("card-title"):
            widgets.heading(meanings.title_of(tag))
            hint(meanings.meaning_of(tag))
            if lacking:
                hint(f"These runs are not drawn, for lack of this curve: {', '.join(lacking)}.")
    elif has_runs:
        widgets.empty_state(
            "show_chart", "These runs have no such curve", "Choose another curve above."
        )
    else:
        widgets.empty_state(
            "stacked_line_chart",
            "Choose some runs",
            "Pick the runs above, or tick them under Runs.",
        )


def _draw_remarks(remarks: Sequence[str]) -> None:
    for remark in remarks:
        widgets.notice("info", "neutral", printable(remark))


def _draw_explanations(explanations: Mapping[str, str]) -> None:
    for figure, text in explanations.items():
        hint(f"{figure.capitalize()}: {text}")


class _SideBySide:
    """A table with a column for each run. It changes in place, so its page and scrolling stay."""

    def __init__(self) -> None:
        self._table = widgets.table([]).props("wrap-cells dense").classes("side-by-side")
        self._none = hint("None.")
        self._names: Sequence[str] = ()

    def show(self, names: Sequence[str], rows: Rows) -> None:
        if names != self._names:
            self._names = names
            columns = [column("key", "", align="left")]
            columns += [column(f"run{index}", name) for index, name in enumerate(names)]
            self._table.columns = [each | {"sortable": False} for each in columns]
        described = []
        for label, values in rows.items():
            cells = {f"run{index}": printable(value) for index, value in enumerate(values)}
            described.append({"key": printable(label), **cells})
        widgets.set_rows(self._table, described)
        self._table.set_visibility(bool(rows))
        self._none.set_visibility(not rows)
