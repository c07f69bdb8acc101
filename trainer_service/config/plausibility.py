"""Settings that are valid but cannot work."""

from collections.abc import Iterator

from trainer_service.config.algorithms import OnPolicySettings, SACSettings
from trainer_service.config.behavior import BehaviorSettings, SettingPath

_MAX_LEARNING_RATE = 0.05


def find_implausible_settings(settings: BehaviorSettings) -> Iterator[tuple[SettingPath, str]]:
    """Yield each such setting's path, and what is wrong with it."""
    written = settings.hyperparameters.model_fields_set
    for key, problem in _hyperparameter_problems(settings):
        if key in written or not settings.auto:
            value = getattr(settings.hyperparameters, key)
            yield ("hyperparameters", key), f"{key} is {value:g}, {problem}"
    if settings.even_checkpoints and not settings.has_max_steps:
        problem = "even_checkpoints needs max_steps to spread the checkpoints over the whole run."
        yield ("even_checkpoints",), problem
    signals = settings.reward_signals.enabled
    for name, signal in signals.items():
        rate = getattr(signal, "learning_rate", 0)
        if rate > _MAX_LEARNING_RATE:
            problem = f"learning_rate is {rate:g}, so the {name} model diverges. 3.0e-4 is usual."
            yield ("reward_signals", name, "learning_rate"), problem
    extrinsic = signals.get("extrinsic")
    if extrinsic and extrinsic.gamma < 0.2:
        problem = (
            f"gamma is {extrinsic.gamma:g}, so the agent ignores all but its next reward. Unless "
            "every action is rewarded at once, use 0.99."
        )
        yield ("reward_signals", "extrinsic", "gamma"), problem
    if not (settings.behavioral_cloning or any(signal.strength for signal in signals.values())):
        yield ("reward_signals",), "Every strength is 0, so the agent has nothing to learn from."


def _hyperparameter_problems(settings: BehaviorSettings) -> Iterator[tuple[str, str]]:
    config = settings.hyperparameters
    max_steps = settings.max_steps if settings.has_max_steps else 0
    too_late = f"so no update comes before max_steps, {max_steps:g}. Lower it, or raise max_steps."
    if config.learning_rate > _MAX_LEARNING_RATE:
        yield "learning_rate", "so training diverges. 3.0e-4 is usual."
    if config.learning_rate < 1e-7:
        yield "learning_rate", "so nothing is learned. 3.0e-4 is usual."
    if isinstance(config, OnPolicySettings):
        if config.buffer_size > max_steps > 0:
            yield "buffer_size", too_late
        if not 0 < config.epsilon <= 1:
            yield "epsilon", "but it limits an update as a fraction. 0.2 is usual."
        if config.beta >= 1:
            yield "beta", "so the agent's actions stay random. 0.005 is usual."
    if isinstance(config, SACSettings):
        if config.buffer_init_steps >= max_steps > 0:
            yield "buffer_init_steps", too_late
        if config.tau == 0:
            yield "tau", "so the critic's target never moves. 0.005 is usual."
