"""Writing one behaviour's checkpoints and models, the best among them."""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.throttle import Throttle
from trainer_service.learner.archive import Archive
from trainer_service.learner.context import RunContext
from trainer_service.learner.description import Description, Merit
from trainer_service.learner.restoring import rebuild_policy
from trainer_service.learner.save_schedule import SaveSchedule
from trainer_service.optimizers.experience import Experience
from trainer_service.policy.export import export_onnx

log = logging.getLogger(__name__)


class Standing(NamedTuple):
    """A behaviour as of one instant."""

    description: Description
    tensors: Mapping[str, Array]
    opponents: Mapping[int, bytes]


class Saver:
    """Saves the result of the last sound update, from any thread.

    Attributes:
        schedule: Says when that is due.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        run: RunContext,
        archive: Archive,
        step: int,
        standing: Callable[[], Standing],
        experience: Experience,
    ) -> None:
        """Start with nothing to save.

        Args:
            spec: The behaviour.
            run: What it shares with the others.
            archive: Its place on the disk.
            step: Where it starts.
            standing: Gives it as it stands.
            experience: Saved too, if it wants to be.
        """
        self._spec, self._run, self._archive = spec, run, archive
        self._standing, self._experience = standing, experience
        self._settings, options = (
            run.settings.for_behavior(spec.name),
            run.settings.checkpoint_settings,
        )
        interval = self._settings.steps_between_checkpoints
        self.schedule = SaveSchedule(step, interval, options.checkpoint_seconds)
        self._lock, self._warnings = threading.Lock(), dict[str, Throttle]()
        lessons, goes_on = (
            sum(run.curriculum.lessons.values()),
            options.resume and not options.inference,
        )
        self._best_merit = archive.best_merit(spec, lessons) if goes_on else None
        self._best: Standing | None = None
        self._saved_best: Standing | None = None

    def nominate(self, merit: Merit) -> None:
        """Hold on to the policy as it stands, until the next save, if it is the best so far.

        Args:
            merit: What it has achieved.
        """
        if self._best_merit is None or merit > self._best_merit:
            description, tensors, _ = self._standing()
            description = description.model_copy(update={"merit": merit})
            self._best_merit, self._best = merit, Standing(description, tensors, {})

    def save(self, *, is_interim: bool = False) -> int:
        """Write a checkpoint and its model, and return the step.

        Args:
            is_interim: Whether it is to last only until there are newer ones.

        Raises:
            CorralError: It could not be written. Earlier checkpoints are intact.
        """
        name = self._spec.name
        with self._lock:
            if not self._run.holds_folder():
                raise CorralError(f"Cannot save {name!r}: another learner has taken the run over.")
            description, tensors, opponents = self._standing()
            description = description.model_copy(update={"is_interim": is_interim})
            step = description.step
            history = [summary for summary in self._run.history.of(name) if summary.step <= step]
            try:
                models = self._archive.save(description, tensors, history, opponents)
                self._archive.export(partial(self.export, tensors), models)
                self._save_best()
            except OSError as error:
                raise CorralError(f"Cannot save {name!r} at step {step}: {error}.") from None
            if not is_interim:
                self._save_experience()
            self.schedule.note_saved(step, is_interim=is_interim)
        self._run.write_status()
        return step

    def try_to_save(self, advice: str, *, is_interim: bool = False) -> bool:
        """Save, or else warn now and then, and say whether it worked.

        Args:
            advice: Ends the warning.
            is_interim: As for `save`.
        """
        try:
            self.save(is_interim=is_interim)
        except CorralError as error:
            self.schedule.note_failed()
            if self._warnings.setdefault(advice, Throttle()).admits():
                log.warning("%s %s", error, advice)
            return False
        self._warnings.clear()
        return True

    def export(self, tensors: Mapping[str, Array]) -> bytes:
        """Make a model for Unity.

        Args:
            tensors: The optimizer's state at some time.
        """
        return export_onnx(rebuild_policy(self._spec, self._settings.policy, tensors))

    def _save_best(self) -> None:
        if (best := self._best) is not None and best is not self._saved_best:
            models = self._archive.save_best(best.description, best.tensors)
            self._archive.export(partial(self.export, best.tensors), models)
            self._saved_best = best

    def _save_experience(self) -> None:
        """It is by far the largest file, and a run can be resumed without it."""
        try:
            self._experience.save(self._archive.replay)
        except OSError as error:
            log.warning("Cannot save the replay buffer of %s: %r.", self._spec.name, error)
