"""Which workers a run lists as being in trouble, and when it says that it waits for players."""

import pytest

from tests.support.in_process import run_settings, running
from trainer_service.core.errors import ProtocolError
from trainer_service.core.protocol import Farewell, Hello, PlayerPulse, Pulse, Report
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.stats.time_use import WorkerMeter


def hello(name, **fields):
    return Hello((0,), name, "lab", False, **fields)


def announce(sensor_size):
    spec = BehaviorSpec("Ferry", (ObservationSpec("eye", (sensor_size,)),), ActionSpec(1, ()))
    return Report(behaviors=(spec,))


@pytest.fixture
def run(tmp_path):
    with running(run_settings(tmp_path), workers=()) as run:
        yield run


def reasons(run):
    return {each.worker: each.reason for each in run.learner.stats().troubles if each.has_left}


def test_a_refused_worker_is_listed_until_it_joins_and_one_that_leaves_well_is_not(run):
    learner = run.learner
    with pytest.raises(ProtocolError):
        learner.join(hello("old", protocol_version=1))
    sound = learner.join(hello("sound"))
    other = learner.join(hello("other"))
    learner.receive(sound, announce(2))
    run.wait_for(lambda: run.behavior("Ferry"))
    learner.receive(other, announce(3))
    learner.receive(sound, Report(farewell=Farewell()))
    learner.leave(sound)
    run.wait_for(lambda: not learner.list_workers())
    assert reasons(run).keys() == {"old", "other"}
    assert "speaks protocol 1" in reasons(run)["old"]
    assert "Ferry" in reasons(run)["other"]

    again = learner.join(hello("old"))
    learner.remove_worker("other")
    assert not reasons(run)
    learner.leave(again)


def test_a_run_whose_workers_have_no_player_is_waiting(run):
    connection = run.learner.join(hello("editor"))
    run.learner.receive(connection, announce(2))
    run.wait_for(lambda: run.learner.stats().state == "training")
    run.learner.receive(connection, Report(pulse=Pulse(players=(PlayerPulse(0, False, 7),))))
    run.wait_for(lambda: run.learner.list_workers()[0].players[0].steps)
    state = run.learner.stats().state
    run.learner.leave(connection)
    assert state == "waiting"


def test_a_worker_that_sends_no_pulse_is_named():
    now_s = 0.0
    meter = WorkerMeter(hello("suspended"), 0, lambda: now_s)
    now_s = 3.0
    assert not meter.describe_silence()
    now_s = 12.0
    assert meter.describe_silence() == "The worker has sent nothing for 12 s."
    meter.record(Pulse(players=(PlayerPulse(0, True),)))
    assert not meter.describe_silence()
