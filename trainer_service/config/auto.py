"""The recipe of `--auto`, which chooses the settings that a behaviour leaves out.

`docs/reference/auto-recipe.md` lists each choice and its reason.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer_service.config.behavior import AUTO_KEYS, ENCODER_KEY, GOAL_KEY, BehaviorSettings
from trainer_service.config.parsing.merging import overlay
from trainer_service.core.specs import BehaviorSpec

CHOSEN_AS_IT_RUNS = (
    "hyperparameters.num_epoch",
    "hyperparameters.steps_per_update",
    "hyperparameters.beta",
    "hyperparameters.magnet",
    "hyperparameters.magnet_steps",
    "self_play.erratic_ratio",
    "self_play.save_steps",
    "self_play.swap_steps",
    "self_play.team_change",
    "behavioral_cloning.samples_per_update",
    "behavioral_cloning.strength",
    "behavioral_cloning.pretraining_batches",
)
"""The keys that differ after a resume although the user has changed nothing."""

_MANY_INPUTS = 64
_MANY_ACTIONS = 6
_GOAL_AS_INPUT = "none"  # A hypernetwork would multiply the model's size by about its width.
_FOR_EVERY_NETWORK = {GOAL_KEY: _GOAL_AS_INPUT, ENCODER_KEY: "auto"}
_CLONED_PER_STEP = 2  # demonstration steps in an epoch of cloning, for each step of the scene
_CLONING_HALF_LIFE = 50_000  # steps
_PRETRAINING_BATCHES = 300
_LEAD_TO_LET_GO = 0.3  # A copy plays a little worse than its original, whose lead is 0.5.
_MIN_BATCH = 64
_USUAL_BATCH = 128
_MIN_MINIBATCHES = 4
_MAX_MINIBATCHES = 8
_STEPS_PER_AGENT = 16  # Shorter trajectories would rely on the critic alone.
_MIN_EPOCHS = 4
_MAX_EPOCHS = 8
_MAX_STEPS_PER_UPDATE = 8.0
_BUSY_SHARE = 0.85  # of the learner's time. The rest is a margin for slower updates.
_MAGNET = 0.2
_MAGNET_UPDATES = 16
_BETA_PER_EPISODE = 0.5
_MAX_BETA = 0.2
_FEW_MOVES = 20
_RAMP_STEPS = 50_000
_EPISODES_PER_SWAP = 8  # With fewer, many snapshots would play at once, each in a batch of its own.
# In a turn-based game, a change of turn between two first moves leaves a game without its opponent.
_MIN_TURN_DECISIONS = 50
_MAX_BUFFER_BYTES = 512 << 20
_MAX_REPLAY_BYTES = 2 << 30
_REPLAYED_STEPS = 1_000_000
_REPLAYED_STEPS_IF_STEERED = 20_000  # Older steps have the rewards of other weights.


class Measurements(NamedTuple):
    """What a run has seen of its scene. A figure is 0 while it is unknown.

    Attributes:
        agents: How many are playing.
        episode_length: In decisions.
        reward_interval: The mean number of an agent's decisions between two rewards.
        steps_in_gradient_step: How many steps the scene can play during one gradient step.
        lead_over_demos: The chance that an agent's episode has a higher return than a recorded
            one, or None while that is unknown.
    """

    agents: int = 0
    episode_length: float = 0.0
    reward_interval: float = 0.0
    steps_in_gradient_step: float = 0.0
    lead_over_demos: float | None = None


_NOTHING_MEASURED = Measurements()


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
        self._starts_untrained = not stored
        self._networks = _stored_networks(stored) if stored else _new_networks(written, spec)
        self._networks["reward_signals"] = _signal_networks(written, stored or {})
        if written.trainer_type != "ppo":
            self._networks["hyperparameters"].pop("shared_critic", None)

    def settings_at(
        self, step: int, measured: Measurements = _NOTHING_MEASURED
    ) -> BehaviorSettings:
        """Return the settings for the update after `step`."""
        written = self._written
        if not written.auto:
            return written
        if written.has_plugin_algorithm:
            chosen = {}
        elif written.hyperparameters.is_on_policy:
            chosen = self._on_policy(step, measured)
        else:
            chosen = self._off_policy(measured)
        data = overlay(self._networks, {"hyperparameters": chosen, "time_horizon": 1000})
        if written.reward_signals.extrinsic:
            gamma = _gamma(measured if chosen else _NOTHING_MEASURED)
            data["reward_signals"]["extrinsic"] = {"gamma": gamma}
        if chosen and written.behavioral_cloning and written.behavioral_cloning.demo_path:
            data["behavioral_cloning"] = self._cloning(step, chosen, measured.lead_over_demos)
        if written.self_play:
            data["self_play"] = choose_self_play(step, measured)
            if self._has_only_choices:
                data["self_play"]["erratic_ratio"] = _erratic_ratio(measured.episode_length)
        return BehaviorSettings.model_validate(overlay(data, written.model_dump()))

    def chooses(self, key: str) -> bool:
        """Whether this is a hyperparameter, or `max_steps`, that the user leaves to `auto`."""
        written = self._written
        is_written = key in written.model_fields_set | written.hyperparameters.model_fields_set
        return written.auto and not is_written

    def _cloning(
        self, step: int, hyperparameters: Mapping[str, Any], lead: float | None
    ) -> dict[str, Any]:
        """Start as a copy of the recordings, and let go of them on the way to their return.

        The strength also falls with the step, in case the recorded return cannot be had.
        """
        if lead is None:
            lead = 0.0 if self._starts_untrained else 1.0
        hold = min(1.0, max(0.0, 1 - lead / _LEAD_TO_LET_GO))
        # Cloning's work follows the scene's steps, however small and frequent the updates are.
        is_on_policy = self._written.hyperparameters.is_on_policy
        new_steps = hyperparameters["buffer_size" if is_on_policy else "steps_per_update"]
        return {
            "strength": hold / (1 + step / _CLONING_HALF_LIFE),
            "pretraining_batches": _PRETRAINING_BATCHES if self._starts_untrained else 0,
            "samples_per_update": round(_CLONED_PER_STEP * new_steps),
            "batch_size": max(_USUAL_BATCH, self._smallest_batch),
        }

    def _on_policy(self, step: int, measured: Measurements) -> dict[str, Any]:
        """Make early updates small and frequent, and let later updates average more steps.

        Sizes are powers of two, since each new batch size needs a new captured step.
        """
        given = self._written.hyperparameters.model_dump(exclude_unset=True)
        wanted = max(4 * math.sqrt(step), _STEPS_PER_AGENT * measured.agents)
        smallest_batch = given.get("batch_size", self._smallest_batch)
        buffer_size = given.get("buffer_size") or max(
            _MIN_MINIBATCHES * smallest_batch,
            _power_of_two(min(wanted, _MAX_BUFFER_BYTES / self._step_bytes)),
        )
        usual_batch = min(_USUAL_BATCH, buffer_size // _MIN_MINIBATCHES)
        batch_size = max(smallest_batch, usual_batch, buffer_size // _MAX_MINIBATCHES)
        chosen = {
            "buffer_size": buffer_size,
            "batch_size": batch_size,
            "num_epoch": _affordable_epochs(given.get("batch_size", batch_size), measured),
            "optimizer": "soap",
            "learning_rate": self._on_policy_learning_rate,
            "learning_rate_schedule": "inverse_sqrt",
            "lambd": self._lambd(measured),
            "beta": self._beta,
            "beta_schedule": "inverse_sqrt",
            "noise_floor": 0.12,
            "epsilon_schedule": "constant",
        }
        if self._written.self_play:
            chosen |= self._against_cycles(step, buffer_size, measured)
        return chosen

    def _against_cycles(
        self, step: int, buffer_size: int, measured: Measurements
    ) -> dict[str, float]:
        """Pull the policy towards its own past, and keep its choices mixed.

        Both slow down the learning of plain skill, so they set in gradually. The entropy bonus is
        earned at every decision and a win only once, so a longer game gets a smaller bonus.
        """
        ramp = min(1.0, max(step, 1) / _RAMP_STEPS)
        beta = self._beta
        if measured.episode_length and self._has_only_choices:
            beta = max(beta, ramp * min(_MAX_BETA, _BETA_PER_EPISODE / measured.episode_length))
        return {
            "magnet": ramp * _MAGNET,
            "magnet_steps": _MAGNET_UPDATES * buffer_size,
            "beta": beta,
        }

    def _lambd(self, measured: Measurements) -> float:
        """Look a fifth of gamma's horizon ahead, and less far if most steps have a reward."""
        gamma = max(signal.gamma for signal in self._written.reward_signals.enabled.values())
        has_dense_rewards = 0 < measured.reward_interval < 2
        return min(0.87 if has_dense_rewards else 0.95, max(0.8, 1 - 5 * (1 - gamma)))

    def _off_policy(self, measured: Measurements) -> dict[str, Any]:
        """Take as many gradient steps as fit in the time that the scene needs anyway."""
        affordable = measured.steps_in_gradient_step / _BUSY_SHARE or _MAX_STEPS_PER_UPDATE
        is_steered = any(limit.by for limit in self._written.stat_limits)
        replayed_steps = _REPLAYED_STEPS_IF_STEERED if is_steered else _REPLAYED_STEPS
        return {
            "buffer_size": min(replayed_steps, _MAX_REPLAY_BYTES // self._step_bytes),
            "batch_size": max(2 * _MIN_BATCH, self._smallest_batch),
            "buffer_init_steps": 1000,
            "steps_per_update": min(_MAX_STEPS_PER_UPDATE, max(1.0, round(affordable, 1))),
            "n_step": 1 if self._written.network_settings.memory else 3,
            "learning_rate": 1e-3,
            "tau": 0.02,
            "init_entcoef": 0.02,
        }

    @property
    def _has_only_choices(self) -> bool:
        return not self._spec.actions.continuous_size

    @property
    def _beta(self) -> float:
        """Reward noise less in a body of many joints, where the joints' noise adds up."""
        return 0.025 if 0 < self._spec.actions.continuous_size < _MANY_ACTIONS else 0.01

    @property
    def _on_policy_learning_rate(self) -> float:
        chosen = self._networks["network_settings"][GOAL_KEY]
        if _has_hypernetwork(self._written, self._spec, chosen):
            return 1e-4  # Each generated weight moves by the sum of many weights' steps.
        return 1e-3

    @property
    def _smallest_batch(self) -> int:
        return max(_MIN_BATCH, 2 * self._written.network_settings.sequence_length)

    @property
    def _step_bytes(self) -> int:
        return max(1, sum(sensor.nbytes for sensor in self._spec.observations))


def choose_self_play(step: int, measured: Measurements) -> dict[str, Any]:
    """Change sides and opponents often, so that every update has a mixture of them."""
    turn_steps = measured.agents * max(_MIN_TURN_DECISIONS, measured.episode_length)
    return {
        "all_teams_learn": True,
        "prioritized": True,
        "play_against_latest_model_ratio": 0.8,
        "window": 12,
        "save_steps": _power_of_two(max(2048, step / 16)),
        "swap_steps": _power_of_two(max(128, _EPISODES_PER_SWAP * measured.episode_length)),
        "team_change": _power_of_two(max(1024, turn_steps)),
    }


def describe_choices(settings: BehaviorSettings) -> str:
    """Format the main settings of the next update for the log."""
    network = settings.network_settings
    sizes = settings.hyperparameters
    for_now = "for now " if sizes.is_on_policy else ""
    return (
        f"{network.num_layers} layers of {network.hidden_units} units, and {for_now}batch_size "
        f"{sizes.batch_size} and buffer_size {sizes.buffer_size}"
    )


def _affordable_epochs(batch_size: int, measured: Measurements) -> int:
    """Take more epochs if they fit in the time that the scene needs anyway."""
    if not measured.steps_in_gradient_step:
        return _MIN_EPOCHS
    epochs = int(_BUSY_SHARE * batch_size / measured.steps_in_gradient_step)
    return min(_MAX_EPOCHS, max(_MIN_EPOCHS, epochs))


def _erratic_ratio(moves: float) -> float:
    """Reach the positions that good play never leads to, and a person does.

    In a game of two moves the entropy bonus reaches them all. In a long game, an opponent with so
    many random moves is merely weak.
    """
    return min(0.3, max(0.0, 0.2 * (moves - 2))) if moves <= _FEW_MOVES else 0.0


def _gamma(measured: Measurements) -> float:
    """Look further ahead than the usual 100 decisions if episodes are long or rewards are rare."""
    if measured.reward_interval > 500:
        return 0.998
    if measured.reward_interval > 200 or measured.episode_length > 500:
        return 0.995
    return 0.99


def _new_networks(written: BehaviorSettings, spec: BehaviorSpec) -> dict[str, Any]:
    width = 128
    if sum(sensor.size for sensor in spec.observations if sensor.is_flat) > _MANY_INPUTS:
        width *= 2
    if _has_hypernetwork(written, spec, _GOAL_AS_INPUT):
        width = 64  # A hypernetwork grows with the cube of its width.
    network = {
        "normalize": True,
        "layer_norm": True,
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
