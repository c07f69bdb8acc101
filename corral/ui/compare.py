"""The view that compares runs. All of its choices are in its URL."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from nicegui import background_tasks, ui

from corral.results.catalog import RunCatalog
from corral.results.comparison import ComparedRun, Rows, differing_settings, results_side_by_side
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


class _Tables(NamedTuple):
    runs: list[str]
    results: Rows
    settings: Rows
    remarks: list[str]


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
        self._curves: dict[str, Mapping[tuple[str, str], Curve]] = {}
        self._opened = set[str]()
        names = list(dict.fromkeys(names))
        tag = tag or CUMULATIVE_REWARD
        background_tasks.create(asyncio.to_thread(self._read, names))  # while the browser loads
        with widgets.page_frame("Compare", "/compare"):
            widgets.heading("Compare", 1)
            with card(), box("choices"):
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
        self._show_tables(_Tables([], {}, {}, []))
        ui.timer(_REFRESH_S, self._refresh)

    async def _refresh(self) -> None:
        names = list(self._runs.value)
        known, sources, self._curves = await asyncio.to_thread(self._read, names)
        tags = sorted(
            {
                self._tag.value or CUMULATIVE_REWARD,
                *(tag for curves in self._curves.values() for _, tag in curves),
            }
        )
        for select, options in (
            (self._runs, list(dict.fromkeys([*known, *self._runs.value]))),
            (self._tag, tags),
        ):
            if select.options != options:
                select.set_options(options)
        self._draw()
        if tables := await asyncio.to_thread(_read_tables, names, sources):
            self._show_tables(tables)

    def _show_tables(self, tables: _Tables) -> None:
        self._remarks.show(tables.remarks)
        self._results.show(tables.runs, tables.results)
        self._explanations.show(meanings.explain_results(tables.results))
        self._settings.show(tables.runs, tables.settings)
        for each in (self._results_card, self._settings_card):
            each.set_visibility(bool(tables.runs))

    def _read(
        self, names: Sequence[str]
    ) -> tuple[list[str], list[RunSource], dict[str, Mapping[tuple[str, str], Curve]]]:
        known = {source.name: source for source in self._catalog.scan()}
        sources = [known[name] for name in names if name in known]
        curves: dict[str, Mapping[tuple[str, str], Curve]] = {}
        # Opening a run frees the curves of an earlier one. To open many runs at every refresh
        # would be to read them all again.
        for name in set(names) - self._opened:
            self._catalog.open(name)
        self._opened = set(names)
        for source in sources:
            if source.folder is None:
                source.status()  # which fetches an address's summaries
            curves[source.name] = {}
            with suppress(CorralError, OSError):  # The remarks say why.
                curves[source.name] = source.curves()
        return list(known), sources, curves

    def _draw(self) -> None:
        tag = self._tag.value or CUMULATIVE_REWARD
        lines: dict[str, Curve] = {}
        lacking = []
        for name, by_key in self._curves.items():
            own = {behavior: curve for (behavior, each), curve in by_key.items() if each == tag}
            lines |= {name if len(own) == 1 else f"{name}: {b}": curve for b, curve in own.items()}
            if not own:
                lacking.append(name)
        share = _WIDEST_SMOOTHING * ((self._smoothing.value or 0) / 100) ** 2
        self._chart.show(lines, by_time=self._axis.value == "time", smoothing=share)
        self._chart.element.set_visibility(bool(lines))
        self._caption.show((tag, bool(self._runs.value), bool(lines), lacking))
        self._record_choices()

    def _record_choices(self) -> None:
        zoom = ",".join(f"{end:.1f}" for end in self._chart.zoom) * (self._chart.zoom != (0, 100))
        choices = {
            "tag": self._tag.value,
            "axis": self._axis.value,
            "smoothing": self._smoothing.value,
        }
        ui.navigate.history.replace(
            formats.link("/compare", run=self._runs.value, **choices, zoom=zoom)
        )


def _percents(text: str, default: list[float]) -> list[float]:
    with suppress(ValueError):
        numbers = list(map(float, text.split(",")))
        if len(numbers) == len(default) and all(0 <= each <= 100 for each in numbers):
            return numbers
    return default


def _read_tables(names: Sequence[str], sources: Sequence[RunSource]) -> _Tables | None:
    """Return None if the files changed while they were read."""
    remarks = [
        f"There is no run called {name}." for name in names if all(s.name != name for s in sources)
    ]
    runs = {}
    for source in sources:
        try:
            folder = source.whole_folder()
            status = source.status()
            run = (
                ComparedRun(folder, status.stats) if status.is_live else ComparedRun.stored(folder)
            )
            _tabulate([run])  # so that one damaged run does not cost the others their tables
            runs[source.name] = run
        except (CorralError, OSError) as error:
            remarks.append(f"{source.name} is left out of the tables: {error}")
        try:
            source.curves()
        except (CorralError, OSError) as error:
            remarks.append(f"{source.name} has no curves: {error}")
    try:
        return _Tables(list(runs), *_tabulate(list(runs.values())), remarks)
    except (CorralError, OSError):  # A run has just been deleted, or has replaced a checkpoint.
        return None


def _tabulate(runs: Sequence[ComparedRun]) -> tuple[Rows, Rows]:
    return results_side_by_side(runs), differing_settings(runs)


def _draw_caption(data: tuple[str, bool, bool, list[str]] | None) -> None:
    if data is None:
        widgets.loading()
        return
    tag, has_runs, has_lines, lacking = data
    if has_lines:
        with box("card-title"):
            widgets.heading(meanings.title_of(tag))
            hint(meanings.meaning_of(tag))
            if lacking:
                hint(f"Not drawn, for lack of this curve: {', '.join(lacking)}.")
    elif has_runs:
        widgets.empty_state("show_chart", "These runs have no such curve", "Choose another above.")
    else:
        widgets.empty_state(
            "stacked_line_chart", "Choose some runs", "Pick them above, or tick them under Runs."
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
            runs = (column(f"run{index}", name) for index, name in enumerate(names))
            columns = column("key", "", align="left"), *runs
            self._table.columns = [each | {"sortable": False} for each in columns]
        described = [
            {"key": printable(label)}
            | {f"run{index}": printable(value) for index, value in enumerate(values)}
            for label, values in rows.items()
        ]
        widgets.set_rows(self._table, described)
        self._table.set_visibility(bool(rows))
        self._none.set_visibility(not rows)
