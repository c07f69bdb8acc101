"""The gate between the workers' streams and one behaviour's trainer."""

import threading
from collections import deque
from collections.abc import Callable

from trainer_service.buffers.rollout_buffer import INVALID_VALUE, RolloutBuffer
from trainer_service.core.protocol import Assignment, Delivery, LearnerMessage, Weights
from trainer_service.core.trajectories import Trajectories
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.ledger import StepLedger
from trainer_service.learner.ingest.pacing import Pacer
from trainer_service.storage.metadata import StepCounts


class ExperienceQueue:
    """Takes fragments while there is room, parks the rest in order, and keeps the ledger.

    A worker may run only a window ahead of the acknowledgements, so declining is what slows it
    down, and nothing has to be dropped. Streams call in from their own threads.
    """

    def __init__(
        self,
        behavior: str,
        max_steps: int,
        experience: RolloutBuffer,
        start: StepCounts,
        assignment: Assignment,
        weights: Weights,
        pacer: Pacer,
        *,
        lockstep: bool,
        inference: bool,
        on_delivery: Callable[[Connection, Delivery, int, bool], None],
    ) -> None:
        """Open the gate.

        Args:
            behavior: Its name.
            max_steps: Where training ends.
            experience: Where fragments go.
            start: From a checkpoint, whose buffered steps are gone.
            assignment: Describes the policy to the workers. Its other fields are set here.
            weights: The policy's first.
            pacer: Says when, during an update, to hold the workers and to send them drafts.
            lockstep: Hold every worker still during an update (`--policy-lag 0`).
            inference: Count steps for ever, and train on none.
            on_delivery: Told of each delivery before it is acknowledged, with the step after it
                and whether it counted towards that.
        """
        self._behavior, self._max_steps, self._experience = behavior, max_steps, experience
        self._lockstep, self._inference, self._on_delivery = lockstep, inference, on_delivery
        self._assignment, self._weights, self._pacer = assignment, weights, pacer
        self._changed = threading.Condition()
        self._taken: dict[Connection, int] = {}  # how many fragments, for each subscriber
        self._unacknowledged: set[Connection] = set()
        self._parked: deque[tuple[Connection, Delivery | None]] = deque()  # None: the stream ended
        self._is_updating = self._is_closed = False

        self._books = StepLedger(start)
        self._parked_steps = self._drawn_steps = self._wake_step = 0

    @property
    def is_training(self) -> bool:
        """Whether steps are still wanted."""
        return not self._inference and self._books.step < self._max_steps

    @property
    def is_closed(self) -> bool:
        """Whether the run is stopping."""
        return self._is_closed

    @property
    def is_updating(self) -> bool:
        """Whether an update is running."""
        return self._is_updating

    @property
    def is_holding(self) -> bool:
        """Whether the workers must wait for the running update."""
        return self._is_updating and self._is_busy()

    @property
    def wants_draft(self) -> bool:
        """Whether the workers could use the weights of the running update as they are now."""
        return not self._lockstep and self.is_training and self._pacer.is_draft_due

    def progress(self) -> StepCounts:
        """Return the step and the ledger, as of one instant."""
        with self._changed:
            buffered = self._parked_steps + self._experience.buffered + self._drawn_steps
            return self._books.progress(buffered)

    def subscribe(self, connection: Connection) -> None:
        """Send a worker its assignment and the weights, now and whenever they change.

        Args:
            connection: One that has announced the behaviour. It replaces its worker's earlier one.
        """
        worker = connection.hello.instance
        with self._changed:
            for other in [each for each in self._taken if each.hello.instance == worker]:
                if other.number >= connection.number:
                    return
                self.unsubscribe(other)
            self._books.catch_up(worker, connection.hello.decisions.get(self._behavior, 0))
            self._taken[connection] = 0
            self._assign()
            connection.post(LearnerMessage(weights={self._behavior: self._weights}))

    def unsubscribe(self, connection: Connection) -> None:
        """Forget a worker, and cut its trajectories after the last of its fragments.

        Args:
            connection: One whose stream has ended.
        """
        with self._changed:
            if self._taken.pop(connection, None) is not None:
                self._parked.append((connection, None))
                self._assign()
                self._admit()

    def deliver(self, connection: Connection, delivery: Delivery) -> None:
        """Take a delivery, or park it. This never waits for an update.

        Args:
            connection: Where it came from.
            delivery: Of this behaviour.
        """
        with self._changed:
            if connection not in self._taken:
                return  # Its worker has a newer stream, and this has been written off.
            opposing = sum(delivery.opponent_decisions.values())
            self._books.hear(
                connection.hello.instance,
                delivery.decisions + delivery.invalid_decisions + opposing,
            )
            self._books.not_training += opposing
            self._books.discarded[INVALID_VALUE] += delivery.invalid_decisions
            self._parked_steps += delivery.decisions
            self._parked.append((connection, delivery))
            self._admit()

    def next_update(self, or_step: int, timeout_s: float | None = None) -> Trajectories | None:
        """Wait until an update is due, and begin it.

        Args:
            or_step: Stop waiting at this step.
            timeout_s: Or after this long.

        Returns:
            The update's steps, or None if the wait ended otherwise or training is over.
        """
        with self._changed:
            self._wake_step = or_step
            self._changed.wait_for(
                lambda: (
                    self._experience.is_due
                    or self._books.step >= or_step
                    or not self.is_training
                    or self._is_closed
                ),
                timeout_s,
            )
            if self._is_closed or not self._experience.is_due:
                return None
            trajectories = self._experience.pop_trajectories()
            self._is_updating, self._drawn_steps = True, len(trajectories)
            self._pacer.begin_update()
            self._admit()
            return trajectories

    def share_draft(self, weights: Weights) -> None:
        """Publish the weights of an unfinished update, and let the workers go on.

        Args:
            weights: Under the version that the update began with.
        """
        with self._changed:
            self._pacer.note_draft()
            self._publish(weights)

    def finish_update(self, weights: Weights, *, rolled_back: bool = False) -> None:
        """Account for the update's steps, and publish its result.

        Args:
            weights: The new policy, or the old one again, which replaces any draft.
            rolled_back: Whether it is the old one.
        """
        with self._changed:
            if rolled_back:
                self._books.discarded["rolled_back"] += self._drawn_steps
            else:
                self._books.trained += self._drawn_steps
            self._is_updating, self._drawn_steps = False, 0
            self._pacer.end_update()
            self._publish(weights)

    def set_max_steps(self, max_steps: int) -> None:
        """Move the end of training, unless that has come.

        Args:
            max_steps: At or below the present step, training ends now.
        """
        with self._changed:
            if self.is_training:
                self._max_steps = max_steps
                self._assign()
                self._changed.notify_all()

    def close(self) -> None:
        """Take no more steps. Those that still arrive stay buffered."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def wait_until_closed(self, timeout_s: float) -> bool:
        """Say whether the run is stopping, as soon as it is.

        Args:
            timeout_s: The longest to wait.
        """
        with self._changed:
            return self._changed.wait_for(lambda: self._is_closed, timeout_s)

    def _publish(self, weights: Weights) -> None:
        self._weights = weights
        for connection in self._taken:
            connection.post(LearnerMessage(weights={self._behavior: weights}))
        self._admit()

    def _is_busy(self) -> bool:
        is_held = self._is_updating and (self._lockstep or self._pacer.is_holding)
        return self._experience.is_due or is_held

    def _admit(self) -> None:
        """Take what there is room for, and acknowledge it."""
        while self._parked and not (self.is_training and (self._is_closed or self._is_busy())):
            connection, delivery = self._parked.popleft()
            if delivery is not None:
                self._take(connection, delivery)
            elif self.is_training:
                self._books.discarded["worker_left"] += self._experience.end_stream(
                    connection.number
                )
        if self._experience.is_due:
            self._pacer.note_full()
        if not (self._lockstep and self._is_busy()):
            for connection in self._unacknowledged & self._taken.keys():
                connection.post(
                    LearnerMessage(acknowledged={self._behavior: self._taken[connection]})
                )
            self._unacknowledged.clear()
        # Not for every fragment, since each would cost two switches of threads.
        if self._experience.is_due or self._books.step >= self._wake_step or not self.is_training:
            self._changed.notify_all()

    def _take(self, connection: Connection, delivery: Delivery) -> None:
        self._parked_steps -= delivery.decisions
        fragment = delivery.fragment if self.is_training else None
        if fragment is None:
            self._books.not_training += delivery.decisions
        else:
            self._books.discarded.update(self._experience.add(connection.number, fragment))
            if connection in self._taken:
                self._taken[connection] += 1
                self._unacknowledged.add(connection)
        counts = fragment is not None or self._inference
        if counts:
            self._books.step += delivery.decisions
        self._on_delivery(connection, delivery, self._books.step, counts)
        if fragment is not None and not self.is_training:
            self._assign()

    def _assign(self) -> None:
        """Share the window among the workers, and tell them whether to go on sending."""
        assignment = self._assignment._replace(
            training=self.is_training,
            window_steps=self._experience.window_steps // max(1, len(self._taken)),
        )
        for connection in self._taken:
            connection.post(LearnerMessage(assignments={self._behavior: assignment}))
