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
    """An update's episodes, laid out time-major and longest first, like torch's `PackedSequence`.

    An episode contributes its decision rows in this update, and then the last step's outcome row.
    A row that is both one step's outcome and the next step's decision is listed once.

    Attributes:
        rows: Indices into the table: every episode's first row, then every second row, and so on.
        batch_sizes: How many episodes have a first row, a second row, and so on.
        episodes: The episodes' ids, longest first.
        decision: [N] The index in `rows` of each step's decision.
        outcome: [N] The index in `rows` of each step's outcome.
        last: The index in `rows` of each episode's last row.
        open_episodes: The ids of all episodes that will continue, even if absent from this update.
    """

    def __init__(
        self, trajectories: Trajectories, device: torch.device, rows_per_pass: int
    ) -> None:
        first_steps = np.flatnonzero(np.diff(trajectories.episode, prepend=-1))
        steps = np.diff(first_steps, append=len(trajectories))
        lengths = steps + 1

        # Lay the rows out episode by episode, and then sort them by time.
        decision = np.arange(len(trajectories)) + np.repeat(np.arange(len(steps)), steps)
        rows = np.empty(lengths.sum(), np.int64)
        rows[decision] = trajectories.decision
        rows[decision + 1] = trajectories.outcome
        time = positions_in_segments(lengths)
        by_time = np.lexsort((-np.repeat(lengths, lengths), time))
        packed_index = np.argsort(by_time)
        longest_first = np.argsort(-lengths, kind="stable")

        self.rows = upload(rows[by_time], device)
        self.batch_sizes: list[int] = np.bincount(time).tolist()
        self.episodes: list[int] = trajectories.episode[first_steps[longest_first]].tolist()
        self.decision = upload(packed_index[decision], device)
        self.outcome = upload(packed_index[decision + 1], device)
        self.last = upload(packed_index[np.cumsum(lengths) - 1][longest_first], device)
        self.open_episodes = trajectories.open_episodes
        self._rows_per_pass = rows_per_pass

    def encode(self, network: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function of table indices to `rows`, `rows_per_pass` at a time to save memory."""
        return torch.cat([network(rows) for rows in self.rows.split(self._rows_per_pass)])


class CriticMemory:
    """Keeps the critic's LSTM state for each open episode between updates, since workers do not."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._zeros = torch.zeros(size, device=device)
        self._by_episode: dict[int, Tensor] = {}

    def unroll(
        self, lstm: Memory | NoMemory, encoded: Tensor, packed: PackedEpisodes
    ) -> tuple[Tensor, Tensor]:
        """Continue each episode from its stored state. Its last row here is its first next time.

        Args:
            encoded: [rows, H] in the order of `packed.rows`.

        Returns:
            Each row's features, and the memory before each step, [N, M].
        """
        initial = torch.stack([self._by_episode.get(e, self._zeros) for e in packed.episodes])
        features, memory = lstm.unroll_packed(encoded, initial, packed.batch_sizes)
        # A stored NaN would survive the rollback of its update, and spoil the next update.
        last = memory.index_select(0, packed.last).nan_to_num()
        by_episode = self._by_episode | dict(zip(packed.episodes, last, strict=True))
        self._by_episode = {
            e: state for e, state in by_episode.items() if e in packed.open_episodes
        }
        return features, memory[packed.decision]
