"""SAC's replay buffer: a ring of rows, from which steps are sampled."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import SACSettings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Array, Ints, positions_in_segments
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import Fragment, check_fragment
from trainer_service.core.output.files import open_atomically
from trainer_service.core.trajectories import Trajectories

log = logging.getLogger(__name__)

_BYTES_PER_COPY = 8 << 20  # so that loading a ring takes little more memory than the ring
_GAP = "gap"
_BEGINS_SEQUENCE = "begins_sequence"


class ReplayBuffer:
    """Stores steps, and samples as many minibatches as `steps_per_update` asks for.

    The ring has `Fragment`'s columns and two more. `gap` is the number of rows from a decision to
    its outcome, or 0 while there is none, so that no observation is stored twice. `begins_sequence`
    marks where a sampled sequence may start. Row numbers count from the first row ever added, and a
    row's slot in the ring is its number modulo the capacity.
    """

    def __init__(self, settings: BehaviorSettings, shop: Workshop) -> None:
        """Allocate the ring, which takes up physical memory only as it fills.

        Raises:
            CorralError: The machine cannot hold the ring.
        """
        assert isinstance(settings.hyperparameters, SACSettings)
        self._settings = settings.hyperparameters
        self._spec = shop.spec
        self._rng = shop.rng("replay")
        self._sequence_length = settings.network_settings.sequence_length
        self._sampled_length = max(self._sequence_length, self._settings.n_step)
        rows = max(self._settings.buffer_size, 2 * self._settings.batch_size)
        self._capacity = rows
        try:
            self._ring = Fragment.zeros(rows, shop.spec, settings.policy.memory_size).columns()
            self._ring |= {_GAP: np.zeros(rows, np.int64), _BEGINS_SEQUENCE: np.zeros(rows, bool)}
        except (MemoryError, ValueError):
            gigabytes = rows * sum(sensor.nbytes for sensor in shop.spec.observations) / 1e9
            raise CorralError(
                f"The replay buffer of {shop.spec.name!r} needs over {gigabytes:,.0f} GB, which "
                "this machine lacks. Lower its buffer_size."
            ) from None
        row_bytes = sum(column[:1].nbytes for column in self._ring.values())
        self._rows_per_copy = math.ceil(_BYTES_PER_COPY / row_bytes)
        self._end = 0  # the number of the next row
        self._steps = 0
        self._scheduled_from = self._settings.buffer_init_steps  # in stored steps
        self._gradient_steps = 0  # since then
        self._open_episodes: dict[int, tuple[int, int]] = {}  # id: (latest row, steps so far)

    @property
    def is_empty(self) -> bool:
        return self._end == 0

    def update_settings(self, settings: SACSettings) -> None:
        """Apply a new `steps_per_update` to the steps that are still to come."""
        if settings.steps_per_update != self._settings.steps_per_update:
            self._scheduled_from = max(self._scheduled_from, self._steps)
            self._gradient_steps = 0
        self._settings = settings

    def add_demonstrations(self, recorded: Trajectories) -> None:
        """Store steps that are sampled like any others, but make no gradient steps due."""
        self._add(recorded)

    def add_and_sample(self, new: Trajectories) -> Trajectories | None:
        """Store new steps, and return the steps for all the gradient steps that are now due."""
        self._add(new)
        self._steps += len(new)
        count = self._target_gradient_steps() - self._gradient_steps
        if count <= 0 or self._steps < self._settings.batch_size:
            return None
        self._gradient_steps += count
        return self._sample(count * self._settings.sequences_per_minibatch(self._sequence_length))

    def save(self, path: Path) -> None:
        # NumPy's format, without pickle, because safetensors would first copy the ring twice.
        if self._settings.save_replay_buffer:
            with open_atomically(path) as file:
                filled: dict[str, Any] = {
                    name: column[: self._end] for name, column in self._ring.items()
                }
                np.savez(file, oldest_slot=self._oldest % self._capacity, **filled)

    def load(self, path: Path) -> None:
        """Fill the ring from a saved file, if there is one.

        Raises:
            CorralError: The file is damaged, has other columns, or is missing although
                `save_replay_buffer` is set.
        """
        if not path.exists():
            if self._settings.save_replay_buffer:
                raise CorralError("The file does not exist.")
            return
        try:
            with ZipFile(path) as file:
                self._end = self._read_ring(file)
        except Exception as error:  # zipfile and NumPy raise many types.
            self._ring[_GAP][:] = 0
            self._ring[_BEGINS_SEQUENCE][:] = False
            if isinstance(error, CorralError):
                raise
            raise CorralError(f"The file is damaged or unreadable: {error!r}.") from None
        self._steps = int(np.count_nonzero(self._ring[_GAP]))
        self._gradient_steps = max(0, self._target_gradient_steps())
        log.info("Loaded %d steps to replay from %s.", self._steps, path)

    def _read_ring(self, file: ZipFile) -> int:
        """Copy a saved ring into this one, a few rows at a time, and return its number of rows."""
        streams = {name.removesuffix(".npy"): file.open(name) for name in file.namelist()}
        oldest_slot = int(np.lib.format.read_array(streams.pop("oldest_slot"), allow_pickle=False))
        found = {name: _read_header(stream) for name, stream in streams.items()}
        rows = found[_GAP][1][0] if _GAP in found else 0
        expected = {
            name: (column.dtype, (rows, *column.shape[1:])) for name, column in self._ring.items()
        }
        if found != expected:
            raise CorralError("The file's sensors, actions or memory differ from the behavior's.")
        for first in range(0, rows, self._rows_per_copy):
            saved_slots = np.arange(first, min(rows, first + self._rows_per_copy))
            numbers = (saved_slots - oldest_slot) % rows
            part = {
                name: _read_rows(streams[name], len(numbers), column)
                for name, column in self._ring.items()
            }
            check_fragment(_as_fragment(part), self._spec)
            is_kept = numbers >= rows - self._capacity
            for name, column in self._ring.items():
                column[numbers[is_kept] % self._capacity] = part[name][is_kept]
        return rows

    @property
    def _oldest(self) -> int:
        return max(0, self._end - self._capacity)

    def _target_gradient_steps(self) -> int:
        return int((self._steps - self._scheduled_from) // self._settings.steps_per_update)

    def _add(self, new: Trajectories) -> None:
        """Append each step's outcome row, and its decision row unless the ring already has it."""
        firsts = np.flatnonzero(np.diff(new.episode, prepend=-1))
        episodes = new.episode[firsts].tolist()
        lengths = np.diff(firsts, append=len(new))
        known = [self._open_episodes.get(episode, (-1, 0)) for episode in episodes]
        known_rows, prior_steps = np.array(known).T
        is_known = known_rows >= self._oldest
        is_new = np.zeros(len(new), bool)
        is_new[firsts[~is_known]] = True

        outcome = self._end + np.cumsum(1 + is_new) - 1
        decision = outcome - 1
        decision[firsts[is_known]] = known_rows[is_known]
        sources = np.empty(len(new) + is_new.sum(), np.int64)
        sources[outcome - self._end] = new.outcome
        sources[decision[is_new] - self._end] = new.decision[is_new]
        gaps = np.zeros(len(new.rows), np.int64)
        self._append(new.rows.columns() | {_GAP: gaps, _BEGINS_SEQUENCE: gaps > 0}, sources)

        step_in_episode = np.repeat(prior_steps, lengths) + positions_in_segments(lengths)
        is_kept = decision >= self._oldest
        slots = decision[is_kept] % self._capacity
        self._ring[_GAP][slots] = (outcome - decision)[is_kept]
        self._ring[_BEGINS_SEQUENCE][slots] = step_in_episode[is_kept] % self._sequence_length == 0

        latest_rows = outcome[firsts + lengths - 1].tolist()
        steps_so_far = (prior_steps + lengths).tolist()
        ends = zip(latest_rows, steps_so_far, strict=True)
        by_episode = self._open_episodes | dict(zip(episodes, ends, strict=True))
        self._open_episodes = {e: end for e, end in by_episode.items() if e in new.open_episodes}

    def _append(self, table: Mapping[str, Array], sources: Ints) -> None:
        self._end += len(sources)
        sources = sources[-self._capacity :]
        slots = np.arange(self._end - len(sources), self._end) % self._capacity
        for name, column in self._ring.items():
            column[slots] = table[name][sources]

    def _sample(self, sequences: int) -> Trajectories | None:
        """Sample sequences with replacement, or return None if the ring has none yet.

        Without memory, a sequence is the `n_step` steps of one return. A sequence stops early at
        its episode's last row.
        """
        gap = self._ring[_GAP]
        begins = self._ring[_BEGINS_SEQUENCE][: self._end]
        # Drawing slots and keeping those that begin a sequence spares a scan of the whole ring.
        drawn = self._rng.integers(len(begins), size=4 * sequences * self._sequence_length)
        starts = drawn[begins[drawn]][:sequences]
        if len(starts) < sequences:
            if not begins.any():
                return None
            starts = self._rng.choice(np.flatnonzero(begins), sequences)
        grid: list[Ints] = [starts]
        for _ in range(self._sampled_length):
            grid.append((grid[-1] + gap[grid[-1]]) % self._capacity)
        slots = np.stack(grid, axis=1)  # [sequences, length + 1]
        is_step = gap[slots[:, :-1]] > 0
        lengths = is_step.sum(axis=1)
        rows, row_indices = np.unique(slots, return_inverse=True)
        row_indices = row_indices.reshape(slots.shape)
        return Trajectories(
            _as_fragment(self._ring).select(rows),
            decision=row_indices[:, :-1][is_step],
            outcome=row_indices[:, 1:][is_step],
            is_last=positions_in_segments(lengths) == np.repeat(lengths - 1, lengths),
            episode=np.repeat(np.arange(sequences), lengths),
            open_episodes=frozenset(),
        )


def _read_header(stream: IO[bytes]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    return dtype, shape


def _read_rows(stream: IO[bytes], rows: int, like: Array) -> Array:
    shape = rows, *like.shape[1:]
    return np.frombuffer(stream.read(math.prod(shape) * like.itemsize), like.dtype).reshape(shape)


def _as_fragment(columns: Mapping[str, Array]) -> Fragment:
    return Fragment.from_columns(
        {name: column for name, column in columns.items() if name not in (_GAP, _BEGINS_SEQUENCE)}
    )
