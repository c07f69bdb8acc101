"""Sample Factory's PPO. It has no Swish, so its layers use ELU."""

import os
import signal
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
import psutil
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import run_rl
from typing_extensions import override

from benchmarks.peers import Task, read_task


def _forward_attribute(wrapper: Any, name: str) -> Any:
    """Sample Factory reads these through its wrappers, which Gymnasium 1.0 stopped allowing."""
    if name not in ("num_agents", "is_multiagent"):
        raise AttributeError(name)
    return getattr(wrapper.env, name)


gymnasium.Wrapper.__getattr__ = _forward_attribute  # type: ignore[attr-defined]


class _Copies(gymnasium.Env[Any, Any]):
    """A worker's copies as the agents of one environment, which Sample Factory steps fastest."""

    is_multiagent = True

    def __init__(self, name: str, copies: int, *_arguments: Any, **_options: Any) -> None:
        self.num_agents = copies
        self._vector = gymnasium.vector.SyncVectorEnv(
            [partial(gymnasium.make, name)] * copies, autoreset_mode="SameStep"
        )
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space

    @override
    def reset(self, **options: Any) -> Any:
        return self._vector.reset(**options)[0], {}

    @override
    def step(self, action: Any) -> Any:
        return *self._vector.step(action)[:4], {}


def _train(task: Task) -> None:
    workers = max(1, task.processes)
    options = {
        "env": "task",
        "seed": task.seed,
        "device": "cpu",
        "serial_mode": not task.processes,
        "async_rl": bool(task.processes),
        "batched_sampling": True,
        "num_workers": workers,
        "num_envs_per_worker": 1,
        "worker_num_splits": 1,
        "rollout": task.buffer_size // task.copies,
        "batch_size": task.batch_size,
        "num_batches_per_epoch": task.buffer_size // task.batch_size,
        "num_epochs": task.num_epoch,
        "shuffle_minibatches": True,
        "learning_rate": task.learning_rate,
        "exploration_loss_coeff": task.beta,
        "ppo_clip_ratio": task.epsilon,
        "gae_lambda": task.lambd,
        "gamma": task.gamma,
        "reward_scale": task.strength,
        "use_rnn": False,
        "recurrence": 1,
        "actor_critic_share_weights": False,
        "decorrelate_envs_on_one_worker": False,
        "decorrelate_experience_max_seconds": 0,
        "train_for_env_steps": task.max_steps,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--encoder_mlp_layers", *map(str, task.layers)]
    register_env("task", partial(_Copies, task.env, task.copies // workers))
    run_rl(parse_full_cfg(parse_sf_args(flags)[0], flags))


def _exit_at_once(*_arguments: object) -> None:
    """Sample Factory's own handling of Ctrl-C can hang, and a race needs nothing saved."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, _exit_at_once)
    _train(read_task())
