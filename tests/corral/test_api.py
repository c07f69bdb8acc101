"""`corral.train`."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import corral
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_run_spec
from tests.support.processes import ENDLESS, wait_until
from workers.pool import pool

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.yaml").write_text(ENDLESS.replace("1e9", "2000"))


def test_one_process_trains_again_and_again_from_any_thread(tmp_path):
    before = signal.getsignal(signal.SIGINT), torch.get_num_threads(), psutil.Process().children()
    flags = {"env": "builtin:ball", "num_workers": 0, "seed": 1, "no_graphics": False}
    changes = {"default_settings.max_steps": np.float32(5000), "default_settings.time_horizon": 7}
    first = corral.train("short.yaml", **flags)
    with ThreadPoolExecutor() as threads:
        second = threads.submit(
            corral.train, "short.yaml", run_id="-b", set=changes, **flags
        ).result()
    for result, name in ((first, "ppo"), (second, "-b")):
        assert result.models == {"Ball": tmp_path / "results" / name / "Ball.onnx"}
        assert (result.stats.state, result.stats.behaviors["Ball"].step >= 2000) == (
            "finished",
            True,
        )
    assert "time_horizon: 7\n" in (second.folder / "configuration.yaml").read_text()
    assert second.best_models["Ball"].name == "Ball-best.onnx"
    assert before == (
        signal.getsignal(signal.SIGINT),
        torch.get_num_threads(),
        psutil.Process().children(),
    )


def test_python_values_reach_the_run_spec():
    flags = {
        "env": Path("Game"),
        "env_args": ["--level", 2],
        "num_envs": np.int64(4),
        "num_workers": np.int64(2),
        "policy_lag": 0,
        "torch_device": "cpu",
        "token_file": Path("token"),
        "target_reward": np.float32(0.1),
        "force": True,
        "seed": None,
        "listen": False,
    }
    spec = resolve_run_spec(RunRequest.from_keywords(Path("short.yaml"), flags), environ={})
    settings = spec.settings
    env = spec.settings.env_settings
    assert (env.env_path, env.env_args, env.num_envs) == ("Game", ("--level", "2"), 4)
    assert (spec.workers.num_workers, spec.lockstep) == (2, True)
    assert (spec.network.token_file, spec.network.listen) == (Path("token"), None)
    assert (settings.torch_settings.device, settings.checkpoint_settings.force) == ("cpu", True)
    assert settings.default_settings.target_reward == 0.1


def test_a_ray_that_is_late_is_done_without(monkeypatch, caplog):
    monkeypatch.setattr(pool, "RAY_START_TIMEOUT_S", 0.0)
    assert corral.train("short.yaml", env="builtin:ball").stats.state == "finished"
    assert "Starting Ray took over 0 s" in caplog.text


def test_ctrl_c_is_raised_once_the_run_is_saved(tmp_path):
    def interrupt():
        wait_until((tmp_path / "results/ppo/configuration.yaml").exists)
        signal.raise_signal(signal.SIGINT)

    (tmp_path / "endless.yaml").write_text(ENDLESS)
    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
        _ = (
            threads.submit(interrupt),
            corral.train("endless.yaml", env="builtin:ball", num_workers=0),
        )
    assert (tmp_path / "results/ppo/Ball.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_env": 2}, "--num-envs"),
        ({"metrics_prot": None}, r"Did you mean --metrics-port\?"),
        ({"assignments": ["debug=true"]}, "No such option: --assignments"),
        ({"metrics_port": 0}, "--metrics-port: .* greater than or equal to 1"),
        ({"policy_lag": 2}, "--policy-lag: "),
        ({"num_workers": 1.5}, "--num-workers: .* integer"),
        ({"num_envs": "many"}, "--num-envs: "),
        ({"force": "no"}, "--force takes True or False"),
        ({"run_id": True}, "--run-id takes a value"),
        ({"num_envs": 2}, "the Editor is one player"),
        ({"num_envs": "auto"}, "the Editor is one player"),
        ({"num_envs": "auto", "env": "G", "num_workers": 1}, "leave out --num-workers"),
        ({"num_envs": "auto", "env": "G", "policy_lag": 0}, "goes by the clock"),
        ({"env_args": "--level 2"}, "a list of words"),
        ({"auto_resume": True, "force": True}, "Give only one"),
        ({"target_reward": "high"}, "--target-reward: "),
        ({"set": ["debug=true"]}, "set is a dict"),
        ({"tls_cert": "a.pem"}, "go together"),
        ({"cpus_per_env": 2}, "need --ray-address"),
        ({"ray_address": "auto"}, "A cluster needs --env"),
        ({"ray_address": "http://head:8265", "env": "G"}, "use corral submit"),
        ({"ray_address": "auto", "env": "G", "gpus_per_env": "nan"}, "must be 0, or from"),
        ({"ray_address": "auto", "env": "G", "worker_device": "cuda"}, "needs --gpus-per-env"),
        ({"env": "builtin:ball", "run_id": "../up"}, "inside the results folder"),
    ],
)
def test_a_mistake_is_a_corral_error(flags, message):
    with pytest.raises(corral.CorralError, match=message):
        corral.train("short.yaml", **flags)
