"""Line charts of curves. `style.css` colours their text and grid for the theme."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from nicegui import ui

from corral.results.curves import Curve

# Each colour is readable on both themes, and lines also differ by their dashes.
_COLORS = ("#3b82f6", "#e8710a", "#12a37f", "#c657d8", "#d9a406", "#e5484d", "#7c8798", "#0ea5c6")
_DASHES = ("solid", "dashed", "dotted")
# These are functions in JavaScript, which ECharts calls for each label.
_COMPACT = """v => Math.abs(v) >= 1e4
    ? v.toLocaleString("en", {notation: "compact", maximumSignificantDigits: 4}).replace("K", "k")
    : v && Math.abs(v) < 1e-3 ? v.toExponential(1) : +v.toPrecision(7)"""
_CLOCK = """s => s >= 7200 ? +(s / 3600).toFixed(1) + " h"
    : s >= 120 ? +(s / 60).toFixed(1) + " min" : +s.toFixed(1) + " s" """


class LineChart:
    """Draws thinned curves, and sends them again only when they have changed."""

    def __init__(
        self, label: str, *, is_large: bool = False, zoom: Sequence[float] = (0, 100)
    ) -> None:
        """A large chart has more points, and a slider for zooming. `zoom` is in percent."""
        self._points = 1200 if is_large else 240
        self._is_large = is_large
        options = _empty_chart(is_large=is_large)
        if is_large:
            options["dataZoom"] = [_zoom_slider(zoom)]
        self.element = ui.echart(options, renderer="svg")
        self.element.classes("chart large" if is_large else "chart")
        self.element.props.update({"role": "img", "aria-label": label})
        self.element.on("chart:datazoom", self._keep_zoom, ["start", "end"], throttle=0.3)
        self.zoom = tuple(zoom)
        self._drawn: object = None  # a summary of what was last sent, to tell if it has changed

    def show(
        self,
        curves: Mapping[str, Curve],
        marks: Sequence[tuple[float, str]] = (),
        *,
        by_time: bool = False,
        smoothing: float = 0.0,
    ) -> None:
        """Draw curves by name, and a labelled vertical line at each mark's step."""
        ends = [(name, len(each.values), each.values[-1]) for name, each in curves.items()]
        drawn = (ends, list(marks), by_time, smoothing)
        if drawn == self._drawn:
            return
        self._drawn = drawn
        series: list[dict[str, Any]] = []
        for (name, curve), color, dash in zip(curves.items(), cycle(_COLORS), cycle(_DASHES)):
            steps, seconds, values = curve.smoothed(smoothing).thinned(self._points)
            is_first = not series
            series.append(
                {
                    "type": "line",
                    "name": name,
                    "color": color,
                    "data": np.c_[seconds if by_time else steps, values].tolist(),
                    "showSymbol": len(values) < 12,
                    "lineStyle": {"width": 2 if len(values) < 200 else 1.4, "type": dash},
                    "markLine": _mark_lines(marks if is_first else ()),
                }
            )
        options = self.element.options
        options |= {"series": series, "xAxis": _x_axis(by_time=by_time)}
        options["legend"] = {
            "show": len(series) > 1,
            "type": "scroll",
            "top": 0,
            "itemWidth": 30,
            "itemStyle": {"opacity": 0},
        }
        if self._is_large:
            options["dataZoom"] = [_zoom_slider(self.zoom)]
        self.element.update()

    def _keep_zoom(self, event: Any) -> None:
        self.zoom = float(event.args["start"]), float(event.args["end"])


def _empty_chart(*, is_large: bool) -> dict[str, Any]:
    """Return the ECharts options of a chart that has no lines yet."""
    return {
        "animation": False,
        "grid": {
            "left": 8,
            "right": 20,
            "top": 28 if is_large else 10,
            "bottom": 46 if is_large else 4,
            "containLabel": True,
        },
        "tooltip": {
            "trigger": "axis",
            "confine": True,
            "className": "chart-tip",
            ":valueFormatter": "v => +v.toPrecision(4)",
        },
        "yAxis": {
            "type": "value",
            "scale": True,
            "splitNumber": 4 if is_large else 3,
            "axisLabel": {":formatter": _COMPACT},
            "splitLine": {"lineStyle": {"color": "#8885"}},
        },
        "xAxis": _x_axis(by_time=False),
        "series": [],
    }


def _zoom_slider(zoom: Sequence[float]) -> dict[str, Any]:
    start, end = zoom
    return {
        "type": "slider",
        "start": start,
        "end": end,
        "height": 18,
        "bottom": 10,
        "showDetail": False,
        "brushSelect": False,
        "showDataShadow": False,
        "borderColor": "#8885",
        "fillerColor": "#3b82f622",
    }


def _x_axis(*, by_time: bool) -> dict[str, Any]:
    if by_time:
        label = _CLOCK
        pointer = f"p => ({_CLOCK})(p.value)"
    else:
        label = _COMPACT.replace("1e4", "1e3")  # Steps are shortened from 1,000 on.
        pointer = "p => 'Step ' + p.value.toLocaleString('en')"
    return {
        "type": "value",
        "max": "dataMax",
        "splitNumber": 4,
        "splitLine": {"show": False},
        "axisLine": {"onZero": False, "lineStyle": {"color": "#8888"}},
        "axisLabel": {
            ":formatter": label,
            "hideOverlap": True,
            "showMaxLabel": False,
        },
        "axisPointer": {"label": {":formatter": pointer}},
    }


def _mark_lines(marks: Sequence[tuple[float, str]]) -> dict[str, Any]:
    return {
        "silent": True,
        "symbol": "none",
        "lineStyle": {"color": "#8a93a3", "type": "dashed"},
        "label": {"formatter": "{b}", "position": "insideStartBottom", "fontSize": 11},
        "data": [{"xAxis": step, "name": label} for step, label in marks],
    }
