"""`--num-envs auto`: its search against a modelled run, and whole runs."""

import logging
import math
from types import SimpleNamespace

import pytest

from corral.runtime.scaling import PlayerScaler
from tests.support.processes import wait_until
from trainer_service.core.errors import CorralError


class ModelledRun:
    """Players that start in two seconds, and whose steps arrive twice a second."""

    def __init__(self, rate_of, fit=math.inf, room=math.inf, fails_from=math.inf, limit="network"):
        self.now_s = 0.0
        self.decisions = 0
        self.started_s = {0: 0.0}
        self.rate_of = rate_of
        self.room = room
        self.fails_from = fails_from
        self.limit = limit
        self.state = "training"
        self.scaler = PlayerScaler(self.start, lambda n: fit - n, 20.0, lambda: self.now_s)

    def start(self, numbers):
        def check():
            if numbers[0] >= self.fails_from:
                raise CorralError("The port is in use.")

        self.started_s |= dict.fromkeys(numbers, self.now_s + 2)
        return [SimpleNamespace(check=check, close=lambda: list(map(self.started_s.pop, numbers)))]

    def running(self):
        return [n for n, at_s in self.started_s.items() if at_s <= self.now_s and n < self.room]

    def workers(self):
        return [
            SimpleNamespace(players=[SimpleNamespace(number=n, steps=1) for n in self.running()])
        ]

    def go_on(self, seconds):
        for tick in range(4 * seconds):
            self.now_s += 0.25
            if tick % 2 and self.state == "training":
                self.decisions += self.rate_of(len(self.running())) // 2
            behaviors = {"A": SimpleNamespace(ledger=SimpleNamespace(decisions=self.decisions))}
            time = SimpleNamespace(limit=self.limit)
            stats = SimpleNamespace(state=self.state, behaviors=behaviors, time=time)
            self.scaler.check(stats, self.workers)
        return len(self.running())


@pytest.mark.parametrize(
    ("options", "players", "limit"),
    [
        (
            {"rate_of": lambda n: 500 * min(n, 7)},
            8,
            "the link to the learner. 16 players gave 3,500",
        ),
        ({"rate_of": lambda n: 500}, 1, "the link"),
        ({"fit": 7}, 7, "this machine's memory"),
        ({"room": 6}, 6, "the room for players: 2 more have not started"),
        ({"fails_from": 4}, 4, "the room for players: 4 more"),
        ({"rate_of": lambda n: 500 * min(n, 2), "limit": "updating"}, 2, "the learner's updates"),
        ({}, 1024, "this flag"),
    ],
)
def test_players_double_until_something_limits_the_run(caplog, options, players, limit):
    caplog.set_level(logging.INFO)
    run = ModelledRun(**{"rate_of": lambda n: 500 * n} | options)
    assert run.go_on(seconds=120) == players
    assert f"has chosen {players} player(s)" in caplog.text
    assert f"The limit is {limit}" in caplog.text
    run.scaler.close()
    assert run.running() == [0]


def test_a_pause_does_not_count_against_the_new_players():
    run = ModelledRun(lambda n: 500 * min(n, 4))
    run.go_on(seconds=8)
    run.state = "paused"
    assert run.go_on(seconds=60) == 2
    run.state = "training"
    assert run.go_on(seconds=60) == 4


@pytest.mark.slow
def test_a_slow_scene_gets_more_players_and_none_outlives_the_run(commands):
    flags = ["--env", "builtin:ball", "--target-frame-rate", "20"]
    run = commands.start("train", *flags, "--num-envs", "auto")
    with run.client("ppo") as client:
        run.wait_for(lambda: {w.name for w in client.workers()} >= {"worker-0", "worker-1"})
        client.stop()
    assert run.finish() == 0, run.output
    wait_until(lambda: not commands.leftovers())
    assert "num_envs: auto" in (commands.folder / "results/ppo/configuration.yaml").read_text()


def test_only_the_workers_whose_players_gained_nothing_count_as_dismissed():
    run = ModelledRun(lambda players: 1000 * min(players, 2))
    assert run.go_on(600) == 2
    dismissed = [run.scaler.has_dismissed(f"worker-{number}") for number in range(5)]
    assert dismissed == [False, False, True, True, False]
