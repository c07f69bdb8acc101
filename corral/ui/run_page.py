"""What the views of one run share: its title, state, controls and tabs, and the polling."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from nicegui import ui

from corral.results.run_source import RunSource
from corral.ui import formats, widgets
from corral.ui.controls import Controls
from corral.ui.widgets import Section, box
from trainer_service.core.output.logs import printable
from trainer_service.runs.stored_run import RunStatus

_TABS = {"Overview": "/run", "Agent": "/agent", "Workers": "/workers"}
_BANNERS = {
    "failed": ("error", "bad", "The run has failed", ""),
    "killed": ("error", "bad", "The run has died without saving", ""),
    "disconnected": ("cloud_off", "bad", "The learner cannot be reached", "The page keeps trying."),
    "live, no contact": (
        "cloud_off",
        "bad",
        "The run is live, but this page cannot ask its learner",
        "The page keeps trying.",
    ),
    "waiting": (
        "hourglass_top",
        "caution",
        "Waiting for agents",
        "No player is sending steps. Press Play in the Editor, start a worker, or see Workers.",
    ),
    "ML-Agents": ("folder", "neutral", "ML-Agents has trained this run", ""),
    "unreadable": ("help", "neutral", "This run cannot be shown", ""),
}
_RESUME = (
    "`{command}`\ngoes on from its last checkpoint, which may be earlier than the figures below. "
    "Without a checkpoint, it starts again."
)
_MAX_TROUBLES = 3

_Notice = tuple[str, str, str, str]  # an icon, a tone, a title and a text


class RunView(ABC):
    """One tab. Its constructor lays it out, and it is refreshed once the run has a behaviour."""

    path: ClassVar[str]
    refresh_s: ClassVar[float] = 1.0
    needs_behavior: ClassVar[bool] = True
    takes_partial_stats: ClassVar[bool] = False

    def __init__(self, source: RunSource) -> None:
        self.source = source

    @abstractmethod
    async def refresh(self, status: RunStatus, behavior: str) -> None:
        """Show a status, which has statistics if the view needs a behaviour."""


def show_run_page(name: str, source: RunSource | None, behavior: str, view: type[RunView]) -> None:
    with widgets.page_frame(name, ""):
        if source is None:
            with widgets.card():
                widgets.empty_state(
                    "search_off", "There is no such run", "It may have been moved or deleted."
                )
                ui.link("All runs", formats.link("/")).classes("centered")
        else:
            _RunPage(source, behavior, view)


class _RunPage:
    def __init__(self, source: RunSource, behavior: str, view: type[RunView]) -> None:
        self._source = source
        self._behavior = behavior
        self._path = view.path
        with box("title-row"):
            with box("title"):
                widgets.heading(source.name, 1)
                self._state = Section(widgets.state_chip)
            self._controls = Controls(source, self._refresh)
        with box("title-row underlined"):
            links = {
                text: formats.link(path, name=source.name, behavior=behavior)
                for text, path in _TABS.items()
            }
            widgets.navigation(
                links, formats.link(view.path, name=source.name, behavior=behavior), "Views"
            )
            self._behaviors = Section(self._draw_behaviors)
        self._banner = Section(_draw_banner)
        self._banner.show(None)
        with box("stack") as self._content:
            self._view = view(source)
        self._content.set_visibility(False)
        ui.timer(view.refresh_s, self._refresh)

    async def _refresh(self) -> None:
        status = await asyncio.to_thread(self._source.full_status)
        names = sorted(status.stats.behaviors) if status.stats else []
        behavior = self._behavior if self._behavior in names else next(iter(names), "")
        self._state.show(status.state)
        resume_command = await asyncio.to_thread(self._source.resume_command)
        notices = list(_notices(status, resume_command))
        lacks_figures = status.is_partial and not self._view.takes_partial_stats
        if lacks_figures:
            text = "Only a live run and the run_logs/stats.json of corral have them."
            notices.append(("info", "neutral", "These figures are not available", text))
        self._banner.show(None if status.state == "starting" else notices)
        self._behaviors.show((names if self._view.needs_behavior else [], behavior))
        self._controls.show(status, behavior)
        is_shown = bool(names) or not (self._view.needs_behavior or status.state == "starting")
        is_shown &= not lacks_figures
        self._content.set_visibility(is_shown)
        if is_shown:
            await self._view.refresh(status, behavior)

    def _draw_behaviors(self, data: tuple[list[str], str]) -> None:
        names, current = data
        if len(names) > 1:
            links = {n: formats.link(self._path, name=self._source.name, behavior=n) for n in names}
            with box("pills"):
                widgets.navigation(links, links[current], "Behaviors")


def _notices(status: RunStatus, resume_command: str) -> Iterator[_Notice]:
    if troubles := status.stats.troubles if status.stats and status.is_live else []:
        lines = [trouble.describe() for trouble in troubles[:_MAX_TROUBLES]]
        if (more := len(troubles) - _MAX_TROUBLES) > 0:
            lines.append(f"Workers lists {more} more.")
        yield "warning", "caution", f"{len(troubles)} worker(s) in trouble", "\n".join(lines)
    if status.state in _BANNERS:
        icon, tone, title, advice = _BANNERS[status.state]
        if resume_command and _can_go_on(status):
            advice = _RESUME.format(command=resume_command)
        yield icon, tone, title, "\n".join(filter(None, (status.problem, advice)))
    for damage in status.damage:
        title, _, text = damage.partition(". ")
        yield "warning", "caution", title, text


def _can_go_on(status: RunStatus) -> bool:
    behaviors = status.stats.behaviors.values() if status.stats else ()
    has_finished = behaviors and all(each.step >= each.max_steps for each in behaviors)
    return status.state in ("failed", "killed", "ML-Agents") and not has_finished


def _draw_banner(notices: Sequence[_Notice] | None) -> None:
    if notices is None:
        widgets.loading()
    for icon, tone, title, text in notices or ():
        widgets.notice(icon, tone, title, printable(text))
