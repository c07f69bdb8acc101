"""`corral.start`, `corral.evaluate`, and a notebook's progress."""

import logging
import shutil
import sys

import pytest

import corral
from tests.support.processes import ROOT, posix_only, python, wait_until

pytestmark = pytest.mark.slow

BALL = {"env": "builtin:ball", "num_workers": 0}


def config(max_steps):
    return {"behaviors": {"Ball": {"auto": True, "max_steps": max_steps, "summary_freq": 500}}}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_runs_go_on_side_by_side(caplog):
    caplog.set_level(logging.INFO)
    with (
        corral.start(config(3000), run_id="short", **BALL) as short,
        corral.start(config(1e9), run_id="endless", target_frame_rate=80, **BALL) as endless,
    ):
        assert [each.step for each in short.summaries()] == list(range(500, 3001, 500))
        result = short.wait()
        assert (result.stats.state, len(result.stats.history)) == ("finished", 6)
        assert result.models["Ball"].exists()

        with pytest.raises(TimeoutError):
            endless.wait(timeout_s=0.01)
        next(endless.summaries())
        with corral.Client(endless.folder) as client:
            client.pause()
        wait_until(lambda: endless.stats().state == "paused")
        assert endless.stop().stats.state == "stopped"
    assert not endless.is_running
    assert "Connected to Ball" in caplog.text
    with pytest.raises(corral.CorralError, match="No run is live"):
        corral.Client(endless.folder)

    (score,) = corral.evaluate(result.folder, env="builtin:ball", episodes=5, seed=1)
    assert (score.behavior, len(score.episodes), score.reward.samples) == ("Ball", 5, 5)
    with pytest.raises(corral.CorralError, match="takes"):
        corral.evaluate(result.folder, env="builtin:ferry")


def test_a_mistake_is_raised_at_once_and_a_failure_by_wait():
    with pytest.raises(corral.CorralError, match=r"config\['behaviors'\]\['Ball'\]\['max_step'\]"):
        corral.start({"behaviors": {"Ball": {"max_step": 1}}}, **BALL)
    run = corral.start(config(100), env="builtin:ferry", num_workers=0)
    with pytest.raises(corral.CorralError, match="has a behavior named 'Ferry'"):
        run.wait()


def test_a_run_saves_and_ends_when_its_script_is_killed(commands, tmp_path):
    script = (
        f"import corral; run = corral.start({config(1e9)}, **{BALL}); next(run.summaries()); "
        "print('training', flush=True); run.wait()"
    )
    started = commands.start(program=python(script))
    started.wait_to_say("training")
    started.process.kill()
    wait_until(lambda: not commands.leftovers())
    assert (tmp_path / "results/ppo/Ball.onnx").exists()


@posix_only("fork")
def test_a_script_that_has_forked_stops_a_run_of_the_plugin_beside_it(commands, tmp_path):
    (tmp_path / "lib").mkdir()
    shutil.copy(ROOT / "examples/plugins/corral_examples/a2c.py", tmp_path / "lib")
    (tmp_path / "lib/go.py").write_text(
        "import multiprocessing, corral\n"
        "config = {'default_settings': {'trainer_type': 'a2c:A2C', 'max_steps': 1e9}}\n"
        f"run = corral.start(config, **{BALL}); run.stats()\n"
        "with multiprocessing.get_context('fork').Pool(1): print(run.stop().stats.state)"
    )
    assert "stopped" in commands.succeed(program=[sys.executable, "lib/go.py"])
