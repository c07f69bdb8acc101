"""Stable-Baselines3's PPO."""

from contextlib import suppress
from typing import Any

import gymnasium
import torch
from gymnasium.wrappers import TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.peers import Task, read_task


def _train(task: Task) -> None:
    def make_env() -> gymnasium.Env[Any, Any]:
        return TransformReward(gymnasium.make(task.env), lambda r: task.strength * float(r))

    torch.set_num_threads(1)  # With more, it is slower on networks this small.
    PPO(
        "MlpPolicy",
        # Its other vector environment has a process for each copy, and is slower.
        VecNormalize(DummyVecEnv([make_env] * task.copies), norm_reward=False, clip_obs=5),
        learning_rate=lambda share_left: task.learning_rate * share_left,
        clip_range=task.epsilon,
        n_steps=task.buffer_size // task.copies,
        batch_size=task.batch_size,
        n_epochs=task.num_epoch,
        gamma=task.gamma,
        gae_lambda=task.lambd,
        ent_coef=task.beta,
        policy_kwargs={"net_arch": task.layers, "activation_fn": torch.nn.SiLU},
        seed=task.seed,
        device="cpu",
    ).learn(task.max_steps)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _train(read_task())
