"""One behaviour's settings, with the changes that `corral set` has made during the run."""

import logging
from collections.abc import Mapping

from trainer_service.config.auto import Measurements, Recipe, choose_self_play
from trainer_service.config.behavior import SelfPlaySettings
from trainer_service.config.overrides import Override, apply_overrides, configured_value
from trainer_service.core.errors import CorralError
from trainer_service.diagnostics.progress import ProgressTracker
from trainer_service.learner.training_end import TrainingEnd
from trainer_service.runs.metadata import CheckpointMetadata

log = logging.getLogger(__name__)


class LiveSettings:
    """The configured settings, the overrides by key, and the `current` result of both.

    The `max_steps` of `current` is the step at which training is expected to end, for any reason.

    Attributes:
        scene: The latest measurements, with the most agents so far and without any timing.
    """

    def __init__(
        self, behavior: str, recipe: Recipe, resumed: CheckpointMetadata | None, end: TrainingEnd
    ) -> None:
        """Keep each stored override, unless the user has since edited that setting in the file."""
        self._behavior = behavior
        self._recipe = recipe
        self.end = end
        step = resumed.step if resumed else 0
        self.scene = resumed.scene if resumed else Measurements()
        configured = recipe.settings_at(step, self.scene._replace(agents=0))
        self.configured = configured
        self.overrides: Mapping[str, Override] = {
            key: override
            for key, override in (resumed.overrides if resumed else {}).items()
            if override.configured == configured_value(configured, key) or recipe.chooses(key)
        }
        self._overridden = apply_overrides(configured, self.overrides)
        self.current = self._overridden
        self.update_end(step, ProgressTracker(step))
        for key, override in self.overrides.items():
            log.info("%s of %s is still set to %g.", key, behavior, override.value)

    def advance(self, step: int, measured: Measurements) -> None:
        """Follow `--auto`'s recipe, which depends on the step and on what the scene is like."""
        agents = max(self.scene.agents, measured.agents)
        self.scene = measured._replace(agents=agents, steps_in_gradient_step=0.0)
        if self.configured.auto:
            self.configured = self._recipe.settings_at(step, measured)
            self._apply_overrides()

    def update_end(self, step: int, progress: ProgressTracker) -> None:
        self.end.update(self._overridden, step, progress, self.scene)
        if self.current.max_steps != self.end.expected_step:
            self._apply_end()

    def opponents(self, step: int) -> SelfPlaySettings:
        """Return `self_play`, or else how to change sides against the models of `versus`."""
        return self.current.self_play or SelfPlaySettings(**choose_self_play(step, self.scene))

    def progress(self, step: int) -> float:
        """Return the step as a fraction of `max_steps`."""
        return step / max(1, self.current.max_steps)

    def has(self, key: str) -> bool:
        return configured_value(self.configured, key) is not None

    def check(self, key: str, value: float | None) -> dict[str, Override]:
        """Return the overrides that `set` would leave, or raise `CorralError` if it would fail."""
        configured = configured_value(self.configured, key)
        if configured is None:
            algorithm = self.configured.trainer_type
            raise CorralError(f"{self._behavior} trains with {algorithm}, which has no {key}.")
        overrides = {other: each for other, each in self.overrides.items() if other != key}
        if value is not None:
            overrides[key] = Override(value, configured)
        apply_overrides(self.configured, overrides)  # This validates the value.
        return overrides

    def set(self, key: str, value: float | None) -> None:
        """Override a setting. None restores the configured value."""
        self.overrides = self.check(key, value)
        self._apply_overrides()
        outcome = "as configured again" if value is None else f"now {value:g}"
        log.info("%s of %s is %s.", key, self._behavior, outcome)

    def _apply_overrides(self) -> None:
        self._overridden = apply_overrides(self.configured, self.overrides)
        self._apply_end()

    def _apply_end(self) -> None:
        self.current = self._overridden.model_copy(update={"max_steps": self.end.expected_step})
