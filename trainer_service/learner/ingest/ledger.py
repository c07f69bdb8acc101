"""Counting where each of one behaviour's decisions went, across broken streams and resumes."""

from collections import Counter

from trainer_service.core.stats.run_stats import Ledger
from trainer_service.runs.metadata import StepCounts

_MAX_REMEMBERED_WORKERS = 4096


class StepLedger:
    """The mutable counts behind `Ledger`. Workers are identified by `Hello.instance`."""

    def __init__(self, start: StepCounts) -> None:
        """Continue from a checkpoint's counts. The steps that it had buffered are lost."""
        self.step = start.step
        self._is_resumed = start != StepCounts()
        self.trained = start.ledger.trained
        self.not_training = start.ledger.not_training
        self.discarded = Counter(start.ledger.discarded)
        self.discarded["not_in_checkpoint"] += start.ledger.buffered
        self.decisions_by_worker = dict(start.decisions_by_worker)
        self._decisions = start.ledger.decisions
        self._seen_workers: set[str] = set()

    def add_decisions(self, worker: str, decisions: int) -> None:
        """Count new decisions. The caller must also book them under one of the totals."""
        by_worker = self.decisions_by_worker
        self._decisions += decisions
        by_worker[worker] = by_worker.pop(worker, 0) + decisions  # The most recent comes last.
        if len(by_worker) > _MAX_REMEMBERED_WORKERS:
            oldest = next(iter(by_worker))
            del by_worker[oldest]
            self._seen_workers.discard(oldest)

    def reconcile(self, worker: str, decisions: int) -> None:
        """Write off the decisions that a worker made but that never reached this ledger.

        Args:
            decisions: The worker's own total when its new stream opened.
        """
        is_known = worker in self._seen_workers
        if not (is_known or self._is_resumed):
            self.decisions_by_worker[worker] = decisions  # The count is from an earlier run.
        missing = max(0, decisions - self.decisions_by_worker.get(worker, 0))
        reason = "link_lost" if is_known else "not_in_checkpoint"
        self.discarded[reason] += missing
        self._seen_workers.add(worker)
        self.add_decisions(worker, missing)

    def totals(self, buffered: int) -> Ledger:
        discarded = {reason: steps for reason, steps in self.discarded.items() if steps > 0}
        return Ledger(self._decisions, self.trained, buffered, self.not_training, discarded)
