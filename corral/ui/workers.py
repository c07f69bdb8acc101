"""The view of a run's machines, workers and players."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

from nicegui import ui
from typing_extensions import override

from corral.client import Client, worker_flags
from corral.results.run_source import RunSource
from corral.ui import controls, formats, widgets
from corral.ui.run_page import RunView
from corral.ui.widgets import Section, box, button, card, column, hint
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import PlayerStats, WorkerStats, WorkerTrouble
from trainer_service.runs.stored_run import RunStatus
from trainer_service.stats.time_use import SILENT_PLAYER_S
from trainer_service.transport.address import Address
from workers.envs.registry import is_build

_MACHINES = (
    column("host", "Machine", align="left"),
    column("workers", "Workers"),
    column("players", "Players", sort_by="connected_share"),
    column("rate", "Steps/s", sort_by="rate_value"),
)
_WORKERS = (
    column("name", "Worker", align="left"),
    column("players", "Players", sort_by="connected_share", narrow=False),
    column("rate", "Steps/s", sort_by="rate_value"),
    column("reward", "Reward", sort_by="reward_value"),
    column("build", "Build", align="left", narrow=False),
    column("lag", "Lag", sort_by="lag_value", narrow=False),
    column("restarts", "Restarts", narrow=False),
    column("actions", "") | {"sortable": False},
)
_CELLS = {
    "name": """
        <div class="strong">{{ row.name }}</div>
        <div class="hint">{{ row.host }}</div>
        <div v-if="row.trouble" class="caution wrapped">
            <q-icon name="warning" /> {{ row.trouble }}
        </div>""",
    "actions": """
        <q-btn flat round dense icon="article" title="Players and logs"
            :aria-label="'Players and logs of ' + row.name"
            @click="$parent.$emit('details', row.name)" />
        <q-btn flat round dense icon="logout" title="Remove" :aria-label="'Remove ' + row.name"
            @click="$parent.$emit('remove', row.name)" />""",
}

_PLACEHOLDERS = {
    "YOUR_TOKEN_FILE": "a copy of the learner's token file",
    "YOUR_CERTIFICATE": "a copy of the learner's certificate",
    "YOUR_BUILD": "the path of the same build",
    "YOUR_ARGUMENTS": "the run's own --env-args",
}
_FILE_FLAGS = {"--token-file": "YOUR_TOKEN_FILE", "--tls-ca": "YOUR_CERTIFICATE"}


class WorkersView(RunView):
    """Workers in trouble come first. A run that has ended shows the logs in its folder."""

    path = "/workers"
    needs_behavior = False
    takes_partial_stats = True

    def __init__(self, source: RunSource) -> None:
        super().__init__(source)
        self._workers: list[WorkerStats] = []
        self._troubles: list[WorkerTrouble] = []
        with box("stack") as self._live:
            with card():
                with box("title-row"):
                    widgets.heading("Workers")
                    self._search = widgets.search_box("Search workers", self._show_rows)
                self._table = widgets.table(_WORKERS, _CELLS)
                self._table.on("details", lambda event: self._show_players(event.args))
                self._table.on("remove", lambda event: self._remove(event.args))
                self._no_worker = hint("No worker is connected, or none matches the search.")
            with box("halves"):
                with card("Machines"):
                    self._machines = widgets.table(_MACHINES)
                self._join = Section(_draw_join_command)
        self._ended = Section(self._draw_ended)
        self._dialog = ui.dialog()

    @override
    async def refresh(self, status: RunStatus, behavior: str) -> None:
        self._live.set_visibility(status.is_live)
        has_ended = not (status.is_live or status.is_unreachable)
        self._ended.show(await asyncio.to_thread(self.source.stored_players) if has_ended else None)
        if status.is_live and status.stats:
            self._troubles = status.stats.troubles
            with suppress(CorralError):  # The banner tells of a learner that does not answer.
                client = await asyncio.to_thread(self.source.client)
                self._workers = await asyncio.to_thread(client.workers)
                env_flags = _env_flags(await asyncio.to_thread(self.source.settings), self._workers)
                address = _reachable_address(self.source, client)
                self._join.show((address, worker_flags(client), env_flags))
            self._show_rows()

    def _show_rows(self) -> None:
        builds = Counter(worker.build for worker in self._workers if worker.build)
        usual_build = builds.most_common(1)[0][0] if builds else ""
        stuck = {each.worker: each.reason for each in self._troubles if not each.has_left}
        rows = [_describe_failed(each) for each in self._troubles if each.has_left]
        rows += [
            _describe(worker, index, usual_build, stuck.get(worker.name, ""))
            for index, worker in enumerate(self._workers)
        ]
        text = (self._search.value or "").casefold()
        rows = [
            r
            for r in rows
            if text in f"{r['name']} {r['host']} {r['build']} {r['trouble']}".casefold()
        ]
        widgets.set_rows(self._table, sorted(rows, key=lambda row: not row["trouble"]))
        self._no_worker.set_visibility(not rows)
        hosts = dict.fromkeys(worker.host for worker in self._workers)
        by_host = {host: [each for each in self._workers if each.host == host] for host in hosts}
        machines = [
            {"key": h, "host": printable(h), "workers": len(w)} | _totals(w)
            for h, w in by_host.items()
        ]
        widgets.set_rows(self._machines, machines)

    async def _remove(self, name: str) -> None:
        def remove(client: Client) -> str:
            client.remove_worker(name)
            return f"Removed {name}."

        text = "It closes its players, and cannot join again for as long as the learner runs."
        if self._has_left(name) or await widgets.confirm(
            f"Remove {printable(name)}?", text, "Remove"
        ):
            await controls.act(self.source, remove)

    def _has_left(self, name: str) -> bool:
        return any(each.has_left and each.worker == name for each in self._troubles)

    async def _show_players(self, name: str) -> None:
        players = next((each.players for each in self._workers if each.name == name), [])
        labels = {
            each.number: f"Player {each.number}: {'not ' * (not each.connected)}connected, "
            f"{each.steps_per_s:,.0f} steps/s, {each.restarts} restart(s)"
            for each in sorted(players, key=_order_of_trouble)
        }
        if self._has_left(name):
            labels = {0: "Its last error"}
        await self._show_logs(
            printable(name), labels, lambda n: self.source.client().player_log(name, n)
        )

    async def _show_logs(
        self, title: str, players: dict[int, str], read: Callable[[int], str]
    ) -> None:
        async def load() -> None:
            try:
                text = await asyncio.to_thread(read, choice.value) or "This player has no log."
            except CorralError as error:
                text = str(error)
            log.set_text(printable(text.replace("\r\n", "\n").expandtabs(4)))

        if not players:
            return
        self._dialog.clear()
        with self._dialog, card(title, "The end of the player's logs.") as element:
            element.classes("broad")
            choice = ui.select(players, value=next(iter(players)), on_change=load)
            choice.props("outlined dense aria-label=Player")
            with box("log").props("tabindex=0 role=log"):
                log = ui.label("Loading…")
            with box("actions end"):
                button("Refresh", "refresh", load)
                button("Close", "close", self._dialog.close)
        self._dialog.open()
        await load()

    def _draw_ended(self, players: Mapping[int, bool] | None) -> None:
        if players is not None:
            with card():
                widgets.empty_state("dns", "No workers", "They are listed while the run is live.")
                if players:
                    labels = {
                        number: f"Player {number}" + ": has crashed" * players[number]
                        for number in sorted(players, key=lambda number: not players[number])
                    }
                    show = partial(
                        self._show_logs, self.source.name, labels, self.source.stored_log
                    )
                    button("Read the players' logs", "article", show).classes("centered")


def _order_of_trouble(player: PlayerStats) -> tuple[bool, int, bool]:
    """Put first a player that is silent, then one that has crashed, then one that is absent."""
    return player.silent_s < SILENT_PLAYER_S, -player.restarts, player.connected


def _describe_failed(trouble: WorkerTrouble) -> dict[str, Any]:
    return {
        "key": f"left {trouble.worker}",
        "name": trouble.worker,
        "host": printable(trouble.host),
        "trouble": f"Has left: {printable(trouble.reason)}",
        **dict.fromkeys(("players", "rate", "reward", "build", "lag", "restarts"), formats.MISSING),
    }


def _describe(worker: WorkerStats, index: int, usual_build: str, stuck: str) -> dict[str, Any]:
    absent = sum(not player.connected for player in worker.players)
    troubles = {
        stuck: stuck,
        f"{absent} player(s) not connected.": absent,
        "Its build is unlike the others.": worker.build not in ("", usual_build),
        f"Last error: {printable(worker.last_error)}": worker.last_error,
    }
    rewards = [reward for _, reward in sorted(worker.mean_rewards.items())]
    return _totals([worker]) | {
        "key": index,
        "name": worker.name,
        "host": printable(worker.host),
        "trouble": " ".join(text for text, applies in troubles.items() if applies),
        "reward": " / ".join(map(formats.number, rewards)) or formats.MISSING,
        "reward_value": next(iter(rewards), None),
        "build": worker.build or formats.MISSING,
        "lag": formats.number(worker.lag),
        "lag_value": worker.lag,
        "restarts": worker.restarts + sum(player.restarts for player in worker.players),
    }


def _totals(workers: Sequence[WorkerStats]) -> dict[str, Any]:
    connected = [player.connected for worker in workers for player in worker.players]
    rate = round(sum(worker.steps_per_s for worker in workers))
    return {
        "players": f"{sum(connected)} of {len(connected)}",
        "connected_share": sum(connected) / max(1, len(connected)),
        "rate": f"{rate:,}",
        "rate_value": rate,
    }


def _reachable_address(source: RunSource, client: Client) -> Address:
    """A folder has a loopback address even if its learner listens everywhere, as TLS then shows."""
    address = Address.parse(client.address)
    is_everywhere = address.is_loopback and source.folder and source.folder.has_own_authority
    return address.with_host(socket.gethostname()) if is_everywhere else address


def _env_flags(settings: RunSettings | None, workers: Sequence[WorkerStats]) -> list[str]:
    """Repeat the run's own flags. An address gives no settings, but each build's fingerprint."""
    if settings is None:
        has_arguments = any("+" in worker.build for worker in workers)
        return ["--env", "YOUR_BUILD", *["--env-args", "YOUR_ARGUMENTS"] * has_arguments]
    env = settings.env_settings
    is_named = env.env_path is not None and not is_build(env.env_path)
    flags = ["--no-graphics"] * settings.engine_settings.no_graphics
    flags += ["--env", str(env.env_path) if is_named else "YOUR_BUILD"]
    return flags + ["--env-args", *env.env_args] * bool(env.env_args)


def _draw_join_command(data: tuple[Address, list[str], list[str]]) -> None:
    address, flags, env_flags = data
    note = "Run this there."
    if address.is_loopback:
        note = (
            "This works on this machine. Others can join only a run that was started "
            f"with --listen 0.0.0.0:{address.port}."
        )
    elif "--token-file" not in flags:
        flags = ["--token-file", "", *flags]
    flags = [_FILE_FLAGS.get(before, word) for before, word in pairwise(["", *flags])]
    words = ["corral", "worker", "--learner", str(address), *flags, *env_flags]
    for placeholder, meaning in _PLACEHOLDERS.items():
        note += f" Replace {placeholder} with {meaning}." * (placeholder in words)
    command = command_line(words)

    def copy() -> None:
        ui.clipboard.write(command)
        ui.notify("Copied.", icon="check")

    with card("Add a machine", note):
        ui.label(command).classes("command")
        with box("actions"):
            button("Copy", "content_copy", copy)
