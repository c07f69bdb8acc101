"""The recipe of `--auto`, which chooses the settings that a behaviour leaves out.

`docs/reference/auto-recipe.md` lists each choice and its reason.
"""

import math
from collections.abc import Mapping
from typing import Any

from trainer_service.config.behavior import AUTO_KEYS, ENCODER_KEY, GOAL_KEY, BehaviorSettings
from trainer_service.config.parsing.merging import overlay
from trainer_service.core.specs import BehaviorSpec

_MANY_INPUTS = 64
_GOAL_AS_INPUT = "none"  # A hypernetwork would multiply the model's size by about its width.
_FOR_EVERY_NETWORK = {GOAL_KEY: _GOAL_AS_INPUT, ENCODER_KEY: "auto"}
_CLONED_PER_STEP = 2  # demonstration steps in an epoch of cloning, for each step of the scene
_MIN_BATCH = 64
_MIN_MINIBATCHES = 4
_MAX_MINIBATCHES = 8
_STEPS_PER_AGENT = 16  # Shorter trajectories would rely on the critic alone.
_MAX_BUFFER_BYTES = 512 << 20
_MAX_REPLAY_BYTES = 2 << 30


class Recipe:
    """Completes one behaviour's settings. Without `auto`, the settings stay as they are."""

    def __init__(
        self, written: BehaviorSettings, spec: BehaviorSpec, stored: Mapping[str, Any] | None = None
    ) -> None:
        """Choose the network.

        Args:
            stored: The settings of the checkpoint that the run starts from, whose network is kept.
        """
        self._written = written
        self._spec = spec
        self._networks = _stored_networks(stored) if stored else _new_networks(written, spec)
        self._networks["reward_signals"] = _signal_networks(written, stored or {})
        if written.trainer_type != "ppo":
            self._networks["hyperparameters"].pop("shared_critic", None)

    def settings_at(self, step: int, agents: int = 0) -> BehaviorSettings:
        """Return the settings for the update after `step`, given the number of active agents."""
        written = self._written
        if not written.auto:
            return written
        if written.has_plugin_algorithm:
            chosen = {}
        elif written.hyperparameters.is_on_policy:
            chosen = self._on_policy(step, agents)
        else:
            chosen = self._off_policy()
        data = overlay(self._networks, {"hyperparameters": chosen, "time_horizon": 1000})
        if chosen and written.behavioral_cloning and written.behavioral_cloning.demo_path:
            data["behavioral_cloning"] = {"samples_per_update": self._cloned_steps(chosen)}
        return BehaviorSettings.model_validate(overlay(data, written.model_dump()))

    def _cloned_steps(self, hyperparameters: Mapping[str, Any]) -> int:
        """Tie cloning's work to the scene's steps, however small and frequent the updates are."""
        is_on_policy = self._written.hyperparameters.is_on_policy
        new_steps: int = hyperparameters["buffer_size" if is_on_policy else "steps_per_update"]
        return _CLONED_PER_STEP * new_steps

    def _on_policy(self, step: int, agents: int) -> dict[str, Any]:
        """Make early updates small and frequent, and let later updates average more steps.

        Sizes are powers of two, since each new batch size needs a new captured step.
        """
        given = self._written.hyperparameters.model_dump(exclude_unset=True)
        wanted = max(4 * math.sqrt(step), _STEPS_PER_AGENT * agents)
        smallest_batch = given.get("batch_size", self._smallest_batch)
        buffer_size = given.get("buffer_size") or max(
            _MIN_MINIBATCHES * smallest_batch,
            _power_of_two(min(wanted, _MAX_BUFFER_BYTES / self._step_bytes)),
        )
        gamma = max(signal.gamma for signal in self._written.reward_signals.enabled.values())
        return {
            "buffer_size": buffer_size,
            "batch_size": max(smallest_batch, buffer_size // _MAX_MINIBATCHES),
            "num_epoch": 4,
            "learning_rate": self._on_policy_learning_rate,
            "lambd": min(0.95, max(0.8, 1 - 5 * (1 - gamma))),  # a fifth of gamma's horizon
            "beta": 0.01,
            "epsilon_schedule": "constant",
        }

    def _off_policy(self) -> dict[str, Any]:
        return {
            "buffer_size": min(1_000_000, _MAX_REPLAY_BYTES // self._step_bytes),
            "batch_size": max(2 * _MIN_BATCH, self._smallest_batch),
            "buffer_init_steps": 1000,
            "steps_per_update": 8,
            "learning_rate": 1e-3,
            "tau": 0.05,
            "init_entcoef": 0.1,
        }

    @property
    def _on_policy_learning_rate(self) -> float:
        chosen = self._networks["network_settings"][GOAL_KEY]
        if _has_hypernetwork(self._written, self._spec, chosen):
            return 1e-4  # Each generated weight moves by the sum of many weights' steps.
        sensors = self._spec.observations
        # Attention that is steered by a goal can collapse at the usual rate. Without a goal, the
        # lower rate only learns more slowly.
        has_goal = any(sensor.is_goal for sensor in sensors)
        has_attention = any(sensor.is_buffer for sensor in sensors)
        return 3e-4 if has_goal and has_attention else 1e-3

    @property
    def _smallest_batch(self) -> int:
        return max(_MIN_BATCH, 2 * self._written.network_settings.sequence_length)

    @property
    def _step_bytes(self) -> int:
        return max(1, sum(sensor.nbytes for sensor in self._spec.observations))


def describe_choices(settings: BehaviorSettings) -> str:
    """Format the main settings of the next update for the log."""
    network = settings.network_settings
    sizes = settings.hyperparameters
    for_now = "for now " if sizes.is_on_policy else ""
    return (
        f"{network.num_layers} layers of {network.hidden_units} units, and {for_now}batch_size "
        f"{sizes.batch_size} and buffer_size {sizes.buffer_size}"
    )


def _new_networks(written: BehaviorSettings, spec: BehaviorSpec) -> dict[str, Any]:
    is_on_policy = written.hyperparameters.is_on_policy
    width = 128 if is_on_policy else 64  # SAC trains four networks, and far more often.
    if sum(sensor.size for sensor in spec.observations if sensor.is_flat) > _MANY_INPUTS:
        width *= 2
    if _has_hypernetwork(written, spec, _GOAL_AS_INPUT):
        width = 64  # A hypernetwork grows with the cube of its width.
    network = {
        "normalize": True,
        "layer_norm": is_on_policy,
        "hidden_units": width,
        "num_layers": 2,
        **_FOR_EVERY_NETWORK,
    }
    hyperparameters = {"normalize_returns": True}
    if any(sensor.is_image or sensor.is_buffer for sensor in spec.observations):
        # These sensors' encoders are nearly all of the arithmetic, which sharing halves.
        hyperparameters["shared_critic"] = True
    return {"network_settings": network, "hyperparameters": hyperparameters}


def _stored_networks(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the settings that decide which tensors exist. A missing key was off when stored."""
    network = stored["network_settings"]
    hyperparameters = stored["hyperparameters"]
    switches = ("normalize_returns", "shared_critic")
    keys = AUTO_KEYS["network_settings"] & network.keys()
    return {
        "network_settings": _FOR_EVERY_NETWORK | {key: network[key] for key in keys},
        "hyperparameters": {key: True for key in switches if hyperparameters.get(key)},
    }


def _signal_networks(written: BehaviorSettings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Choose how each reward signal that has a network reads a goal and an image."""
    signals = {}
    for key in written.reward_signals.by_key:
        if key != "extrinsic":
            network = stored.get("reward_signals", {}).get(key, {}).get("network_settings", {})
            chosen = {name: network.get(name, value) for name, value in _FOR_EVERY_NETWORK.items()}
            signals[key] = {"network_settings": chosen}
    return signals


def _has_hypernetwork(written: BehaviorSettings, spec: BehaviorSpec, chosen: str) -> bool:
    """`chosen` is the `goal_conditioning_type` that holds unless one is written."""
    conditioning = written.network_settings.model_dump(exclude_unset=True).get(GOAL_KEY, chosen)
    return conditioning == "hyper" and any(sensor.is_goal for sensor in spec.observations)


def _power_of_two(number: float) -> int:
    return 1 << round(math.log2(max(1, number)))
