"""One behaviour's ledger, kept true across broken streams and resumes."""

from collections import Counter

from trainer_service.core.run_stats import Ledger
from trainer_service.storage.metadata import StepCounts

_REMEMBERED_WORKERS = 4096


class StepLedger:
    """The counts behind `StepCounts`, which the intake changes under its lock."""

    def __init__(self, start: StepCounts) -> None:
        """Open the books.

        Args:
            start: From a checkpoint, whose buffered steps are gone.
        """
        self.step, self._is_resumed = start.step, start != StepCounts()
        self.trained, self.not_training = start.ledger.trained, start.ledger.not_training
        self.discarded = Counter(start.ledger.discarded)
        self.discarded["not_in_checkpoint"] += start.ledger.buffered
        self._decisions, self._heard = start.ledger.decisions, dict(start.heard)
        self._met: set[str] = set()

    def hear(self, worker: str, decisions: int) -> None:
        """Count decisions, which the caller must then account for.

        Args:
            worker: Its instance.
            decisions: How many more it has made.
        """
        self._decisions += decisions
        self._heard[worker] = self._heard.pop(worker, 0) + decisions  # The newest comes last.
        if len(self._heard) > _REMEMBERED_WORKERS:
            del self._heard[oldest := next(iter(self._heard))]
            self._met.discard(oldest)

    def catch_up(self, worker: str, decisions: int) -> None:
        """Write off what a worker made and we never got, or got after our checkpoint.

        Args:
            worker: Its instance.
            decisions: All that it had made when its stream opened.
        """
        if worker not in self._met and not self._is_resumed:
            self._heard[worker] = decisions  # Any that it has were made for an earlier run.
        missing = max(0, decisions - self._heard.get(worker, 0))
        self.discarded["link_lost" if worker in self._met else "not_in_checkpoint"] += missing
        self._met.add(worker)
        self.hear(worker, missing)

    def progress(self, buffered: int) -> StepCounts:
        """Copy the counts.

        Args:
            buffered: How many decisions are waiting or in the running update.
        """
        discarded = dict(+self.discarded)
        ledger = Ledger(self._decisions, self.trained, buffered, self.not_training, discarded)
        return StepCounts(self.step, ledger, dict(self._heard))
