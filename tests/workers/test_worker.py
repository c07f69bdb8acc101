"""Workers, a learner and Unity-protocol players together, judged from the players' diaries."""

import threading
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.in_process import run_settings, running, train
from tests.support.player import read_diary, reward_for
from tests.support.processes import TEST_PLAYER, make_build
from trainer_service.learner.description import find_checkpoints
from trainer_service.optimizers.ppo import PPO


@pytest.fixture
def trained(monkeypatch):
    """What reached each behaviour's optimizer, an update at a time."""
    updates, prepare = defaultdict(list), PPO.prepare

    def spy(self, trajectories, progress):
        updates[self.policy.spec.name].append(trajectories)
        return prepare(self, trajectories, progress)

    monkeypatch.setattr(PPO, "prepare", spy)
    return updates


def numbered(tmp_path, *arguments, env=None, **sections):
    build = make_build(tmp_path, TEST_PLAYER)
    env = {"env_path": str(build), "env_args": list(map(str, arguments))} | (env or {})
    return run_settings(tmp_path, env, **sections)


def decisions(run, behavior, players=(0,)):
    """The action that each player got for each numbered observation."""
    return {
        (player, entry["number"]): entry["action"]
        for player in players
        for entry in read_diary(run.folder.logs, player)
        if entry.get("behavior") == behavior
    }


def trained_steps(updates):
    """List ((player, number), action) for each step, having checked what follows it."""
    steps = []
    for update in updates:
        rows, now, then = update.rows, update.decision, update.outcome
        players, (numbers, previous) = rows.observations[0][:, 0], rows.observations[1].T
        np.testing.assert_array_equal(previous[then], numbers[now])
        np.testing.assert_array_equal(players[then], players[now])
        np.testing.assert_array_equal(rows.reward[then], reward_for(numbers[now]))
        continuous = rows.continuous[:, 0].clip(-3, 3) / 3
        steps += [
            ((int(players[r]), int(numbers[r])), [continuous[r], rows.discrete[r, 0]]) for r in now
        ]
    return steps


@pytest.mark.parametrize("lockstep", [False, True], ids=["lag 1", "lag 0"])
def test_every_decision_is_trained_once_or_accounted_for(tmp_path, trained, lockstep, caplog):
    settings = numbered(tmp_path, "--late")
    run = train(settings, workers=[(0, 1), (2,)], lockstep=lockstep)
    assert run.learner.error is None
    assert "'Late' has several teams" in caplog.text

    for behavior in ("Early", "Late"):
        made, steps = decisions(run, behavior, (0, 1, 2)), trained_steps(trained[behavior])
        assert len(dict(steps)) == len(steps) > 1500, "no step is trained twice"
        np.testing.assert_allclose(
            [a for _, a in steps], [made[key] for key, _ in steps], atol=1e-6
        )
        assert all(number % 3 != choice for (_, number), (_, choice) in made.items()), "masks hold"

        ledger = run.behavior(behavior).ledger
        assert (ledger.decisions, ledger.trained, ledger.discarded) == (len(made), len(steps), {})
        assert ledger.buffered + ledger.not_training == len(made.keys() - dict(steps).keys())
        # Only the ends of the agents' open trajectories and one unfinished buffer may be left.
        assert ledger.buffered < 512 + 15 * 64


def test_a_stalled_player_holds_nobody_up_and_its_late_steps_are_trained(tmp_path, trained):
    gate = tmp_path / "gate"
    arguments = "--slow", 1, "--gated", 1, "--gate", gate
    settings = numbered(tmp_path, *arguments, behavior={"max_steps": 10**9})
    with running(settings, workers=[(0, 1, 2)]) as run:
        run.wait_for(lambda: len(decisions(run, "Early", [1])) > 50)
        version = run.behavior("Early").policy_version
        run.wait_for(lambda: run.behavior("Early").policy_version >= version + 5)
        before = decisions(run, "Early", [1])
        assert len(before) < 70, "it stood still while the others made five updates"
        gate.touch()
        run.wait_for(lambda: before.keys() <= dict(trained_steps(trained["Early"])).keys())
    assert run.behavior("Early").ledger.discarded == {}


def test_a_stalled_learner_stops_the_players_without_timing_them_out(tmp_path, monkeypatch):
    go_on, prepare = threading.Event(), PPO.prepare
    monkeypatch.setattr(PPO, "prepare", lambda *arguments: go_on.wait(90) and prepare(*arguments))
    with running(numbered(tmp_path, env={"timeout_wait": 5})) as run:
        try:
            # Parked steps count as decisions but not yet as steps.
            run.wait_for(lambda: (s := run.behavior("Early")) and s.ledger.decisions > s.step)
            stalled_s = run.learner.stats().elapsed_s
            run.wait_for(lambda: run.learner.stats().elapsed_s > stalled_s + 5.5)
            stats = run.behavior("Early")
            assert (
                len(decisions(run, "Early")) == stats.ledger.decisions < stats.step + 512 // 8 + 5
            )
        finally:
            go_on.set()
        assert run.learner.is_over.wait(60)
    assert run.learner.error is None
    assert run.behavior("Early").ledger.discarded == {}


def test_a_lesson_reaches_every_player_and_its_reset_cuts_their_trajectories(tmp_path, trained):
    criteria = {"behavior": "Early", "measure": "progress", "threshold": 0.5, "require_reset": True}
    uniform = {"sampler_type": "uniform", "sampler_parameters": {"max_value": 2}}
    lessons = [
        {"name": "first", "value": 1, "completion_criteria": criteria},
        {"name": "second", "value": uniform},
    ]
    settings = numbered(
        tmp_path,
        behavior={"max_steps": 6000},
        environment_parameters={"size": {"curriculum": lessons}},
    )
    run = train(settings, workers=[(0,), (1,)])
    told = [[e for e in read_diary(run.folder.logs, p) if "parameters" in e] for p in (0, 1)]
    for first, second in told:
        assert first["parameters"]["size"][:2] == ["constant", [1]]
        assert (second["parameters"]["size"][:2], second["reset"]) == (["uniform", [0, 2]], True)
    assert told[0][1] != told[1][1], "each player's sampler has a seed of its own"
    assert trained_steps(trained["Early"]), "no step straddles the reset"
    assert 6 <= run.behavior("Early").ledger.discarded["reset_or_crash"] <= 10


@pytest.mark.parametrize(
    ("fault", "message"), [([], "exited with code 137"), (["--freeze"], "sent nothing for 4 s")]
)
def test_a_lost_player_is_restarted_with_a_new_seed(tmp_path, trained, caplog, fault, message):
    settings = numbered(
        tmp_path, "--crash-at", 50, *fault, env={"timeout_wait": 4}, environment_parameters={"a": 1}
    )
    run = train(settings)
    assert run.learner.error is None
    assert message in caplog.text
    diary = read_diary(run.folder.logs)
    assert len({entry["seed"] for entry in diary if "seed" in entry}) == 2
    assert sum("parameters" in entry for entry in diary) == 2
    assert trained_steps(trained["Early"]), "no step straddles the crash"
    assert 3 <= run.behavior("Early").ledger.discarded["reset_or_crash"] <= 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--crash-at", 0], "exited with code 137 before its first step"),
        (["--crash-at", 0], "NullReferenceException"),
        (["--crash-at", 9, "--every-life"], "--restarts-rate-limit-n allows 1 in 60 s"),
        (["--nan-at", 9], "NaN or infinity, at index 1 of the sensor 'number and previous number'"),
    ],
)
def test_a_hopeless_player_ends_the_run_with_the_cause(tmp_path, arguments, message):
    assert message in str(train(numbered(tmp_path, *arguments)).learner.error)


def test_lockstep_repeats_itself_bit_for_bit(tmp_path):
    def final_state(run_id, seed):
        settings = run_settings(tmp_path, {"seed": seed}, options={"run_id": run_id})
        folder = train(settings, lockstep=True).folder.behavior("Ferry")
        return safetensors.torch.load_file(find_checkpoints(folder)[-1])

    first, second, other = final_state("a", 1), final_state("b", 1), final_state("c", 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not first["policy.trunk.body.layers.0.weight"].equal(
        other["policy.trunk.body.layers.0.weight"]
    )
