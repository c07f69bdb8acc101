"""A worker whose build differs: its fingerprint, its reward, its removal, and the run's score."""

import os
import threading
from pathlib import Path

import pytest

from corral import CorralError
from corral.cli.display.reports import describe_workers
from tests.support.in_process import lamp_settings, running
from tests.support.processes import make_build, python
from trainer_service.config.run import EnvSettings
from trainer_service.core.protocol import Episode
from trainer_service.stats.recent_episodes import RecentEpisodes
from trainer_service.transport.endpoints import LearnerEndpoint
from workers.envs.fingerprint import fingerprint
from workers.envs.unity.executable import find_executable
from workers.plan import PlayerPlan, WorkerPlan
from workers.worker import Worker


def fingerprint_of(build, *arguments):
    env = EnvSettings(env_path=str(build), env_args=arguments)
    return fingerprint(PlayerPlan(env=env, logs=Path(), working_dir=Path(), environ={}))


def test_a_fingerprint_follows_the_scripts_and_arguments_but_not_the_place(tmp_path):
    build = make_build(tmp_path / "a", python("pass"))
    program = find_executable(str(build), Path())
    is_app = build.suffix == ".app"
    data = program.parents[1] / "Resources/Data" if is_app else program.with_name("Game_Data")
    (data / "Managed").mkdir(parents=True)
    (scripts := data / "Managed/Assembly-CSharp.dll").write_text("one")
    first = fingerprint_of(build)
    (data / "ML-Agents").mkdir()
    (data / "ML-Agents/timers.json").write_text("written by every start")
    scripts.write_text("two")
    assert fingerprint_of(build) != first
    scripts.write_text("one")
    moved = (tmp_path / "a").rename(tmp_path / "b") / build.name
    assert fingerprint_of(moved) == first
    assert fingerprint_of(moved, "--level", "2").startswith(f"{first}+")


def test_a_stale_worker_is_named_measured_and_removed(tmp_path, caplog):
    settings = lamp_settings(tmp_path, behavior={"max_steps": 10**9})
    with running(settings) as run, run.client() as client:
        run.wait_for(lambda: (lamp := run.behavior("Lamp")) and (lamp.mean_reward or 0) > 0.9)
        players = PlayerPlan.of(settings, tmp_path, tmp_path, {})
        env = players.env.model_copy(update={"env_args": ("--rewired",)})
        plan = WorkerPlan(
            learner=LearnerEndpoint(run.address),
            numbers=(1,),
            players=players.model_copy(update={"env": env, "environ": dict(os.environ)}),
            name="stale",
            is_essential=False,
        )
        client.set("learning_rate", 1e-9)
        (thread := threading.Thread(target=Worker(plan).run)).start()
        sound, stale = run.wait_for(
            lambda: len(w := client.workers()) > 1 and w[1].mean_rewards and w
        )
        assert "stale on" in caplog.text
        assert "has other --env-args than worker" in caplog.text
        assert stale.mean_rewards["Lamp"] < 0.3 < 0.7 < sound.mean_rewards["Lamp"]
        assert f"{stale.build}, unlike the others" in describe_workers([sound, stale])

        with pytest.raises(CorralError, match="Did you mean 'stale'"):
            client.remove_worker("stal")
        client.remove_worker("stale")
        thread.join()
        run.wait_for(lambda: len(client.workers()) == 1)
        assert "was removed" in Worker(plan).run().error
        with pytest.raises(CorralError, match="the run's only worker"):
            client.remove_worker("worker")


def test_each_player_has_an_equal_share_of_the_recent_episodes():
    now_s = 0.0
    recent = RecentEpisodes(lambda: now_s)

    def add(worker, players, reward, count):
        for player in range(players):
            recent.add([Episode(reward, 1, 0)] * count, (worker, player))
        assert len(recent.sample()) == 100
        return sum(each.reward for each in recent.sample()) / 100

    assert add("stale", 1, 0.0, 500) == 0
    assert add("sound", 3, 1.0, 500) == 0.75
    assert add("stale", 1, 0.0, 500) == 0.75
    now_s += 60  # The stale worker has left, and only fills up the hundred.
    assert add("sound", 3, 1.0, 10) == 0.3
    assert add("sound", 3, 1.0, 24) == 1
