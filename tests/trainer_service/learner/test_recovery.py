"""Bad updates, damaged checkpoints, and resuming to the very bit."""

import logging
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from tests.support.data import MEMORY, SPEC, make_settings, random_trajectories
from tests.support.demos import record, write_demo
from tests.support.diaries import numbered
from tests.support.in_process import run_settings, running, train
from tests.support.processes import PATIENCE_S, wait_until
from trainer_service.algorithms.ppo import PPO
from trainer_service.config.loading import load_configuration
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Delivery, Hello, Report
from trainer_service.learner.ingest.connection import Connection
from trainer_service.learner.saver import SaveSchedule
from trainer_service.runs.checkpoint import read_checkpoint, read_newest
from trainer_service.runs.metadata import find_checkpoints, read_metadata

FORMAT_1 = Path(__file__).parents[2] / "fixtures/format-1"


def checkpoints(run, behavior="Ferry"):
    return find_checkpoints(run.folder.behavior(behavior))


def test_an_update_gives_the_same_weights_with_and_without_a_resume_before_it(tmp_path):
    rng = np.random.default_rng(9)
    records = [record(rng.normal(), rng.uniform(-1, 1, 2), (n % 3, n % 2)) for n in range(41)]
    demo = write_demo(tmp_path / "expert.demo", records, SPEC.actions)
    small = {"network_settings": {"hidden_units": 8, "normalize": True}}
    behavior = make_settings(
        hyperparameters={"batch_size": 8, "buffer_size": 40},
        network_settings={"hidden_units": 16, "normalize": True, "memory": MEMORY},
        reward_signals={
            "extrinsic": {},
            "curiosity": small,
            "rnd": small,
            "gail": small | {"demo_path": demo, "use_vail": True},
        },
        behavioral_cloning={"demo_path": demo, "steps": 1000},
        max_steps=200,
    )

    def feed(run_id, batches, resume=False):
        settings = RunSettings(
            default_settings=behavior,
            env_settings={"seed": 2 if resume else 1},
            checkpoint_settings={"results_dir": tmp_path, "run_id": run_id, "resume": resume},
        )
        with running(settings, workers=()) as run:
            worker = run.learner.join(Hello((0,)))
            for seed in batches:
                rows = random_trajectories(memory_size=6, seed=seed).rows
                run.learner.receive(worker, Report((SPEC,), (Delivery(SPEC.name, 40, rows),)))
                run.wait_for(
                    lambda seed=seed: (
                        getattr(run.behavior(SPEC.name), "policy_version", 0) == seed + 1
                    )
                )
            run.learner.leave(worker)
        return read_newest(run.folder.behavior(SPEC.name)).tensors

    straight = feed("straight", [0, 1])
    halfway = feed("resumed", [0])
    np.testing.assert_equal(feed("resumed", [1], resume=True), straight)
    assert {name.split(".")[1] for name in straight if "signals" in name} == {
        "curiosity",
        "gail",
        "rnd",
    }
    assert not np.array_equal(
        halfway["policy.heads.continuous.log_std"], straight["policy.heads.continuous.log_std"]
    )


@pytest.fixture
def released(tmp_path):
    """Makes settings that resume a copy of the run that stands for checkpoint format 1."""
    shutil.copytree(FORMAT_1, tmp_path / "format-1")

    def settings(**changes):
        flags = {
            "checkpoint_settings": {"results_dir": tmp_path, "run_id": "format-1", "resume": True},
            "behaviors": {"Ferry": changes},
        }
        return load_configuration(FORMAT_1 / "configuration.yaml", flags).settings

    return settings


def test_a_run_of_format_1_opens_whole(released, caplog):
    caplog.set_level(logging.INFO)
    (original,) = find_checkpoints(FORMAT_1 / "Ferry")[-1:]
    run = train(released())
    before = read_checkpoint(original)
    after = read_newest(run.folder.behavior("Ferry"))
    assert after.metadata.created > before.metadata.created
    added = {f"policy.normalizer.sensors.{i}.skipped": [0] * size for i, size in enumerate((3, 2))}
    np.testing.assert_equal(after.tensors, safetensors.numpy.load_file(original) | added)
    assert [summary.step for summary in after.history] == [500, 1000, 1500]
    stats = run.learner.stats()
    assert (stats.lessons, stats.behaviors["Ferry"].step) == (
        {"distance": 1},
        before.metadata.step,
    )
    assert stats.behaviors["Ferry"].ledger.trained == before.metadata.ledger.trained > 0
    (warning,) = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "has reached its max_steps" in warning.message
    assert "Changed in" not in caplog.text


def test_a_resume_takes_new_settings_and_lists_them(released, caplog):
    caplog.set_level(logging.INFO)
    changes = {"learning_rate": 0.002, "learning_rate_schedule": "constant"}
    run = train(released(max_steps=3600, hyperparameters=changes))
    assert "hyperparameters.learning_rate from 0.0003 to 0.002; " in caplog.text
    assert "max_steps from 1500 to 3600" in caplog.text
    rates = [each.scalars.get("Policy/Learning Rate") for each in run.learner.stats(0).history[3:]]
    assert set(rates) - {None} == {0.002}


def test_a_resume_may_gain_a_reward_signal(released, caplog):
    run = train(released(max_steps=2100, reward_signals={"rnd": {}}))
    assert run.learner.outcome.error is None
    assert "start afresh, as does Adam: critic.heads.rnd, signals.rnd" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network_settings": {"normalize": False}}, "normalize from true to false"),
        ({"hyperparameters": {"shared_critic": True}}, "shared_critic from false to true"),
        (
            {"reward_signals": {"curiosity": {"network_settings": {"num_layers": 3}}}},
            "curiosity.network_settings.num_layers from 1 to 3",
        ),
    ],
)
def test_a_resume_with_another_network_is_refused_before_any_player_starts(
    released, changes, message
):
    with pytest.raises(CorralError, match=message), running(released(**changes), workers=()):
        pass


def test_a_resume_with_other_sensors_is_refused(tmp_path):
    first = train(run_settings(tmp_path, behavior={"max_steps": 1}))
    first.folder.behavior("Ferry").rename(first.folder.behavior("Early"))
    error = str(train(numbered(tmp_path, options={"resume": True})).learner.outcome.error)
    assert "differs from its checkpoint's: sensor 0 ('player') is [1], not [3]" in error


def flip_a_bit(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: flip_a_bit(content, len(content) - 9),
        lambda content: flip_a_bit(content, content.index(b"policy_version") + 17),
        lambda content: flip_a_bit(content, content.index(b"format_version") + 17),
        lambda content: flip_a_bit(content, content.index(b'"history"') + 2),
    ],
    ids=["empty", "cut short", "a bit in a tensor", "in the header", "in the version", "in a key"],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(released, tmp_path, caplog, damage):
    caplog.set_level(logging.INFO)
    previous, newest = find_checkpoints(tmp_path / "format-1/Ferry")
    content = damage(newest.read_bytes())
    newest.write_bytes(content)
    (tmp_path / "format-1/run_logs/training_status.json").write_text("{ cut sho")
    run = train(released())
    assert run.learner.outcome.error is None
    assert f"Using the previous one, {previous.name}." in caplog.text
    assert f"Resuming Ferry from step {previous.stem.split('-')[1]}." in caplog.text
    assert newest.with_suffix(".damaged").read_bytes() == content


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_afresh(released, tmp_path):
    found = find_checkpoints(tmp_path / "format-1/Ferry")
    for path in found:
        path.write_bytes(b"")
    with pytest.raises(CorralError, match="no earlier checkpoint"):
        train(released())
    assert all(path.exists() for path in found)


def test_checkpoints_by_time_do_not_oust_those_by_steps(tmp_path):
    behavior = {"max_steps": 10**9, "checkpoint_interval": 10**9, "keep_checkpoints": 1}
    with running(run_settings(tmp_path, None, behavior, {"checkpoint_seconds": 0.1})) as run:
        run.wait_for(lambda: run.behavior("Ferry"))
        lasting = run.learner.checkpoint()["Ferry"]
        seen = set()
        run.wait_for(lambda: seen.update(checkpoints(run)) or len(seen) > 6)
        assert checkpoints(run)[0].name == f"Ferry-{lasting}.safetensors"
    assert [read_metadata(path).is_interim for path in checkpoints(run)] == [True, False]


def test_a_save_is_due_by_steps_or_time_and_stays_owed_after_a_failure():
    clock = SimpleNamespace(now_s=0.0)
    saves = SaveSchedule(50, interval=100, seconds=300, clock=lambda: clock.now_s)
    assert (saves.is_due(99), saves.is_due(120), saves.is_interim) == (False, True, False)
    saves.record_start(120, is_interim=False)
    saves.record_failure(is_interim=False)
    assert not saves.is_due(130)
    clock.now_s += 10
    assert (saves.is_due(130), saves.is_interim) == (True, False)
    saves.record_start(130, is_interim=False)
    saves.record_success()
    clock.now_s += 300
    assert (saves.is_due(130), saves.is_due(131), saves.is_interim) == (False, True, True)


@pytest.fixture
def published(monkeypatch):
    """All weights that the workers were sent."""
    sent = []
    send = Connection.send

    def spy(self, message):
        sent.extend(message.weights.values())
        send(self, message)

    monkeypatch.setattr(Connection, "send", spy)
    return sent


def test_a_bad_update_is_rolled_back_unpublished_and_training_goes_on(
    tmp_path, replace_ppo, published, caplog
):
    starts = []  # the weights before each update

    class PoisonedPPO(PPO):
        def prepare(self, trajectories, progress):
            starts.append(self.policy.dump_weights())
            return super().prepare(trajectories, progress)

        def update(self, minibatch):
            if len(starts) in (2, 3, 5):
                time.sleep(0.03)  # Interim weights come due a tenth of a second into an update.
                minibatch.data.weighted_advantages[minibatch.indices.steps[0]] = float("nan")
            return super().update(minibatch)

    replace_ppo(PoisonedPPO)
    run = train(run_settings(tmp_path, behavior={"max_steps": 6000}), lockstep=False)
    stats = run.behavior("Ferry")
    saved = read_checkpoint(checkpoints(run)[-1]).tensors
    assert (run.learner.outcome.error, stats.policy_version) == (None, len(starts) - 3)
    assert caplog.text.count("rolled back: Losses/Policy Loss was NaN") == 3
    assert starts[0] != starts[1] == starts[2] == starts[3] != starts[4] == starts[5]
    assert stats.ledger.discarded["rolled_back"] >= 3 * 512
    assert saved["policy.normalizer.sensors.0.count"] == stats.ledger.trained + 1
    for tensors in (saved, *(safetensors.numpy.load(each.safetensors) for each in published)):
        assert all(np.isfinite(tensor).all() for tensor in tensors.values())


def test_repeated_divergence_stops_the_run_with_its_last_sound_weights(tmp_path):
    behavior = {"reward_signals": {"extrinsic": {"strength": 1e38}}}
    run = train(run_settings(tmp_path, behavior=behavior))
    assert "diverged: in 3 updates in a row" in str(run.learner.outcome.error)
    saved = read_checkpoint(*checkpoints(run))
    assert (saved.metadata.policy_version, saved.tensors["adam.step"]) == (0, 0)


def test_a_learner_that_is_far_too_slow_gains_neither_steps_nor_lag(tmp_path, replace_ppo):
    """Each update lasts until the workers have sent all the steps that they may."""
    has_begun = threading.Semaphore(0)
    may_go_on = threading.Semaphore(0)
    behavior = {
        "max_steps": 10**9,
        "hyperparameters": {"batch_size": 64, "buffer_size": 64},
        "time_horizon": 4,
    }

    class SlowPPO(PPO):
        def prepare(self, trajectories, progress):
            has_begun.release()
            assert may_go_on.acquire(timeout=PATIENCE_S)
            return super().prepare(trajectories, progress)

    def stats_once_the_workers_wait():
        decisions = []

        def have_stopped():
            stats = run.behavior("Ferry")
            decisions.append(stats.ledger.decisions)
            is_holding_steps = stats.ledger.decisions > stats.step
            return is_holding_steps and decisions[-3:].count(decisions[-1]) == 3

        wait_until(have_stopped)
        return run.behavior("Ferry")

    replace_ppo(SlowPPO)
    seen = []
    with running(run_settings(tmp_path, behavior=behavior), workers=[(0,), (1,)]) as run:
        try:
            for _ in range(12):
                assert has_begun.acquire(timeout=PATIENCE_S)
                seen.append(stats_once_the_workers_wait())
                may_go_on.release()
        finally:
            may_go_on.release(1000)
    # Two buffers, the windows, and each agent's open trajectory.
    assert max(stats.ledger.buffered for stats in seen) < 500
    assert max(stats.lag for stats in seen) < 4
    assert seen[-1].ledger.discarded == {}
