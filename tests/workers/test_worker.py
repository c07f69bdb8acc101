"""Workers, a learner and Unity-protocol players together, judged from the players' diaries."""

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support import stalling_signal
from tests.support.diaries import decisions, numbered, trained_steps
from tests.support.in_process import running, train
from tests.support.player import read_diary
from tests.support.processes import START_S
from trainer_service.core.plugins import TRUST_VARIABLE
from trainer_service.learner.ingest import experience_queue
from trainer_service.runs.metadata import find_checkpoints


@pytest.mark.parametrize("lockstep", [False, True], ids=["lag 1", "lag 0"])
def test_every_decision_is_trained_once_or_accounted_for(tmp_path, trained, lockstep, caplog):
    settings = numbered(tmp_path, "--late")
    run = train(settings, workers=[(0, 1), (2,)], lockstep=lockstep)
    assert run.learner.outcome.error is None
    assert "'Late' has several teams" in caplog.text

    for behavior in ("Early", "Late"):
        made = decisions(run, behavior, (0, 1, 2))
        steps = trained_steps(trained[behavior])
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


def test_a_worker_gathers_its_steps_for_as_long_as_the_learner_allows(tmp_path, monkeypatch):
    monkeypatch.setattr(experience_queue, "send_interval_s", lambda workers: 3600.0)
    behavior = {"max_steps": 10**9, "hyperparameters": {"buffer_size": 10**6}}
    with running(numbered(tmp_path, "--slow", 0, behavior=behavior), workers=[(0,)]) as run:
        run.wait_for(lambda: len(decisions(run, "Early")) > 200)
        assert run.behavior("Early").ledger.decisions == 0
    assert run.behavior("Early").ledger.decisions == len(decisions(run, "Early"))


@pytest.mark.parametrize(
    "stall_s",
    [
        pytest.param(0.5, id="briefly"),
        pytest.param(START_S + 0.5, id="past the timeout", marks=pytest.mark.long),
    ],
)
def test_a_stalled_learner_stops_the_players_without_timing_them_out(
    tmp_path, monkeypatch, stall_s
):
    monkeypatch.setenv(TRUST_VARIABLE, stalling_signal.NAME)
    stalling_signal.may_go_on.clear()
    signals = {"reward_signals": {"extrinsic": {}, stalling_signal.NAME: {}}}
    settings = numbered(tmp_path, env={"timeout_wait": START_S}, behavior=signals)

    def have_players_stopped():
        """Parked steps count as decisions but not yet as steps."""
        stats = run.behavior("Early")
        if stats is None or stats.ledger.decisions <= stats.step:
            return False
        return stats.ledger.decisions == len(decisions(run, "Early"))

    with running(settings) as run:
        try:
            run.wait_for(have_players_stopped)
            stalled_at_s = run.learner.stats().elapsed_s
            run.wait_for(lambda: run.learner.stats().elapsed_s > stalled_at_s + stall_s)
            run.wait_for(have_players_stopped)
            stats = run.behavior("Early")
            window = 512 // 8
            assert stats.ledger.decisions < stats.step + window + 5
            assert stats.policy_version == 0
        finally:
            stalling_signal.may_go_on.set()
        assert run.learner.outcome.is_over.wait(60)
    assert run.learner.outcome.error is None
    assert run.behavior("Early").ledger.discarded == {}


def test_a_lesson_reaches_every_player_and_its_reset_cuts_their_trajectories(tmp_path, trained):
    criteria = {
        "behavior": "Early",
        "measure": "progress",
        "threshold": 3e-6,
        "require_reset": True,
    }
    uniform = {"sampler_type": "uniform", "sampler_parameters": {"max_value": 2}}
    lessons = [
        {"name": "first", "value": 1, "completion_criteria": criteria},
        {"name": "second", "value": uniform},
    ]
    settings = numbered(
        tmp_path,
        "--together",
        2,
        behavior={"max_steps": 10**9},
        environment_parameters={"size": {"curriculum": lessons}},
    )

    def decisions_in_second_lesson(player):
        diary = read_diary(run.folder.logs, player)
        told_at = [line for line, entry in enumerate(diary) if "parameters" in entry]
        return len(diary) - told_at[1] if len(told_at) > 1 else 0

    with running(settings, workers=[(0,), (1,)]) as run:
        run.wait_for(lambda: min(map(decisions_in_second_lesson, (0, 1))) > 1000)
    told = [[e for e in read_diary(run.folder.logs, p) if "parameters" in e] for p in (0, 1)]
    for first, second in told:
        assert first["parameters"]["size"][:2] == ["constant", [1]]
        assert second["parameters"]["size"][:2] == ["uniform", [0, 2]]
        assert second["reset"]
    assert told[0][1] != told[1][1], "each player's sampler has a seed of its own"
    assert trained_steps(trained["Early"]), "no step straddles the reset"
    assert 6 <= run.behavior("Early").ledger.discarded["reset_or_crash"] <= 10


def test_lockstep_repeats_itself_bit_for_bit(tmp_path):
    def final_state(run_id, seed):
        options = {"run_id": run_id, "checkpoint_seconds": 0.2 if run_id == "a" else 300}
        settings = numbered(tmp_path, env={"seed": seed}, options=options)
        folder = train(settings).folder.behavior("Early")
        return safetensors.torch.load_file(find_checkpoints(folder)[-1])

    first = final_state("a", 1)
    second = final_state("b", 1)
    other = final_state("c", 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not first["policy.trunk.body.layers.0.weight"].equal(
        other["policy.trunk.body.layers.0.weight"]
    )
