"""The loop that starts trials, and tells the study how they do.

Threads: each running trial has a thread, which only posts events. The calling thread handles the
events, and alone uses the study.
"""

import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import NamedTuple, Protocol

from corral.runtime.signals import StopRequest
from corral.tuning.descriptions import describe_state, describe_values
from corral.tuning.planning import TrialPlanner
from corral.tuning.records import Measurement, TrialRecord
from corral.tuning.study import Study
from corral.tuning.trial import TrialJob
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_SIGNAL_POLL_S = 0.2


class Runner(Protocol):
    """A place where trials run."""

    def capacity(self) -> int:
        """Return how many trials may run at once, which changes as a cluster's nodes do."""

    def run(self, job: TrialJob, stop: Event) -> Iterator[Measurement]:
        """Train a trial, as `trial.train` does. Once `stop` is set, save the trial and return."""


class _Exit(NamedTuple):
    """A trial's last event."""

    error: str | None


@dataclass
class _RunningTrial:
    thread: Thread
    stop: Event
    has_result: bool = False  # A pruned trial has its result, and runs on until it has saved.


class Scheduler:
    """Keeps a runner busy with a study's unfinished trials, and then with new trials."""

    def __init__(self, study: Study, planner: TrialPlanner, runner: Runner) -> None:
        self._study = study
        self._planner = planner
        self._runner = runner
        self._running: dict[str, _RunningTrial] = {}  # by name
        self._events: SimpleQueue[tuple[str, Measurement | _Exit]] = SimpleQueue()

    def run(self, count: int, stop: StopRequest) -> None:
        """Run `count` trials. After a signal, save the running trials and leave them unfinished."""
        unfinished = self._study.record().in_state("unfinished")
        started = 0
        try:
            while stop.received is None and (started < count or self._running):
                if started < count and len(self._running) < self._runner.capacity():
                    self._start(unfinished.pop(0) if unfinished else self._study.ask())
                    started += 1
                else:
                    self._handle_next_event(stop)
            if self._running:
                log.info("Saving and stopping the trials.")
                self._request_stops()
            while self._running:
                self._handle_next_event(stop)
        finally:
            self._request_stops()
            for trial in self._running.values():
                trial.thread.join()

    def _start(self, trial: TrialRecord) -> None:
        log.info("%s begins, with %s.", trial.name, describe_values(trial))
        job = self._planner.job_for(trial)
        stop = Event()
        thread = Thread(target=self._follow, args=(trial.name, job, stop), name=trial.name)
        thread.start()
        self._running[trial.name] = _RunningTrial(thread, stop)

    def _follow(self, name: str, job: TrialJob, stop: Event) -> None:
        error = None
        try:
            for measurement in self._runner.run(job, stop):
                self._events.put((name, measurement))
        except (CorralError, OSError) as failure:
            error = str(failure)
        except Exception:
            error = traceback.format_exc()
        self._events.put((name, _Exit(error)))

    def _request_stops(self) -> None:
        for trial in self._running.values():
            trial.stop.set()

    def _handle_next_event(self, stop: StopRequest) -> None:
        try:
            name, event = self._events.get(timeout=_SIGNAL_POLL_S)
        except Empty:
            return
        if isinstance(event, Measurement):
            self._on_measurement(name, event)
        else:
            self._on_exit(name, event.error, is_stopping=stop.received is not None)

    def _on_measurement(self, name: str, measurement: Measurement) -> None:
        trial = self._running[name]
        if trial.has_result:
            return
        trial.has_result = self._study.report(name, measurement)
        if trial.has_result:
            trial.stop.set()
            state = describe_state(self._study.trial(name))
            if self._planner.ranks_by_games:
                log.info("%s: %s.", name, state)
            else:
                goal = self._planner.goal
                figure = goal.sign * measurement.score if goal else measurement.score
                log.info(
                    "%s: %s, with a %s of %.4g.",
                    name,
                    state,
                    goal.stat if goal else "score",
                    figure,
                )

    def _on_exit(self, name: str, error: str | None, *, is_stopping: bool) -> None:
        trial = self._running.pop(name)
        trial.thread.join()
        if error is None:
            return
        if trial.has_result or is_stopping:
            # A job scheduler signals every process, and a trial that it ended should still resume.
            log.warning("%s did not stop cleanly: %s", name, error)
        else:
            log.warning("%s has failed: %s", name, error)
            self._study.fail(name, error)
