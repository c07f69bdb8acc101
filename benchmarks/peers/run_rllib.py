"""RLlib's PPO, on a Ray that contacts nothing outside this machine."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.wrappers import TransformReward

from benchmarks.peers import Task, read_task
from workers.pool import quiet_ray


def _train(task: Task, ray_folder: Path) -> None:
    os.environ.update(quiet_ray.environment(ray_folder))
    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.tune.registry import register_env

    def make_env(_options: object) -> gymnasium.Env[Any, Any]:
        return TransformReward(gymnasium.make(task.env), lambda r: task.strength * float(r))

    torch.set_num_threads(1)
    ray.init(address="local", include_dashboard=False, _temp_dir=str(ray_folder / "ray"))
    register_env("task", make_env)
    config: Any = PPOConfig()
    config.environment("task").debugging(seed=task.seed)
    config.env_runners(
        num_env_runners=task.processes,
        num_envs_per_env_runner=task.copies // max(1, task.processes),
    )
    config.rl_module(model_config={"fcnet_hiddens": task.layers, "fcnet_activation": "silu"})
    config.training(
        train_batch_size_per_learner=task.buffer_size,
        minibatch_size=task.batch_size,
        num_epochs=task.num_epoch,
        lr=task.learning_rate,
        entropy_coeff=task.beta,
        clip_param=task.epsilon,
        lambda_=task.lambd,
        gamma=task.gamma,
        use_kl_loss=False,
    )
    algorithm = config.build_algo()
    try:
        for _ in range(task.max_steps // task.buffer_size):
            algorithm.train()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    folder = quiet_ray.make_folder()
    with suppress(KeyboardInterrupt):
        _train(read_task(), folder)
    shutil.rmtree(folder, ignore_errors=True)
