import pytest

from tests.support.data import DECISION, TERMINATED, make_fragment
from trainer_service.core.conversation import Assignment, Delivery, Orders, Weights
from trainer_service.core.run_stats import Ledger
from trainer_service.learner.connection import Connection
from trainer_service.learner.intake import Intake, Progress
from trainer_service.optimizers.rollout_buffer import RolloutBuffer

NEVER = 10**9


def make_intake(lockstep=False, max_steps=NEVER, start=None):
    return Intake(
        "A",
        max_steps,
        RolloutBuffer(buffer_size=80, time_horizon=64),
        start or Progress(),
        Assignment("{}", None),
        Weights(0, b""),
        lockstep=lockstep,
        inference=False,
        on_delivery=lambda *_: None,
    )


def episode(steps):
    return Delivery("A", steps, make_fragment([DECISION] * steps + [TERMINATED]))


def unread(connection):
    connection.post(Orders())
    return connection.next_orders()


def subscribed(intake):
    connection = Connection()
    intake.subscribe(connection)
    unread(connection)
    return connection


def test_at_lag_1_fragments_are_declined_only_while_a_due_update_waits():
    intake = make_intake()
    worker = subscribed(intake)
    intake.deliver(worker, episode(80))
    assert len(intake.next_update(NEVER)) == 80
    for steps in (50, 40, 5):
        intake.deliver(worker, episode(steps))
    assert unread(worker).acknowledged == {"A": 3}
    assert intake.progress() == Progress(170, Ledger(decisions=175, buffered=175))

    intake.finish_update(Weights(1, b""))
    assert len(intake.next_update(NEVER)) == 90
    orders = unread(worker)
    assert (orders.acknowledged, orders.weights["A"].version) == ({"A": 4}, 1)
    assert intake.progress() == Progress(175, Ledger(decisions=175, trained=80, buffered=95))


def test_in_lockstep_the_acknowledgement_waits_for_the_new_weights():
    intake = make_intake(lockstep=True)
    worker = subscribed(intake)
    intake.deliver(worker, episode(40))
    assert unread(worker).acknowledged == {"A": 1}
    intake.deliver(worker, episode(40))
    intake.next_update(NEVER)
    assert unread(worker) == Orders()
    intake.finish_update(Weights(1, b""))
    assert unread(worker) == Orders(weights={"A": Weights(1, b"")}, acknowledged={"A": 2})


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
    assert intake.progress() == Progress(12, Ledger(15, buffered=12, not_training=3))


def test_what_a_checkpoint_had_buffered_is_accounted_for_on_resume():
    intake = make_intake(start=Progress(100, Ledger(100, trained=70, buffered=30)))
    assert intake.progress().ledger == Ledger(100, 70, discarded={"not_in_checkpoint": 30})
