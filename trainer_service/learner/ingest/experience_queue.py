"""Back-pressure between the workers and one behaviour's buffer, and the broadcast of weights."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from trainer_service.buffers.rollout_buffer import INVALID_VALUE, RolloutBuffer
from trainer_service.core.protocol import Assignment, Delivery, LearnerMessage, Weights
from trainer_service.core.stats.run_stats import Ledger
from trainer_service.core.trajectories import Trajectories
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.ledger import StepLedger
from trainer_service.learner.ingest.pacing import Pacer, send_interval_s
from trainer_service.runs.metadata import StepCounts


class AdmittedDelivery(NamedTuple):
    """A delivery that has left the queue."""

    connection: Connection
    delivery: Delivery
    step: int  # the behaviour's, after this delivery
    counts_as_steps: bool  # False for opponents, and after training has ended


class ExperienceQueue:
    """Holds deliveries in order until the buffer has room, and keeps the ledger.

    A worker may run only a window of steps ahead of the acknowledgements. So holding a delivery
    slows its worker down, and nothing has to be dropped.

    The queue admits by itself. When any of its methods returns, every delivery that fits is in the
    buffer, has been passed to `on_admitted`, and is acknowledged unless lockstep forbids that.
    """

    def __init__(
        self,
        behavior: str,
        max_steps: int,
        buffer: RolloutBuffer,
        start: StepCounts,
        assignment: Assignment,
        weights: Weights,
        pacer: Pacer,
        *,
        lockstep: bool,
        inference: bool,
        on_admitted: Callable[[AdmittedDelivery], None],
        on_change: Callable[[], None],
    ) -> None:
        """Start with no workers.

        Args:
            assignment: Describes the policy. The fields that pace a worker are set here.
            lockstep: Make every worker wait during an update (`--policy-lag 0`).
            inference: Count steps without end, and train on none.
            on_admitted: Gets each delivery before it is acknowledged, so that a lesson or a lineup
                that the delivery brings about reaches the worker first.
            on_change: Called whenever `step`, `is_training` or `is_update_due` may have changed.
        """
        self._behavior = behavior
        self._max_steps = max_steps
        self._buffer = buffer
        self._lockstep = lockstep
        self._inference = inference
        self._assignment = assignment
        self._weights = weights
        self._pacer = pacer
        self._on_admitted = on_admitted
        self._on_change = on_change
        self._admitted: dict[Connection, int] = {}  # fragments, for each subscribed worker
        self._unacknowledged: set[Connection] = set()
        self._waiting: deque[tuple[Connection, Delivery | None]] = deque()  # None: stream ended
        self.is_updating = False
        self._is_closed = False
        self._is_admitting = False
        self._ledger = StepLedger(start)
        self._waiting_steps = 0
        self._update_steps = 0

    @property
    def step(self) -> int:
        return self._ledger.step

    @property
    def is_training(self) -> bool:
        return not self._inference and self.step < self._max_steps

    @property
    def has_workers(self) -> bool:
        return bool(self._admitted)

    @property
    def is_update_due(self) -> bool:
        return self._buffer.is_due

    @property
    def interim_weights_due_s(self) -> float:
        """When the running update should next broadcast its weights, on the pacer's clock."""
        return self._pacer.interim_due_s if self.is_training and not self._lockstep else math.inf

    def ledger(self) -> Ledger:
        buffered = self._waiting_steps + self._buffer.buffered + self._update_steps
        return self._ledger.totals(buffered)

    def counts(self) -> StepCounts:
        return StepCounts(self.step, self.ledger(), dict(self._ledger.decisions_by_worker))

    def subscribe(self, connection: Connection) -> None:
        """Send a worker its assignment and the weights. A newer stream replaces an older one."""
        worker = connection.hello.instance
        other_streams = [each for each in self._admitted if each.hello.instance == worker]
        for other in other_streams:
            if other.number >= connection.number:
                return
            self.unsubscribe(other)
        self._ledger.reconcile(worker, connection.hello.decisions.get(self._behavior, 0))
        self._admitted[connection] = 0
        self._send_assignments()
        connection.send(LearnerMessage(weights={self._behavior: self._weights}))

    def unsubscribe(self, connection: Connection) -> None:
        """Forget a worker. Its trajectories are cut after its last queued delivery."""
        if self._admitted.pop(connection, None) is not None:
            self._send_assignments()
            self._enqueue(connection, None)

    def deliver(self, connection: Connection, delivery: Delivery) -> None:
        if connection not in self._admitted:
            return  # The worker has a newer stream, and these steps are already written off.
        opposing = sum(delivery.opponent_decisions.values())
        decisions = delivery.decisions + delivery.invalid_decisions + opposing
        self._ledger.add_decisions(connection.hello.instance, decisions)
        self._ledger.not_training += opposing
        self._ledger.discarded[INVALID_VALUE] += delivery.invalid_decisions
        self._waiting_steps += delivery.decisions
        self._enqueue(connection, delivery)

    def begin_update(self) -> Trajectories:
        """Take the steps that are ready, which makes room for the deliveries that wait."""
        trajectories = self._buffer.pop_trajectories()
        self.is_updating = True
        self._update_steps = len(trajectories)
        window_steps = self._window_steps
        self._pacer.begin_update()
        if self._window_steps != window_steps:
            self._send_assignments()
        self._admit_waiting()
        return trajectories

    def broadcast_interim_weights(self, weights: Weights) -> None:
        self._pacer.record_interim_weights()
        self._broadcast_weights(weights)

    def finish_update(self, weights: Weights, *, was_rolled_back: bool = False) -> None:
        """Book the update's steps. After a rollback, the old weights replace any interim ones."""
        if was_rolled_back:
            self._ledger.discarded["rolled_back"] += self._update_steps
        else:
            self._ledger.trained += self._update_steps
        self.is_updating = False
        self._update_steps = 0
        self._pacer.end_update()
        self._broadcast_weights(weights)

    def set_max_steps(self, max_steps: int) -> None:
        """Move the end of training, unless training has already ended."""
        if self.is_training:
            self._max_steps = max_steps
            self._apply_limits()

    def resize(self, buffer_size: int) -> None:
        """Change how many steps make an update, and with it the workers' windows."""
        if buffer_size != self._buffer.size:
            self._buffer.size = buffer_size
            self._apply_limits()

    def close(self) -> None:
        """Admit no more steps. Steps that still arrive count as buffered."""
        self._is_closed = True

    @property
    def _window_steps(self) -> int:
        share = self._pacer.window_share(workers=len(self._admitted))
        return max(self._buffer.window_steps, int(share * self._buffer.size))

    def _enqueue(self, connection: Connection, delivery: Delivery | None) -> None:
        self._waiting.append((connection, delivery))
        self._admit_waiting()

    def _apply_limits(self) -> None:
        self._send_assignments()
        self._admit_waiting()

    def _broadcast_weights(self, weights: Weights) -> None:
        self._weights = weights
        for connection in self._admitted:
            connection.send(LearnerMessage(weights={self._behavior: weights}))
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        """Move the oldest deliveries into the buffer for as long as it has room."""
        if self._is_admitting:
            return  # `on_admitted` has changed the queue, and the loop below will see the change.
        self._is_admitting = True
        try:
            while self._waiting and self._has_room():
                connection, delivery = self._waiting.popleft()
                if delivery is not None:
                    self._on_admitted(self._admit(connection, delivery))
                elif self.is_training:
                    cut_steps = self._buffer.end_stream(connection.number)
                    self._ledger.discarded["worker_left"] += cut_steps
        finally:
            self._is_admitting = False
        if self._buffer.is_due:
            self._pacer.record_buffer_full()
        self._acknowledge()
        self._on_change()

    def _acknowledge(self) -> None:
        """Let the workers of the admitted fragments go on. Lockstep waits for the new weights."""
        if self._lockstep and self._is_blocked():
            return
        for connection in self._unacknowledged & self._admitted.keys():
            count = {self._behavior: self._admitted[connection]}
            connection.send(LearnerMessage(acknowledged=count))
        self._unacknowledged.clear()

    def _has_room(self) -> bool:
        if not self.is_training:
            return True  # The steps are only counted.
        return not (self._is_closed or self._is_blocked())

    def _is_blocked(self) -> bool:
        holds_workers = self.is_updating and (self._lockstep or self._pacer.holds_workers)
        return self._buffer.is_due or holds_workers

    def _admit(self, connection: Connection, delivery: Delivery) -> AdmittedDelivery:
        self._waiting_steps -= delivery.decisions
        fragment = delivery.fragment if self.is_training else None
        if fragment is None:
            self._ledger.not_training += delivery.decisions
        else:
            self._ledger.discarded.update(self._buffer.add(connection.number, fragment))
            if connection in self._admitted:
                self._admitted[connection] += 1
                self._unacknowledged.add(connection)
        counts_as_steps = fragment is not None or self._inference
        if counts_as_steps:
            self._ledger.step += delivery.decisions
        if fragment is not None and not self.is_training:
            self._send_assignments()
        return AdmittedDelivery(connection, delivery, self.step, counts_as_steps)

    def _send_assignments(self) -> None:
        """Divide the window among the workers, and tell them whether to keep sending fragments."""
        assignment = self._assignment._replace(
            training=self.is_training,
            window_steps=self._window_steps // max(1, len(self._admitted)),
            send_interval_s=send_interval_s(workers=len(self._admitted)),
        )
        for connection in self._admitted:
            connection.send(LearnerMessage(assignments={self._behavior: assignment}))
