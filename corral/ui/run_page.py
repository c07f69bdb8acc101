"""What the views of one run share: its title, state, controls and tabs, and the polling."""

import asyncio
from abc import ABC, abstractmethod
from typing import ClassVar

from nicegui import ui

from corral.results.run_source import RunSource
from corral.ui import formats, widgets
from corral.ui.controls import Controls
from corral.ui.widgets import Section, box
from trainer_service.core.logs import printable
from trainer_service.runs.stored_run import RunStatus

_TABS = {"Overview": "/run", "Agent": "/agent", "Workers": "/workers"}
_RESUME = "With --resume, it goes on from its last checkpoint, if it has one."
_BANNERS = {
    "failed": ("error", "bad", "The run has failed", _RESUME),
    "killed": (
        "error",
        "bad",
        "The run has died without saving",
        f"{_RESUME} That may be earlier than the figures below.",
    ),
    "disconnected": (
        "cloud_off",
        "bad",
        "The learner cannot be reached",
        "The page keeps trying.",
    ),
    "waiting": (
        "hourglass_top",
        "caution",
        "Waiting for agents",
        "Press Play in the Editor, or start a worker.",
    ),
    "ML-Agents": ("folder", "neutral", "This run cannot be shown", ""),
    "unreadable": ("help", "neutral", "This run cannot be shown", ""),
}


class RunView(ABC):
    """One tab. Its constructor lays it out, and it is refreshed once the run has a behaviour."""

    path: ClassVar[str]
    refresh_s: ClassVar[float] = 1.0
    needs_behavior: ClassVar[bool] = True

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
                ui.link("All runs", "/").classes("centered")
        else:
            _RunPage(source, behavior, view)


class _RunPage:
    def __init__(self, source: RunSource, behavior: str, view: type[RunView]) -> None:
        self._source, self._behavior, self._path = source, behavior, view.path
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
        self._banner.show(("starting", ""))
        with box("stack") as self._content:
            self._view = view(source)
        self._content.set_visibility(False)
        ui.timer(view.refresh_s, self._refresh)

    async def _refresh(self) -> None:
        status = await asyncio.to_thread(self._source.status)
        names = sorted(status.stats.behaviors) if status.stats else []
        behavior = self._behavior if self._behavior in names else next(iter(names), "")
        self._state.show(status.state)
        self._banner.show((status.state, status.problem))
        self._behaviors.show((names if self._view.needs_behavior else [], behavior))
        self._controls.show(status, behavior)
        is_shown = bool(names) or not (self._view.needs_behavior or status.state == "starting")
        self._content.set_visibility(is_shown)
        if is_shown:
            await self._view.refresh(status, behavior)

    def _draw_behaviors(self, data: tuple[list[str], str]) -> None:
        names, current = data
        if len(names) > 1:
            links = {n: formats.link(self._path, name=self._source.name, behavior=n) for n in names}
            with box("pills"):
                widgets.navigation(links, links[current], "Behaviors")


def _draw_banner(data: tuple[str, str]) -> None:
    state, problem = data
    if state == "starting":
        widgets.loading()
    elif state in _BANNERS:
        icon, tone, title, advice = _BANNERS[state]
        widgets.notice(icon, tone, title, "\n".join(filter(None, (printable(problem), advice))))
