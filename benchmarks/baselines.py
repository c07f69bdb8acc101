"""Stable-Baselines3's PPO on a Gymnasium task, with the settings of a corral configuration."""

import argparse
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import SupportsFloat

import gymnasium
import torch
from gymnasium.wrappers import TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from trainer_service.algorithms.optimizer import scheduled
from trainer_service.config.algorithms import PPOSettings
from trainer_service.config.loading import load_configuration


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("config", type=Path)
    parser.add_argument("--env", required=True, help="gym:MODULE:ID")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_known_args()[0]
    settings = load_configuration(options.config).settings
    (behavior,) = settings.behaviors.values()
    ppo, network = behavior.hyperparameters, behavior.network_settings
    extrinsic, copies = behavior.reward_signals.extrinsic, settings.env_settings.num_areas
    assert isinstance(ppo, PPOSettings)
    assert extrinsic is not None

    def schedule_value(schedule: str, start: float, end: float, left: float) -> float:
        return scheduled(schedule, start, end, 1 - left)

    def scale_reward(reward: SupportsFloat) -> float:
        return extrinsic.strength * float(reward)

    torch.set_num_threads(1)  # With more, it is slower on networks this small.
    make = partial(gymnasium.make, options.env.removeprefix("gym:"))
    envs = DummyVecEnv([lambda: TransformReward(make(), scale_reward)] * copies)
    model = PPO(
        "MlpPolicy",
        VecNormalize(envs, norm_obs=network.normalize, norm_reward=False, clip_obs=5),
        learning_rate=partial(schedule_value, ppo.learning_rate_schedule, ppo.learning_rate, 1e-10),
        clip_range=partial(schedule_value, ppo.epsilon_schedule, ppo.epsilon, 0.1),
        n_steps=ppo.buffer_size // copies,
        batch_size=ppo.batch_size,
        n_epochs=ppo.num_epoch,
        gamma=extrinsic.gamma,
        gae_lambda=ppo.lambd,
        ent_coef=ppo.beta,
        policy_kwargs={
            "net_arch": [network.hidden_units] * network.num_layers,
            "activation_fn": torch.nn.SiLU,
        },
        seed=options.seed,
        device="cpu",
    )
    with suppress(KeyboardInterrupt):
        model.learn(behavior.max_steps)


if __name__ == "__main__":
    _main()
