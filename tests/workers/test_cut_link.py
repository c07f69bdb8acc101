"""A minute without the learner. It has a file of its own, so that other tests run meanwhile."""

import pytest

from tests.support.diaries import count_decisions, decisions, lives, trained_steps
from tests.support.in_process import run_settings, running
from tests.support.processes import TEST_PLAYER, make_build
from tests.support.relay import Relay

pytestmark = pytest.mark.long

WINDOW = 512 // 8
AGENTS = 5


def test_a_worker_holds_its_players_and_loses_a_window_at_most(
    tmp_path, commands, trained, request
):
    settings = run_settings(tmp_path, behavior={"max_steps": 10**9})
    with running(settings, workers=()) as run:
        relay = Relay(str(run.address))
        request.addfinalizer(relay.close)
        logs = run.folder.logs

        def clock():
            return run.learner.stats().elapsed_s

        flags = ["--learner", relay.address, "--plaintext", "--log-dir", logs, "--timeout-wait", 20]
        build = make_build(tmp_path, TEST_PLAYER)
        worker = commands.start("worker", *flags, "--env", build, "--env-args", "--slow", 0)
        worker.wait_for(lambda: count_decisions(logs) > 700)
        relay.cut()
        cut_s = clock()
        run.wait_for(lambda: clock() > cut_s + 60)
        assert "Holding the players until it is back" in worker.output
        assert run.learner.stats().workers == 0
        held = count_decisions(logs)
        relay.mend()
        worker.wait_for(lambda: count_decisions(logs) > held + 1200)
    assert worker.finish() == 0
    assert len(lives(logs)) == 1

    ledger = run.behavior("Early").ledger
    steps = trained_steps(trained["Early"])
    assert ledger.decisions == len(decisions(run, "Early"))
    assert len(dict(steps)) == len(steps) == ledger.trained > held, "no step is trained twice"
    assert 0 < ledger.discarded["link_lost"] <= WINDOW + AGENTS
    assert ledger.discarded["worker_left"] <= AGENTS
