"""The buttons that steer a run and download its models."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from nicegui import ui

from corral.client import Client, set_parameter
from corral.results.run_source import RunSource
from corral.ui import widgets
from corral.ui.widgets import Section, box, button
from trainer_service.config import live_names
from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.runs.stored_run import RunStatus

_Result = TypeVar("_Result")
_QUICK_S = 0.4  # A call that takes longer shows a spinner.


async def act(source: RunSource, call: Callable[[Client], str]) -> bool:
    """Make a call to the learner, show its outcome or its error, and return whether it worked."""

    def call_and_refresh() -> str:
        with source.connect() as client:  # A poll that fails closes the shared client.
            outcome = call(client)
        source.status(is_urgent=True)
        return outcome

    outcome = await _wait_for(call_and_refresh)
    if outcome:
        ui.notify(printable(outcome), icon="check")
    return bool(outcome)


async def _wait_for(call: Callable[[], _Result]) -> _Result | None:
    """Show that a slow call is under way. If it fails, show why and return None."""
    task = asyncio.ensure_future(asyncio.to_thread(call))
    await asyncio.wait([task], timeout=_QUICK_S)
    if not task.done():
        waiting = ui.notification("Waiting for the run…", spinner=True, timeout=None)
        await asyncio.wait([task])
        waiting.dismiss()
    try:
        return task.result()
    except CorralError as error:
        text = printable(str(error))
        ui.notify(text, type="negative", multi_line=True, close_button="Close", timeout=15_000)
        return None


class Controls:
    """Each button does what the command of its name does."""

    def __init__(self, source: RunSource, refresh: Callable[[], Awaitable[None]]) -> None:
        self._source = source
        self._refresh = refresh
        self._behavior = ""
        self._is_paused = False
        once = widgets.one_at_a_time
        with box("actions"):
            with box("contents") as self._steering:
                self._pause = button("Pause", "pause", once(self._toggle_pause))
                button("Checkpoint", "save", once(partial(self._act, _checkpoint)))
                button("Set", "tune", lambda: self._dialog.open())
                button("Stop", "stop", once(self._stop)).classes("danger-text")
            with button("Model", "download") as self._download, ui.menu():
                ui.menu_item("Latest model", once(partial(self._fetch_model, best=False)))
                ui.menu_item("Best model", once(partial(self._fetch_model, best=True)))
        note = "The change stays in force when the run is resumed."
        with ui.dialog() as self._dialog, widgets.card("Change the live run", note):
            self._name = ui.input("Setting or environment parameter", value="learning_rate")
            self._name.props("outlined")
            self._known_names = Section(self._draw_names, "actions")
            self._value = ui.input("Value", placeholder="such as 1e-4").props("outlined autofocus")
            apply = once(self._set)
            self._value.on("keydown.enter", apply)
            with box("actions end"):
                button("Undo a change", "undo", once(self._unset))
                button("Apply", "check", apply).classes("primary")
        self.show(RunStatus("starting"), "")

    def show(self, status: RunStatus, behavior: str) -> None:
        self._behavior = behavior
        self._is_paused = status.state == "paused"
        self._steering.set_visibility(status.is_live and status.state != "stopping")
        has_models = status.is_live or self._source.folder is not None
        self._download.set_visibility(bool(behavior) and has_models)
        self._pause.set_text("Resume" if self._is_paused else "Pause")
        self._pause.set_icon("play_arrow" if self._is_paused else "pause")
        if stats := status.stats:
            names = (*LIVE_SETTINGS, *live_names.parameters_of(stats))
            self._known_names.show(list(dict.fromkeys(names)))

    def _draw_names(self, names: Sequence[str]) -> None:
        for name in names:
            choice = ui.button(name, color=None, on_click=partial(self._name.set_value, name))
            choice.props("flat dense no-caps").classes("suggestion")

    async def _act(self, call: Callable[[Client], str]) -> bool:
        has_worked = await act(self._source, call)
        await self._refresh()
        return has_worked

    async def _toggle_pause(self) -> None:
        await self._act(_resume if self._is_paused else _pause)

    async def _stop(self) -> None:
        text = (
            "The run saves a checkpoint and its models, and closes the players. "
            "You can continue the run later with --resume."
        )
        if await widgets.confirm(f"Stop {self._source.name}?", text, "Stop the run"):
            await self._act(_stop)

    async def _set(self) -> None:
        try:
            value = float(self._value.value or "")
        except ValueError:
            ui.notify("The value must be a number, such as 0.5 or 1e-4.", type="negative")
            return
        name = self._name.value or ""
        status = await asyncio.to_thread(self._source.status, is_urgent=True)
        if status.stats and name.strip():  # Otherwise the call fails, and says why.
            name = await _confirm_change(name, value, status.stats)
            if not name:
                return
        if await self._act(partial(_set, name, value)):
            self._dialog.close()

    async def _unset(self) -> None:
        if await self._act(lambda client: client.unset(self._name.value or "")):
            self._dialog.close()

    async def _fetch_model(self, *, best: bool) -> None:
        if model := await _wait_for(partial(self._source.model, self._behavior, best=best)):
            name, content = model
            ui.download.content(content, name)


async def _confirm_change(name: str, value: float, stats: RunStats) -> str:
    """Ask about a likely mistake first. Return the name to send, which is empty if cancelled."""
    parameters = live_names.parameters_of(stats)
    name = live_names.trim(name, parameters)
    if live_names.is_setting(name, parameters):
        doubt = live_names.doubt_max_steps(name, value, stats)
        title = "End the training?"
        action = "End it"
    else:
        doubt = live_names.doubt_parameter(name, stats.lessons, stats.parameters)
        title = "Send an unknown parameter?"
        action = "Send it"
        name = live_names.AS_PARAMETER + name.removeprefix(live_names.AS_PARAMETER)
    if doubt and not await widgets.confirm(title, printable(doubt), action):
        return ""
    return name


def _set(name: str, value: float, client: Client) -> str:
    outcome, warning = set_parameter(client, name, value)
    if warning:  # Raising keeps the dialog open, so that the user can undo the change.
        raise CorralError(f"{outcome} {warning}")
    return outcome


def _pause(client: Client) -> str:
    client.pause()
    return "Paused."


def _resume(client: Client) -> str:
    client.resume()
    return "Resumed."


def _checkpoint(client: Client) -> str:
    return f"Saved at step {max(client.checkpoint().values()):,}."


def _stop(client: Client) -> str:
    client.stop()
    return "Saved and stopped."
