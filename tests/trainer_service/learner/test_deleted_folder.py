"""A run whose folder is deleted puts it back, unless another run has claimed the path by then."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.data import make_spec, random_trajectories
from tests.support.in_process import run_settings, running
from tests.support.processes import PATIENCE_S, posix_only
from tests.support.results import contents, stale_models
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Delivery, Hello, Report
from trainer_service.runs.checkpoint import read_newest
from trainer_service.runs.run_folder import RunFolder

pytestmark = posix_only("way to remove a folder whose files are open")

STEPS = 40
BEHAVIOR = {"max_steps": 3 * STEPS, "summary_freq": STEPS}


@pytest.fixture
def settings(tmp_path):
    return run_settings(tmp_path, behavior=BEHAVIOR, environment_parameters={"size": 1})


def send(run, worker, name, episodes=1):
    """Deliver episodes that each end in a summary, and wait until the learner has taken them."""
    spec = make_spec(name=name)
    step_before = getattr(run.behavior(name), "step", 0)
    delivery = Delivery(name, STEPS, random_trajectories(spec, STEPS).rows)
    run.learner.receive(worker, Report((spec,), (delivery,) * episodes))
    run.wait_for(lambda: getattr(run.behavior(name), "step", 0) == step_before + episodes * STEPS)


def delete(run):
    run.folder.path.rename(run.folder.path.with_name("trash"))


def join(run):
    return run.learner.join(Hello((0,), is_essential=False))


def test_the_next_save_puts_back_the_lease_the_curves_and_every_behavior(settings):
    with running(settings, workers=()) as run:
        worker = join(run)
        send(run, worker, "Slow")
        send(run, worker, "Done", episodes=3)
        run.wait_for(run.folder.model("Done").exists)
        run.learner.checkpoint()
        run.folder.publish_address("127.0.0.1:1", 1, authority=None)
        delete(run)

        run.learner.receive(worker, Report(wants_checkpoint=True))  # Only Slow is still training.
        run.wait_for(
            lambda: run.folder.model("Slow").exists() and run.folder.model("Done").exists()
        )
        second = RunFolder.at(run.folder.path)
        assert second.live_address() == "127.0.0.1:1"
        resume = settings.checkpoint_settings.model_copy(update={"resume": True})
        with pytest.raises(CorralError, match="is still running"), second.claim(resume):
            pass
        run.learner.leave(worker)

    assert (run.learner.outcome.error, stale_models(run.folder.path)) == (None, [])
    assert read_newest(run.folder.behavior("Done")).metadata.step == 3 * STEPS
    assert run.folder.configuration.exists()
    assert f"Slow,{STEPS}," in run.folder.stats_csv.read_text()
    events = EventAccumulator(str(run.folder.behavior("Slow"))).Reload()
    assert [each.step for each in events.Scalars("Environment/Lesson Number/size")] == [STEPS]


def test_the_end_of_the_run_saves_again_a_behavior_that_had_finished(settings):
    with running(settings, workers=()) as run:
        worker = join(run)
        send(run, worker, "Done", episodes=3)
        assert run.learner.outcome.is_over.wait(PATIENCE_S)
        run.wait_for(run.folder.result.exists)
        delete(run)
        run.learner.leave(worker)
    assert (run.learner.outcome.error, stale_models(run.folder.path)) == (None, [])
    assert run.folder.configuration.exists()


def test_a_run_writes_nothing_into_its_path_once_another_run_has_claimed_it(settings, caplog):
    with running(settings, workers=()) as run:
        worker = join(run)
        send(run, worker, "Agent")
        run.wait_for(lambda: f"Agent,{STEPS}," in run.folder.stats_csv.read_text())
        delete(run)
        with RunFolder.at(run.folder.path).claim(settings.checkpoint_settings):
            claimed = contents(run.folder.path, without="")
            delivery = Delivery("Agent", STEPS, random_trajectories(steps=STEPS).rows)
            run.learner.receive(worker, Report(deliveries=(delivery,)))
            assert run.learner.outcome.is_over.wait(PATIENCE_S)
            assert contents(run.folder.path, without="") == claimed
        run.learner.leave(worker)

    assert "taken the run over" in str(run.learner.outcome.error)
    assert contents(run.folder.path, without="").keys() == claimed.keys()
    rescued = run.folder.path.with_name("ppo-rescued-1")
    assert f"It is saved in {rescued} instead" in caplog.text
    assert read_newest(rescued / "Agent").metadata.step == 2 * STEPS
