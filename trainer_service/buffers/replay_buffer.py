"""The experience of an off-policy algorithm: a ring of rows, from which steps are drawn again."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import SACSettings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Array, Ints, positions_in_segments
from trainer_service.core.errors import CorralError
from trainer_service.core.files import writing_atomically
from trainer_service.core.fragment import Fragment, check_fragment
from trainer_service.core.trajectories import Trajectories

log = logging.getLogger(__name__)

_ROWS_PER_COPY = 4096  # so that loading a whole ring makes no third copy of it
_GAP, _BEGINS = "gap", "begins_sequence"


class ReplayBuffer:
    """Stores steps, and samples as many minibatches as `steps_per_update` asks for.

    The ring has `Fragment`'s columns and two more. `gap` says how many rows later a decision's
    outcome lies, or is 0 while it has none, so that no observation is stored twice. Rows are
    numbered from the first that was ever added.
    """

    def __init__(self, settings: BehaviorSettings, shop: Workshop) -> None:
        """Reserve the ring, which takes up memory only as it fills.

        Args:
            settings: With `trainer_type: sac`.
            shop: Gives the behaviour and the randomness.

        Raises:
            CorralError: The machine cannot hold it.
        """
        assert isinstance(settings.hyperparameters, SACSettings)
        self._settings = own = settings.hyperparameters
        self._spec, self._rng = shop.spec, shop.rng("replay")
        self._length = settings.network_settings.sequence_length
        self._capacity = rows = max(own.buffer_size, 2 * own.batch_size)
        try:
            self._ring = Fragment.zeros(rows, shop.spec, settings.policy.memory_size).columns()
            self._ring |= {_GAP: np.zeros(rows, np.int64), _BEGINS: np.zeros(rows, bool)}
        except (MemoryError, ValueError):
            gigabytes = rows * sum(sensor.nbytes for sensor in shop.spec.observations) / 1e9
            raise CorralError(
                f"The replay buffer of {shop.spec.name!r} needs over {gigabytes:,.0f} GB, which "
                "this machine lacks. Lower its buffer_size."
            ) from None
        self._end = self._steps = self._gradient_steps = 0
        self._newest: dict[int, tuple[int, int]] = {}  # by open episode: its row, and its steps

    def add_and_sample(self, fresh: Trajectories) -> Trajectories | None:
        """Store new steps, and return the steps for all the gradient steps that are now due."""
        self._add(fresh)
        owed = self._earned_gradient_steps() - self._gradient_steps
        if owed <= 0 or self._steps < self._settings.batch_size:
            return None
        self._gradient_steps += owed
        return self._sample(owed * self._settings.sequences(self._length))

    def save(self, path: Path) -> None:
        # NumPy's format, with no pickle in it, because safetensors would first copy it all twice.
        if self._settings.save_replay_buffer:
            with writing_atomically(path) as file:
                filled: dict[str, Any] = {
                    n: column[: self._end] for n, column in self._ring.items()
                }
                np.savez(file, oldest_slot=self._oldest % self._capacity, **filled)

    def load(self, path: Path) -> None:
        """Raise `CorralError` if a wanted file is missing, damaged or of another shape."""
        if not path.exists():
            if self._settings.save_replay_buffer:
                raise CorralError("It does not exist.")
            return
        try:
            with np.load(path, allow_pickle=False) as file:
                columns = dict(file)
            oldest_slot = int(columns.pop("oldest_slot"))
        except Exception as error:  # zipfile and NumPy have many kinds.
            raise CorralError(f"It is damaged or unreadable: {error!r}.") from None
        rows = len(columns.get(_GAP, ()))
        wanted = {name: (c.dtype, (rows, *c.shape[1:])) for name, c in self._ring.items()}
        if {name: (c.dtype, c.shape) for name, c in columns.items()} != wanted:
            raise CorralError("Its sensors, actions or memory differ from the behavior's.")
        check_fragment(_as_fragment(columns), self._spec)
        self._append(columns, np.roll(np.arange(rows), -oldest_slot))
        self._steps = int(np.count_nonzero(self._ring[_GAP]))
        self._gradient_steps = max(0, self._earned_gradient_steps())
        log.info("Loaded %d steps to replay from %s.", self._steps, path)

    @property
    def _oldest(self) -> int:
        return max(0, self._end - self._capacity)

    def _earned_gradient_steps(self) -> int:
        own = self._settings
        return int((self._steps - own.buffer_init_steps) // own.steps_per_update)

    def _add(self, fresh: Trajectories) -> None:
        """Append each step's outcome, and its decision unless that came as an earlier outcome."""
        firsts = np.flatnonzero(np.diff(fresh.episode, prepend=-1))
        episodes, lengths = fresh.episode[firsts].tolist(), np.diff(firsts, append=len(fresh))
        known_rows, ages = np.array([self._newest.get(e, (-1, 0)) for e in episodes]).T
        is_known = known_rows >= self._oldest
        is_new = np.zeros(len(fresh), bool)
        is_new[firsts[~is_known]] = True

        outcome = self._end + np.cumsum(1 + is_new) - 1
        decision = outcome - 1
        decision[firsts[is_known]] = known_rows[is_known]
        sources = np.empty(len(fresh) + is_new.sum(), np.int64)
        sources[outcome - self._end] = fresh.outcome
        sources[decision[is_new] - self._end] = fresh.decision[is_new]
        gaps = np.zeros(len(fresh.rows), np.int64)
        self._append(fresh.rows.columns() | {_GAP: gaps, _BEGINS: gaps > 0}, sources)

        age, is_kept = (
            np.repeat(ages, lengths) + positions_in_segments(lengths),
            decision >= self._oldest,
        )
        slots = decision[is_kept] % self._capacity
        self._ring[_GAP][slots] = (outcome - decision)[is_kept]
        self._ring[_BEGINS][slots] = age[is_kept] % self._length == 0
        self._steps += len(fresh)

        ends = zip(outcome[firsts + lengths - 1].tolist(), (ages + lengths).tolist(), strict=True)
        newest = self._newest | dict(zip(episodes, ends, strict=True))
        self._newest = {e: end for e, end in newest.items() if e in fresh.open_episodes}

    def _append(self, table: Mapping[str, Array], sources: Ints) -> None:
        self._end += len(sources)
        sources = sources[-self._capacity :]
        slots = np.arange(self._end - len(sources), self._end) % self._capacity
        for first in range(0, len(sources), _ROWS_PER_COPY):
            part = slice(first, first + _ROWS_PER_COPY)
            for name, column in self._ring.items():
                column[slots[part]] = table[name][sources[part]]

    def _sample(self, sequences: int) -> Trajectories | None:
        """Draw sequences with replacement. One is short if its episode ended, or has yet to."""
        gap, starts = self._ring[_GAP], np.flatnonzero(self._ring[_BEGINS][: self._end])
        if len(starts) == 0:
            return None
        grid: list[Ints] = [self._rng.choice(starts, sequences)]
        for _ in range(self._length):
            grid.append((grid[-1] + gap[grid[-1]]) % self._capacity)
        slots = np.stack(grid, axis=1)  # [sequences, length + 1]
        is_step = gap[slots[:, :-1]] > 0
        lengths = is_step.sum(axis=1)
        rows, places = np.unique(slots, return_inverse=True)
        places = places.reshape(slots.shape)
        return Trajectories(
            _as_fragment(self._ring).select(rows),
            decision=places[:, :-1][is_step],
            outcome=places[:, 1:][is_step],
            is_last=positions_in_segments(lengths) == np.repeat(lengths - 1, lengths),
            episode=np.repeat(np.arange(sequences), lengths),
            open_episodes=frozenset(),
        )


def _as_fragment(columns: Mapping[str, Array]) -> Fragment:
    return Fragment.from_columns({n: c for n, c in columns.items() if n not in (_GAP, _BEGINS)})
