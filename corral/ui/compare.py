"""The view that compares runs. All of its choices are in its URL."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from nicegui import background_tasks, ui

from corral.results.catalog import RunCatalog
from corral.results.comparison import ComparedRun, Rows, differing_settings, results_side_by_side
from corral.results.curves import Curve
from corral.results.run_source import RunSource
from corral.ui import formats, meanings, widgets
from corral.ui.charts import LineChart
from corral.ui.widgets import Section, box, card, column, hint
from trainer_service.core.episode_stats import CUMULATIVE_REWARD
from trainer_service.core.errors import CorralError
from trainer_service.core.logs import printable

_MAX_RUNS = 12
_REFRESH_S = 3.0
_WIDEST_SMOOTHING = 0.2  # the share of a curve's points that the slider's end averages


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
        self._catalog, self._curves = catalog, dict[str, Mapping[tuple[str, str], Curve]]()
        names, tag = list(dict.fromkeys(names))[:_MAX_RUNS], tag or CUMULATIVE_REWARD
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
                self._runs.props(f"outlined dense use-chips max-values={_MAX_RUNS}").classes(
                    "whole"
                )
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
            self._tables = Section(_draw_tables, "stack")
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
        self._tables.show(await asyncio.to_thread(_read_tables, names, sources))

    def _read(
        self, names: Sequence[str]
    ) -> tuple[list[str], list[RunSource], dict[str, Mapping[tuple[str, str], Curve]]]:
        known = [source.name for source in self._catalog.scan()]
        sources, curves = list(filter(None, map(self._catalog.open, names))), {}
        for source in sources:
            if source.folder is None:
                source.status()  # which fetches an address's summaries
            with suppress(CorralError):
                curves[source.name] = source.curves()
        return known, sources, curves

    def _draw(self) -> None:
        tag, lines = self._tag.value or CUMULATIVE_REWARD, dict[str, Curve]()
        for name, by_key in self._curves.items():
            own = {behavior: curve for (behavior, each), curve in by_key.items() if each == tag}
            lines |= {name if len(own) == 1 else f"{name}: {b}": curve for b, curve in own.items()}
        share = _WIDEST_SMOOTHING * ((self._smoothing.value or 0) / 100) ** 2
        self._chart.show(lines, by_time=self._axis.value == "time", smoothing=share)
        self._chart.element.set_visibility(bool(lines))
        self._caption.show((tag, bool(self._runs.value), bool(lines)))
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


_Tables = tuple[list[str], Rows, Rows, list[str]]  # runs, results, settings and remarks


def _read_tables(names: Sequence[str], sources: Sequence[RunSource]) -> _Tables:
    remarks = [
        f"There is no run called {name}." for name in names if all(s.name != name for s in sources)
    ]
    runs = {}
    for source in sources:
        try:
            folder, status = source.whole_folder(), source.status()
            run = (
                ComparedRun(folder, status.stats) if status.is_live else ComparedRun.stored(folder)
            )
            differing_settings([run])
            runs[source.name] = run
        except (CorralError, OSError) as error:
            remarks.append(f"{source.name} is left out of the tables: {error}")
        try:
            source.curves()
        except CorralError as error:
            remarks.append(f"{source.name} has no curves: {error}")
    readable = list(runs.values())
    return list(runs), results_side_by_side(readable), differing_settings(readable), remarks


def _draw_caption(data: tuple[str, bool, bool] | None) -> None:
    if data is None:
        widgets.loading()
        return
    tag, has_runs, has_lines = data
    if has_lines:
        with box("card-title"):
            widgets.heading(meanings.title_of(tag))
            hint(meanings.meaning_of(tag))
    elif has_runs:
        widgets.empty_state("show_chart", "These runs have no such curve", "Choose another above.")
    else:
        widgets.empty_state(
            "stacked_line_chart", "Choose some runs", "Pick them above, or tick them under Runs."
        )


def _draw_tables(data: _Tables) -> None:
    names, results, settings, remarks = data
    for remark in remarks:
        widgets.notice("info", "neutral", printable(remark))
    for title, rows in (("Results", results), ("Settings that differ", settings)) if names else ():
        with card(title):
            runs = (column(f"run{index}", name) for index, name in enumerate(names))
            columns = [
                each | {"sortable": False} for each in (column("key", "", align="left"), *runs)
            ]
            element = widgets.table(columns).props("wrap-cells dense")
            described = [
                {"key": printable(label)}
                | {f"run{index}": printable(v) for index, v in enumerate(values)}
                for label, values in rows.items()
            ]
            widgets.set_rows(element, described)
            element.set_visibility(bool(rows))
            if not rows:
                hint("None.")
