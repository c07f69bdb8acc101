"""Steering a live run through `corral.Client`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import onnxruntime
import pytest

from corral import CorralError
from tests.support.in_process import run_settings, running
from tests.support.player import read_diary
from tests.support.processes import PATIENCE_S, TEST_PLAYER, make_build
from trainer_service.algorithms.ppo import PPO
from trainer_service.runs.metadata import find_checkpoints, read_metadata

ENDLESS = {"max_steps": 10**9}


def numbered(tmp_path, *arguments, **sections):
    env = {
        "env_path": str(make_build(tmp_path, TEST_PLAYER)),
        "env_args": list(map(str, arguments)),
    }
    return run_settings(tmp_path, env, ENDLESS, **sections)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with running(numbered(tmp_path_factory.mktemp("control")), workers=[(0, 1), (2,)]) as run:
        run.wait_for(lambda: run.behavior("Early"))
        run.wait_for(lambda: run.behavior("Early").policy_version > 0)
        yield run


@pytest.fixture
def client(run):
    with run.client() as client:
        yield client
        client.resume()


def steps_by_player(client):
    return {player.number: player.steps for worker in client.workers() for player in worker.players}


def wait_for_pulses(run, client):
    """Wait until every worker has sent another pulse, which changes its time shares."""
    before = [worker.time for worker in client.workers()]
    run.wait_for(lambda: all(worker.time not in before for worker in client.workers()))


def pause_and_settle(run, client):
    """Wait until two pulses in a row show the same steps, and the learner has heard of them all."""

    def has_settled():
        before = steps_by_player(client)
        wait_for_pulses(run, client)
        is_heard = sum(before.values()) == run.behavior("Early").ledger.decisions
        return is_heard and steps_by_player(client) == before

    client.pause()
    run.wait_for(has_settled)
    return steps_by_player(client)


def test_workers_report_each_players_steps_and_where_their_time_goes(run, client):
    run.wait_for(lambda: all(steps_by_player(client).values()))
    workers = client.workers()
    assert sorted(len(worker.players) for worker in workers) == [1, 2]
    for worker in workers:
        assert worker.steps_per_s == pytest.approx(sum(p.steps_per_s for p in worker.players))
        assert all(player.connected and player.restarts == 0 for player in worker.players)
        assert min(worker.time.environment, worker.time.inference, worker.steps_per_s) > 0


def test_a_pause_holds_every_player_and_loses_nothing(run, client):
    held = pause_and_settle(run, client)
    assert client.stats().state == "paused"
    made = {n: sum("action" in e for e in read_diary(run.folder.logs, n)) for n in held}
    assert made == held

    client.resume()
    run.wait_for(lambda: all(steps > held[n] for n, steps in steps_by_player(client).items()))
    assert (client.stats().state, run.behavior("Early").ledger.discarded) == ("training", {})


def test_a_checkpoint_is_on_the_disk_when_the_call_returns(run, client):
    steps = client.checkpoint()
    assert read_metadata(find_checkpoints(run.folder.behavior("Early"))[-1]).step == steps["Early"]


def test_pull_gives_the_present_policy_or_the_whole_folder(run, client, tmp_path):
    pause_and_settle(run, client)
    (model,) = client.pull(tmp_path / "models")
    assert onnxruntime.InferenceSession(model).get_inputs()[0].name == "obs_0"
    client.checkpoint()
    assert model.read_bytes() == run.folder.model("Early").read_bytes()

    with suppress(OSError):  # Windows needs a privilege for links.
        (run.folder.path / "elsewhere").symlink_to(model.parent)
    whole = {
        path.relative_to(tmp_path / "all") for path in client.pull(tmp_path / "all", whole_run=True)
    }
    assert {"configuration.yaml", "Early.onnx", "run_logs/stats.json"} < {
        p.as_posix() for p in whole
    }
    assert not {"run_logs/lock", "elsewhere/Early.onnx"} & set(map(str, whole))
    for path in whole:
        if path.suffix == ".safetensors":
            assert (tmp_path / "all" / path).read_bytes() == (run.folder.path / path).read_bytes()


def test_a_parameter_reaches_every_player(run, client):
    def heard(player):
        told = (entry.get("parameters", {}) for entry in read_diary(run.folder.logs, player))
        return any(each.get("wind", [])[:2] == ["constant", [-2.5]] for each in told)

    client.set("wind", -2.5)
    run.wait_for(lambda: all(map(heard, range(3))))
    assert client.stats().parameters == {"wind": -2.5}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("größe", 1, "ASCII"),
        ("", 1, "ASCII"),
        ("\udce9", 1, "ASCII"),
        ("a", float("nan"), "32-bit"),
        ("a", 1e39, "32-bit"),
    ],
)
def test_a_parameter_that_unity_could_not_read_is_refused(client, name, value, message):
    with pytest.raises(CorralError, match=message):
        client.set(name, value)


def limit_once(run, share, reaches):
    use = run.learner.stats().time
    return use.limit if getattr(use.workers, share) > reaches else None


def test_a_slow_player_is_named_as_the_limit(tmp_path):
    with running(numbered(tmp_path, "--slow", 0)) as run:
        assert run.wait_for(lambda: limit_once(run, "environment", 0.6)) == "environment"


def test_a_slow_learner_is_named_as_the_limit_and_still_yields_to_a_checkpoint(
    tmp_path, replace_ppo
):
    may_go_on = threading.Event()

    class StalledPPO(PPO):
        def prepare(self, trajectories, progress):
            assert may_go_on.wait(PATIENCE_S)
            return super().prepare(trajectories, progress)

    replace_ppo(StalledPPO)
    with running(run_settings(tmp_path, behavior=ENDLESS)) as run:
        try:
            assert run.wait_for(lambda: limit_once(run, "waiting", 0.7)) == "updating"
            assert run.learner.checkpoint()["Ferry"] > 0
        finally:
            may_go_on.set()


def test_stop_answers_only_once_the_run_is_saved(tmp_path):
    with ThreadPoolExecutor() as threads, running(run_settings(tmp_path, behavior=ENDLESS)) as run:
        run.wait_for(lambda: run.behavior("Ferry"))
        stopped = threads.submit(run.client().stop)
        assert run.learner.outcome.is_over.wait(60)
        assert not stopped.done()
    (checkpoint,) = find_checkpoints(run.folder.behavior("Ferry"))
    assert stopped.result() == {"Ferry": read_metadata(checkpoint).step}


def test_a_run_without_agents_says_that_it_has_nothing_to_give(tmp_path):
    with running(run_settings(tmp_path), workers=()) as run, run.client() as client:
        for call in (client.checkpoint, lambda: client.pull(tmp_path / "out")):
            with pytest.raises(CorralError, match="No agent has connected"):
                call()
        assert client.workers() == []
