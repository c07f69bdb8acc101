from types import SimpleNamespace

import pytest

from tests.support.data import DECISION, TERMINATED, make_fragment
from trainer_service.buffers.rollout_buffer import RolloutBuffer
from trainer_service.core.protocol import Assignment, Delivery, Hello, LearnerMessage, Weights
from trainer_service.core.run_stats import Ledger
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.ingest.experience_queue import ExperienceQueue
from trainer_service.learner.ingest.pacing import Pacer
from trainer_service.storage.metadata import StepCounts

NEVER = 10**9


def make_intake(lockstep=False, max_steps=NEVER, start=None, clock=lambda: 0.0):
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
        on_delivery=lambda *_: None,
    )


def episode(steps):
    return Delivery("A", steps, make_fragment([DECISION] * steps + [TERMINATED]))


def unread(connection):
    connection.post(LearnerMessage())
    return connection.next_message()


def subscribed(intake, **hello):
    connection = Connection(Hello((), **hello))
    intake.subscribe(connection)
    unread(connection)
    return connection


def test_at_lag_1_fragments_are_declined_while_a_due_update_waits():
    intake = make_intake()
    worker = subscribed(intake)
    intake.deliver(worker, episode(80))
    assert len(intake.next_update(NEVER)) == 80
    for steps in (50, 40, 5):
        intake.deliver(worker, episode(steps))
    assert unread(worker).acknowledged == {"A": 3}
    assert intake.progress()[:2] == (170, Ledger(decisions=175, buffered=175))

    intake.finish_update(Weights(1, b""))
    assert len(intake.next_update(NEVER)) == 90
    message = unread(worker)
    assert (message.acknowledged, message.weights["A"].version) == ({"A": 4}, 1)
    assert intake.progress()[:2] == (175, Ledger(decisions=175, trained=80, buffered=95))


def in_second_update(clock, fill_s, update_s, lockstep=False):
    """An intake and its worker, after one cycle of the given times."""
    intake = make_intake(lockstep, clock=lambda: clock.now_s)
    worker = subscribed(intake)
    intake.deliver(worker, episode(80))
    intake.next_update(NEVER)
    began_s = clock.now_s
    clock.now_s += min(fill_s, update_s)
    if fill_s < update_s:
        intake.deliver(worker, episode(80))
    assert not intake.wants_draft
    clock.now_s = began_s + update_s
    intake.finish_update(Weights(1, b""))
    if fill_s >= update_s:
        clock.now_s = began_s + fill_s
        intake.deliver(worker, episode(80))
    intake.next_update(NEVER)
    unread(worker)
    return intake, worker


def test_workers_wait_at_the_start_of_a_long_update_and_go_on_with_a_draft():
    clock = SimpleNamespace(now_s=0.0)
    intake, worker = in_second_update(clock, fill_s=2.0, update_s=10.0)
    intake.deliver(worker, episode(10))
    clock.now_s += 7.4
    assert (unread(worker), intake.wants_draft) == (LearnerMessage(), False)

    clock.now_s += 0.2  # What is left of the update is the time of a fill, and its margin.
    assert intake.wants_draft
    intake.share_draft(draft := Weights(1, b"draft"))
    assert unread(worker) == LearnerMessage(weights={"A": draft}, acknowledged={"A": 3})
    assert not intake.wants_draft


def test_an_update_that_ends_early_releases_the_workers():
    intake, worker = in_second_update(SimpleNamespace(now_s=0.0), fill_s=2.0, update_s=10.0)
    intake.deliver(worker, episode(10))
    intake.finish_update(Weights(2, b""))
    assert unread(worker).acknowledged == {"A": 3}


def test_workers_that_set_the_pace_are_never_held():
    clock = SimpleNamespace(now_s=0.0)
    intake, worker = in_second_update(clock, fill_s=8.0, update_s=4.0)
    intake.deliver(worker, episode(10))
    assert unread(worker).acknowledged == {"A": 3}
    clock.now_s += 2.0
    assert intake.wants_draft


def test_lockstep_has_no_drafts():
    clock = SimpleNamespace(now_s=0.0)
    intake, _ = in_second_update(clock, fill_s=8.0, update_s=4.0, lockstep=True)
    clock.now_s += 100.0
    assert not intake.wants_draft


def test_in_lockstep_the_acknowledgement_waits_for_the_new_weights():
    intake = make_intake(lockstep=True)
    worker = subscribed(intake)
    intake.deliver(worker, episode(40))
    assert unread(worker).acknowledged == {"A": 1}
    intake.deliver(worker, episode(40))
    intake.next_update(NEVER)
    assert unread(worker) == LearnerMessage()
    intake.finish_update(Weights(1, b""))
    assert unread(worker) == LearnerMessage(weights={"A": Weights(1, b"")}, acknowledged={"A": 2})


def test_the_window_is_shared_among_the_workers_that_remain():
    intake = make_intake()
    first, second = subscribed(intake), subscribed(intake)
    assert unread(first).assignments["A"].window_steps == 5
    intake.unsubscribe(second)
    assert unread(first).assignments["A"].window_steps == 10


def test_a_lost_workers_parked_steps_are_trained_and_only_its_last_decision_is_discarded():
    intake = make_intake()
    worker = subscribed(intake)
    intake.deliver(worker, episode(80))
    intake.deliver(worker, Delivery("A", 91, make_fragment([DECISION] * 91)))
    intake.unsubscribe(worker)
    for version, steps in ((1, 80), (2, 90)):
        assert len(intake.next_update(NEVER)) == steps
        intake.finish_update(Weights(version, b""))
    assert intake.progress().ledger == Ledger(171, trained=170, discarded={"worker_left": 1})


@pytest.mark.parametrize("lockstep", [False, True])
def test_past_max_steps_workers_are_released(lockstep):
    intake = make_intake(lockstep, max_steps=10)
    worker = subscribed(intake)
    intake.deliver(worker, episode(12))
    intake.deliver(worker, episode(3))
    assert not unread(worker).assignments["A"].training
    assert intake.next_update(NEVER) is None
    assert intake.progress()[:2] == (12, Ledger(15, buffered=12, not_training=3))


def test_what_a_checkpoint_had_buffered_is_accounted_for_on_resume():
    intake = make_intake(start=StepCounts(100, Ledger(100, trained=70, buffered=30)))
    assert intake.progress().ledger == Ledger(100, 70, discarded={"not_in_checkpoint": 30})


def test_a_workers_new_stream_writes_off_just_what_never_came_on_its_old_one():
    intake = make_intake()
    old = subscribed(intake, instance="w")
    intake.deliver(old, episode(10))
    new = subscribed(intake, instance="w", decisions={"A": 17})
    intake.deliver(old, episode(7))
    intake.subscribe(old)
    intake.deliver(new, episode(5))
    assert intake.progress().ledger == Ledger(22, buffered=15, discarded={"link_lost": 7})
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
    intake = make_intake(start=start)
    subscribed(intake, instance="w", decisions={"A": 17})
    assert intake.progress().ledger == expected
