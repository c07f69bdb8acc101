"""An update's rows in the order in which a network with memory must read them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainer_service.compute.batch import upload
from trainer_service.core.arrays import positions_in_segments
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.memory import Memory, NoMemory


class PackedEpisodes:
    """A timeline is one episode's share of an update: its decisions, then the last one's outcome.

    Most rows are both one step's outcome and the next one's decision, and are listed once.

    Attributes:
        rows: Into the table: every timeline's first row, then every second row, and so on.
        going_on: How many timelines have a first row, a second row, and so on.
        episodes: Whose timelines they are, the longest first.
        decision: [N] Into `rows`, for each step.
        outcome: [N] Likewise.
        last: Into `rows`, for each timeline.
        open_episodes: Those that will bring more steps, whether or not they brought any now.
    """

    def __init__(
        self, trajectories: Trajectories, device: torch.device, rows_per_pass: int
    ) -> None:
        """Work the order out on the host.

        Args:
            trajectories: The update's steps.
            device: Where the indices go.
            rows_per_pass: How many rows `encode` takes at once.
        """
        first_steps = np.flatnonzero(np.diff(trajectories.episode, prepend=-1))
        steps = np.diff(first_steps, append=len(trajectories))
        lengths = steps + 1

        # First timeline after timeline, and then sorted by time.
        decision = np.arange(len(trajectories)) + np.repeat(np.arange(len(steps)), steps)
        rows = np.empty(lengths.sum(), np.int64)
        rows[decision], rows[decision + 1] = trajectories.decision, trajectories.outcome
        time = positions_in_segments(lengths)
        by_time = np.lexsort((-np.repeat(lengths, lengths), time))
        place = np.argsort(by_time)
        longest_first = np.argsort(-lengths, kind="stable")

        self.rows = upload(rows[by_time], device)
        self.going_on: list[int] = np.bincount(time).tolist()
        self.episodes: list[int] = trajectories.episode[first_steps[longest_first]].tolist()
        self.decision = upload(place[decision], device)
        self.outcome = upload(place[decision + 1], device)
        self.last = upload(place[np.cumsum(lengths) - 1][longest_first], device)
        self.open_episodes, self._rows_per_pass = trajectories.open_episodes, rows_per_pass

    def encode(self, network: Callable[[Tensor], Tensor]) -> Tensor:
        """Compute something for each of `rows`, a few at a time.

        Args:
            network: Takes indices into the table.
        """
        return torch.cat([network(rows) for rows in self.rows.split(self._rows_per_pass)])


class CriticMemory:
    """The critic's memory of each open episode, which no worker keeps, between updates."""

    def __init__(self, size: int, device: torch.device) -> None:
        """Start with no episodes.

        Args:
            size: M.
            device: The learner's.
        """
        self._blank = torch.zeros(size, device=device)
        self._by_episode: dict[int, Tensor] = {}

    def replay(
        self, lstm: Memory | NoMemory, encoded: Tensor, packed: PackedEpisodes
    ) -> tuple[Tensor, Tensor]:
        """Go on through each episode. Its last row here is its first next time.

        Args:
            lstm: The critic's.
            encoded: [rows, H] for the rows of the timelines.
            packed: This update's.

        Returns:
            Each row's features, and the memory before each step, [N, M].
        """
        start = torch.stack([self._by_episode.get(e, self._blank) for e in packed.episodes])
        features, memory = lstm.replay(encoded, start, packed.going_on)
        # NaN would outlive the rollback of the update that made it, and spoil the next.
        last = memory.index_select(0, packed.last).nan_to_num()
        known = self._by_episode | dict(zip(packed.episodes, last, strict=True))
        self._by_episode = {e: kept for e, kept in known.items() if e in packed.open_episodes}
        return features, memory[packed.decision]
