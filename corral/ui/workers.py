"""The view of a run's machines, workers and players."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from nicegui import ui
from typing_extensions import override

from corral.client import Client
from corral.results.run_source import RunSource
from corral.ui import controls, formats, widgets
from corral.ui.join_command import draw_join_command, make_join_command
from corral.ui.run_page import RunView
from corral.ui.widgets import Section, box, button, card, column, hint
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import PlayerStats, WorkerStats, WorkerTrouble
from trainer_service.runs.stored_run import RunStatus
from trainer_service.stats.time_use import SILENT_PLAYER_S

_MACHINES = (
    column("host", "Machine", align="left"),
    column("workers", "Workers"),
    column("players", "Players", sort_by="connected_share"),
    column("rate", "Steps/s", sort_by="rate_value"),
)
_WORKERS = (
    column("name", "Worker", align="left"),
    column("players", "Players", sort_by="connected_share", on_phones=False),
    column("rate", "Steps/s", sort_by="rate_value"),
    column("reward", "Reward", sort_by="reward_value"),
    column("build", "Build", align="left", on_phones=False),
    column("lag", "Lag", sort_by="lag_value", on_phones=False),
    column("restarts", "Restarts", on_phones=False),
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
                self._join = Section(draw_join_command)
        self._ended = Section(self._draw_ended)
        self._dialog = ui.dialog()

    @override
    async def refresh(self, status: RunStatus, behavior: str) -> None:
        self._live.set_visibility(status.is_live)
        has_ended = not (status.is_live or status.is_unreachable)
        stored_players = await asyncio.to_thread(self.source.stored_players) if has_ended else None
        self._ended.show(stored_players)
        if status.is_live and status.stats:
            self._troubles = status.stats.troubles
            with suppress(CorralError):  # The banner already says that the learner does not answer.
                client = await asyncio.to_thread(self.source.client)
                self._workers = await asyncio.to_thread(client.workers)
                join = await asyncio.to_thread(
                    make_join_command, self.source, client, self._workers
                )
                self._join.show(join)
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
        search = (self._search.value or "").casefold()
        rows = [row for row in rows if search in _searchable_text(row)]
        rows.sort(key=lambda row: not row["trouble"])
        widgets.set_rows(self._table, rows)
        self._no_worker.set_visibility(not rows)
        widgets.set_rows(self._machines, _describe_machines(self._workers))

    async def _remove(self, name: str) -> None:
        def remove(client: Client) -> str:
            client.remove_worker(name)
            return f"Removed {name}."

        if not self._has_left(name):
            text = "The worker closes its players, and cannot join again while the learner runs."
            if not await widgets.confirm(f"Remove {printable(name)}?", text, "Remove"):
                return
        await controls.act(self.source, remove)

    def _has_left(self, name: str) -> bool:
        return any(each.has_left and each.worker == name for each in self._troubles)

    async def _show_players(self, name: str) -> None:
        def read_log(player: int) -> str:
            return self.source.client().player_log(name, player)

        if self._has_left(name):
            labels = {0: "The worker's last error"}
        else:
            players = next((each.players for each in self._workers if each.name == name), [])
            ordered = sorted(players, key=_order_of_trouble)
            labels = {player.number: _describe_player(player) for player in ordered}
        await self._show_logs(printable(name), labels, read_log)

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
        with self._dialog, card(title, "This is the end of the player's logs.") as element:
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

    def _draw_ended(self, has_crashed: Mapping[int, bool] | None) -> None:
        """Offer the stored logs of an ended run. `has_crashed` has a key for each player."""
        if has_crashed is None:
            return
        labels = {}
        for number in sorted(has_crashed, key=lambda number: not has_crashed[number]):
            label = f"Player {number}"
            labels[number] = f"{label}: has crashed" if has_crashed[number] else label
        with card():
            widgets.empty_state("dns", "No workers", "Workers are listed while the run is live.")
            if labels:
                show = partial(self._show_logs, self.source.name, labels, self.source.stored_log)
                button("Read the players' logs", "article", show).classes("centered")


def _searchable_text(row: Mapping[str, Any]) -> str:
    return f"{row['name']} {row['host']} {row['build']} {row['trouble']}".casefold()


def _describe_machines(workers: Sequence[WorkerStats]) -> list[dict[str, Any]]:
    by_host: dict[str, list[WorkerStats]] = {}
    for worker in workers:
        by_host.setdefault(worker.host, []).append(worker)
    return [
        {"key": host, "host": printable(host), "workers": len(hosted)} | _totals(hosted)
        for host, hosted in by_host.items()
    ]


def _describe_player(player: PlayerStats) -> str:
    state = "connected" if player.connected else "not connected"
    return (
        f"Player {player.number}: {state}, {player.steps_per_s:,.0f} steps/s, "
        f"{player.restarts} restart(s)"
    )


def _order_of_trouble(player: PlayerStats) -> tuple[bool, int, bool]:
    """Sort silent players first, then players that have crashed, then absent players."""
    return player.silent_s < SILENT_PLAYER_S, -player.restarts, player.connected


def _describe_failed(trouble: WorkerTrouble) -> dict[str, Any]:
    return {
        "key": f"left {trouble.worker}",
        "name": trouble.worker,
        "host": printable(trouble.host),
        "trouble": f"Has left: {printable(trouble.reason)}",
        **dict.fromkeys(("players", "rate", "reward", "build", "lag", "restarts"), formats.MISSING),
    }


def _list_troubles(worker: WorkerStats, usual_build: str, stuck_reason: str) -> Iterator[str]:
    if stuck_reason:
        yield stuck_reason
    if absent := sum(not player.connected for player in worker.players):
        yield f"{absent} player(s) not connected."
    if worker.build and worker.build != usual_build:
        yield "This worker's build is unlike the others."
    if worker.last_error:
        yield f"Last error: {printable(worker.last_error)}"


def _describe(worker: WorkerStats, index: int, usual_build: str, stuck: str) -> dict[str, Any]:
    rewards = [reward for _, reward in sorted(worker.mean_rewards.items())]
    return _totals([worker]) | {
        "key": index,
        "name": worker.name,
        "host": printable(worker.host),
        "trouble": " ".join(_list_troubles(worker, usual_build, stuck)),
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
