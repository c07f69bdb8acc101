"""What the views of one run share: its title, state, controls and tabs, and the polling."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from nicegui import ui

from corral.results.run_source import RunSource
from corral.ui import formats, widgets
from corral.ui.controls import Controls
from corral.ui.widgets import Section, box
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import WorkerTrouble
from trainer_service.runs.stored_run import RunStatus


class _Notice(NamedTuple):
    icon: str
    tone: str
    title: str
    text: str = ""


_TABS = {"Overview": "/run", "Agent": "/agent", "Workers": "/workers"}
_KEEPS_TRYING = "The page keeps trying."
_BANNERS = {
    "failed": _Notice("error", "bad", "The run has failed"),
    "killed": _Notice("error", "bad", "The run has died without saving"),
    "disconnected": _Notice("cloud_off", "bad", "The learner cannot be reached", _KEEPS_TRYING),
    "live, no contact": _Notice(
        "cloud_off", "bad", "The run is live, but this page cannot ask its learner", _KEEPS_TRYING
    ),
    "waiting": _Notice(
        "hourglass_top",
        "caution",
        "Waiting for agents",
        "No player is sending steps. Press Play in the Editor, start a worker, or see Workers.",
    ),
    "ML-Agents": _Notice("folder", "neutral", "ML-Agents has trained this run"),
    "unreadable": _Notice("help", "neutral", "This run cannot be shown"),
}
_NO_FIGURES = _Notice(
    "info",
    "neutral",
    "These figures are not available",
    "The figures come from a live run, or from the run_logs/stats.json that corral saves.",
)
_RESUME = (
    "`{command}`\ncontinues the run from its last checkpoint, which may be earlier than the "
    "figures below. Without a checkpoint, the run starts again."
)
_MAX_TROUBLES = 3


class RunView(ABC):
    """One tab of a run's page. The constructor lays the tab out, and `refresh` fills it in."""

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
                    "search_off", "There is no such run", "The run may have been moved or deleted."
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
            links = {text: self._link(path, behavior) for text, path in _TABS.items()}
            widgets.navigation(links, self._link(view.path, behavior), "Views")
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
            notices.append(_NO_FIGURES)
        self._banner.show(None if status.state == "starting" else notices)
        self._behaviors.show((names if self._view.needs_behavior else [], behavior))
        self._controls.show(status, behavior)
        can_do_without_behavior = not self._view.needs_behavior and status.state != "starting"
        is_shown = (bool(names) or can_do_without_behavior) and not lacks_figures
        self._content.set_visibility(is_shown)
        if is_shown:
            await self._view.refresh(status, behavior)

    def _draw_behaviors(self, data: tuple[list[str], str]) -> None:
        names, current = data
        if len(names) > 1:
            links = {name: self._link(self._path, name) for name in names}
            with box("pills"):
                widgets.navigation(links, links[current], "Behaviors")

    def _link(self, path: str, behavior: str) -> str:
        return formats.link(path, name=self._source.name, behavior=behavior)


def _notices(status: RunStatus, resume_command: str) -> Iterator[_Notice]:
    if status.is_live and status.stats and status.stats.troubles:
        yield _describe_troubles(status.stats.troubles)
    if banner := _BANNERS.get(status.state):
        advice = banner.text
        if resume_command and _can_go_on(status):
            advice = _RESUME.format(command=resume_command)
        lines = [line for line in (status.problem, advice) if line]
        yield banner._replace(text="\n".join(lines))
    for damage in status.damage:
        title, _, text = damage.partition(". ")
        yield _Notice("warning", "caution", title, text)


def _describe_troubles(troubles: Sequence[WorkerTrouble]) -> _Notice:
    lines = [trouble.describe() for trouble in troubles[:_MAX_TROUBLES]]
    if len(troubles) > _MAX_TROUBLES:
        lines.append(f"The Workers tab lists {len(troubles) - _MAX_TROUBLES} more.")
    return _Notice("warning", "caution", f"{len(troubles)} worker(s) in trouble", "\n".join(lines))


def _can_go_on(status: RunStatus) -> bool:
    behaviors = list(status.stats.behaviors.values()) if status.stats else []
    has_finished = bool(behaviors) and all(each.step >= each.max_steps for each in behaviors)
    return status.state in ("failed", "killed", "ML-Agents") and not has_finished


def _draw_banner(notices: Sequence[_Notice] | None) -> None:
    if notices is None:
        widgets.loading()
        return
    for icon, tone, title, text in notices:
        widgets.notice(icon, tone, title, printable(text))
