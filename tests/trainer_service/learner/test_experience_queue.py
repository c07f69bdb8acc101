from types import SimpleNamespace

import pytest

from tests.support.data import DECISION, TERMINATED, make_fragment
from trainer_service.buffers.rollout_buffer import RolloutBuffer
from trainer_service.core.protocol import Assignment, Delivery, Hello, LearnerMessage, Weights
from trainer_service.core.stats.run_stats import Ledger
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.experience_queue import ExperienceQueue
from trainer_service.learner.ingest.pacing import Pacer
from trainer_service.runs.metadata import StepCounts

NEVER = 10**9


def wants_interim_weights(queue, clock):
    return clock.now_s >= queue.interim_weights_due_s


def make_queue(
    lockstep=False,
    max_steps=NEVER,
    start=None,
    clock=lambda: 0.0,
    on_admitted=lambda _admitted: None,
    on_change=lambda: None,
):
    return ExperienceQueue(
        "A",
        max_steps,
        RolloutBuffer(buffer_size=80, time_horizon=64),
        start or StepCounts(),
        Assignment("{}", None),
        Weights(0, b""),
        Pacer(clock),
        lockstep=lockstep,
        inference=False,
        on_admitted=on_admitted,
        on_change=on_change,
    )


def episode(steps):
    return Delivery("A", steps, make_fragment([DECISION] * steps + [TERMINATED]))


def unread(connection):
    connection.send(LearnerMessage())
    return connection.next_message()


def subscribed(queue, **hello):
    connection = Connection(Hello((), **hello))
    queue.subscribe(connection)
    unread(connection)
    return connection


def test_at_lag_1_fragments_are_declined_while_a_due_update_waits():
    queue = make_queue()
    worker = subscribed(queue)
    queue.deliver(worker, episode(80))
    assert len(queue.begin_update()) == 80
    for steps in (50, 40, 5):
        queue.deliver(worker, episode(steps))
    assert unread(worker).acknowledged == {"A": 3}
    assert queue.counts()[:2] == (170, Ledger(decisions=175, buffered=175))

    queue.finish_update(Weights(1, b""))
    assert len(queue.begin_update()) == 90
    message = unread(worker)
    assert (message.acknowledged, message.weights["A"].version) == ({"A": 4}, 1)
    assert queue.counts()[:2] == (175, Ledger(decisions=175, trained=80, buffered=95))


@pytest.mark.parametrize(
    "make_room",
    [
        lambda queue: queue.begin_update(),
        lambda queue: queue.resize(200),
        lambda queue: queue.set_max_steps(0),
    ],
    ids=["an update", "a larger buffer", "the end of training"],
)
def test_whatever_makes_room_admits_the_deliveries_that_wait_and_tells_the_owner(make_room):
    events = []
    queue = make_queue(
        on_admitted=lambda admitted: events.append(admitted.delivery.decisions),
        on_change=lambda: events.append("change"),
    )
    worker = subscribed(queue)
    for steps in (80, 7):
        queue.deliver(worker, episode(steps))
    assert events == [80, "change", "change"]
    make_room(queue)
    assert events[3:] == [7, "change"]


def test_a_delivery_is_recorded_whole_before_its_acknowledgement_and_before_the_next():
    recorded = []

    def end_training_at_step_90(admitted):
        if admitted.step == 90:
            queue.set_max_steps(0)
        recorded.append((admitted.delivery.decisions, unread(worker).acknowledged))

    queue = make_queue(on_admitted=end_training_at_step_90)
    worker = subscribed(queue)
    for steps in (80, 10, 5):
        queue.deliver(worker, episode(steps))
    assert unread(worker).acknowledged == {"A": 1}
    queue.begin_update()
    assert recorded == [(80, {}), (10, {}), (5, {})]
    assert unread(worker).acknowledged == {"A": 2}
    assert queue.ledger().not_training == 5


def in_second_update(clock, fill_s, update_s, lockstep=False):
    """A queue and its worker, after one cycle of the given times."""
    queue = make_queue(lockstep, clock=lambda: clock.now_s)
    worker = subscribed(queue)
    queue.deliver(worker, episode(80))
    queue.begin_update()
    began_s = clock.now_s
    clock.now_s += min(fill_s, update_s)
    if fill_s < update_s:
        queue.deliver(worker, episode(80))
    assert not wants_interim_weights(queue, clock)
    clock.now_s = began_s + update_s
    queue.finish_update(Weights(1, b""))
    if fill_s >= update_s:
        clock.now_s = began_s + fill_s
        queue.deliver(worker, episode(80))
    queue.begin_update()
    unread(worker)
    return queue, worker


def test_workers_wait_at_the_start_of_a_long_update_and_go_on_with_interim_weights():
    clock = SimpleNamespace(now_s=0.0)
    queue, worker = in_second_update(clock, fill_s=2.0, update_s=10.0)
    queue.deliver(worker, episode(10))
    clock.now_s += 7.4
    assert (unread(worker), wants_interim_weights(queue, clock)) == (LearnerMessage(), False)

    clock.now_s += 0.2  # What is left of the update is the time of a fill, and its margin.
    assert wants_interim_weights(queue, clock)
    interim = Weights(1, b"interim")
    queue.broadcast_interim_weights(interim)
    assert unread(worker) == LearnerMessage(weights={"A": interim}, acknowledged={"A": 3})
    assert not wants_interim_weights(queue, clock)


def test_an_update_that_ends_early_releases_the_workers():
    queue, worker = in_second_update(SimpleNamespace(now_s=0.0), fill_s=2.0, update_s=10.0)
    queue.deliver(worker, episode(10))
    queue.finish_update(Weights(2, b""))
    assert unread(worker).acknowledged == {"A": 3}


def test_workers_that_set_the_pace_are_never_held():
    clock = SimpleNamespace(now_s=0.0)
    queue, worker = in_second_update(clock, fill_s=8.0, update_s=4.0)
    queue.deliver(worker, episode(10))
    assert unread(worker).acknowledged == {"A": 3}
    clock.now_s += 2.0
    assert wants_interim_weights(queue, clock)


def test_lockstep_has_no_interim_weights():
    clock = SimpleNamespace(now_s=0.0)
    queue, _ = in_second_update(clock, fill_s=8.0, update_s=4.0, lockstep=True)
    clock.now_s += 100.0
    assert not wants_interim_weights(queue, clock)


def test_in_lockstep_the_acknowledgement_waits_for_the_new_weights():
    queue = make_queue(lockstep=True)
    worker = subscribed(queue)
    queue.deliver(worker, episode(40))
    assert unread(worker).acknowledged == {"A": 1}
    queue.deliver(worker, episode(40))
    queue.begin_update()
    assert unread(worker) == LearnerMessage()
    queue.finish_update(Weights(1, b""))
    assert unread(worker) == LearnerMessage(weights={"A": Weights(1, b"")}, acknowledged={"A": 2})


def test_the_window_is_shared_among_the_workers_that_remain():
    queue = make_queue()
    first = subscribed(queue)
    second = subscribed(queue)
    assert unread(first).assignments["A"].window_steps == 5
    queue.unsubscribe(second)
    assert unread(first).assignments["A"].window_steps == 10


def test_a_lost_workers_parked_steps_are_trained_and_only_its_last_decision_is_discarded():
    queue = make_queue()
    worker = subscribed(queue)
    queue.deliver(worker, episode(80))
    queue.deliver(worker, Delivery("A", 91, make_fragment([DECISION] * 91)))
    queue.unsubscribe(worker)
    for version, steps in ((1, 80), (2, 90)):
        assert len(queue.begin_update()) == steps
        queue.finish_update(Weights(version, b""))
    assert queue.ledger() == Ledger(171, trained=170, discarded={"worker_left": 1})


@pytest.mark.parametrize("lockstep", [False, True])
def test_past_max_steps_workers_are_released(lockstep):
    queue = make_queue(lockstep, max_steps=10)
    worker = subscribed(queue)
    queue.deliver(worker, episode(12))
    queue.deliver(worker, episode(3))
    assert not unread(worker).assignments["A"].training
    assert queue.is_update_due is False
    assert queue.counts()[:2] == (12, Ledger(15, buffered=12, not_training=3))


def test_what_a_checkpoint_had_buffered_is_accounted_for_on_resume():
    queue = make_queue(start=StepCounts(100, Ledger(100, trained=70, buffered=30)))
    assert queue.ledger() == Ledger(100, 70, discarded={"not_in_checkpoint": 30})


def test_a_workers_new_stream_writes_off_just_what_never_came_on_its_old_one():
    queue = make_queue()
    old = subscribed(queue, instance="w")
    queue.deliver(old, episode(10))
    new = subscribed(queue, instance="w", decisions={"A": 17})
    queue.deliver(old, episode(7))
    queue.subscribe(old)
    queue.deliver(new, episode(5))
    assert queue.ledger() == Ledger(22, buffered=15, discarded={"link_lost": 7})
    assert unread(new).acknowledged == {"A": 1}


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (StepCounts(), Ledger()),
        (StepCounts(9, Ledger(9, 9), {"w": 4}), Ledger(22, 9, discarded={"not_in_checkpoint": 13})),
    ],
    ids=["a new run", "a resumed run"],
)
def test_what_a_worker_made_for_an_earlier_learner_counts_only_in_the_same_run(start, expected):
    queue = make_queue(start=start)
    subscribed(queue, instance="w", decisions={"A": 17})
    assert queue.ledger() == expected


@pytest.mark.parametrize(
    ("update_s", "workers", "window_steps"),
    [(10.0, 1, 10), (0.12, 1, 20), (0.001, 1, 40), (1.0, 2, 5), (1.0, 8, 2), (0.12, 2, 20)],
)
def test_windows_widen_from_an_eighth_to_half_a_buffer_as_messages_get_frequent(
    update_s, workers, window_steps
):
    clock = SimpleNamespace(now_s=0.0)
    queue = make_queue(clock=lambda: clock.now_s)
    worker, *_ = [subscribed(queue, instance=str(number)) for number in range(workers)]
    newest = None
    for version in (1, 2):
        queue.deliver(worker, episode(80))
        queue.begin_update()
        clock.now_s += update_s
        queue.finish_update(Weights(version, b""))
        newest = unread(worker).assignments.get("A", newest)
    assert (newest.window_steps if newest else 10) == window_steps


@pytest.mark.parametrize(("workers", "interval_s"), [(1, 0.5), (32, 0.5), (128, 2.0), (300, 4.0)])
def test_many_workers_are_told_to_send_less_often(workers, interval_s):
    queue = make_queue()
    first, *_ = [subscribed(queue, instance=str(number)) for number in range(workers)]
    queue.set_max_steps(10**6)
    assert unread(first).assignments["A"].send_interval_s == interval_s
