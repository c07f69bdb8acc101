"""Finding the models that a user names, and giving each behaviour its own."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from trainer_service.config.limits import read_limits
from trainer_service.config.run import SIMULATION_KEYS
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain
from trainer_service.core.scoring.limits import Limit
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import ENGINE_NAMES
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.runs.stored_run import (
    SUFFIX,
    StoredRun,
    behavior_name,
    behavior_of_file,
    read_checkpoint,
)
from workers.rollout.unity_model import UnityModel

log = logging.getLogger(__name__)


class ModelFile(NamedTuple):
    """An ONNX file or a checkpoint.

    Attributes:
        behavior: The behaviour that the user has assigned the file to, with `Behavior=FILE`.
        run_behavior: The behaviour that the file belongs to, if the user has named a run's folder.
        run: The run that holds the file, if any.
    """

    path: Path
    behavior: str | None = None
    run_behavior: str | None = None
    run: StoredRun | None = None


def find_model_files(source: str, *, best: bool) -> list[ModelFile]:
    """Resolve a run's folder, a file or `Behavior=FILE`, or raise `CorralError`."""
    behavior = None
    path = Path(source)
    if "=" in source and not os.path.exists(source):  # noqa: PTH110
        behavior, file = source.split("=", maxsplit=1)
        path = Path(file)
    if not os.path.exists(path):  # noqa: PTH110
        raise CorralError(f"There is no run or model at {path}.")
    if not path.is_dir():
        return [ModelFile(path, behavior, run=StoredRun.containing(path))]
    if behavior is not None:
        raise CorralError(f"{behavior}= takes a model or a checkpoint, and {path} is a folder.")
    run = StoredRun(path)
    if models := run.models(best=best):
        return [ModelFile(model, None, name, run) for name, model in models.items()]
    if best:
        raise CorralError(f"{path} has no best model. corral keeps one from the first score on.")
    raise CorralError(f"{path} has no model. Name one run's folder, or a file.")


def with_frozen_models(files: Sequence[ModelFile]) -> list[ModelFile]:
    """If the files are a whole run's, add the models that played its frozen behaviours."""
    run = files[0].run if files[0].run_behavior else None
    frozen = run.frozen_models() if run else {}
    trained = [file for file in files if file.run_behavior not in frozen]
    return [*trained, *(ModelFile(path, run_behavior=name) for name, path in frozen.items())]


class ModelLoader:
    """Gives each model random numbers of its own, or opponents would mirror each other."""

    def __init__(self, seed: int, *, deterministic: bool, mean_actions: bool | None = None) -> None:
        self._mean_actions = mean_actions
        self._seeds: Iterator[int] = (derive_seed(seed, "model", number) for number in count())
        self._unsampled = {"continuous"} if mean_actions else set()
        if deterministic:
            self._unsampled = {"continuous", "discrete"}

    def load(self, files: Sequence[ModelFile]) -> "ModelSet":
        return ModelSet([(file, self._open(file)) for file in files])

    def _open(self, file: ModelFile) -> UnityModel:
        path = file.path
        content = None
        if path.suffix in (SUFFIX, ".pt"):
            checkpoint = read_checkpoint(path)
            from trainer_service.saving.export import export_checkpoint  # Imports torch.

            content = export_checkpoint(checkpoint, mean_actions=self._mean_actions)
        model = UnityModel(path, content, next(self._seeds), unsampled=self._unsampled)
        if model.info.has_mean_actions and self._mean_actions is False:
            raise CorralError(
                f"{path} cannot sample its continuous actions. For --no-mean-actions, name a "
                f"run or a checkpoint, which is a {SUFFIX} file."
            )
        model.sensor_names = model.sensor_names or _sensor_names_in_run(file)
        for problem in model.problems:
            log.warning("%s: %s", path, problem)
        return model


class ModelSet:
    """The models that play together, at most one for each behaviour."""

    def __init__(self, entries: Sequence[tuple[ModelFile, UnityModel]]) -> None:
        self._entries = entries
        self._checked: set[str] = set()
        self.models = [model for _, model in entries]

    @classmethod
    def joined(cls, sets: Sequence["ModelSet"]) -> "ModelSet":
        return cls([entry for each in sets for entry in each._entries])

    def behaviors(self, in_scene: Collection[str]) -> set[str]:
        """Name the behaviours that the models are for, given those known to be in the scene."""
        return {_behavior_of(file, model, in_scene) for file, model in self._entries}

    def limits(self, behavior: str) -> list[Limit]:
        """Return the limits with which a behaviour's model was trained."""
        model = self.find(behavior, [behavior])
        return read_limits(model.info.limits or {}) if model else []

    def scene_settings(self) -> dict[str, Any]:
        """Return the sections of a configuration that set the scene up as the models knew it.

        They all play in one scene, so where they differ, the first model's value wins.
        """
        by_model = [_scene_settings(file, model.info) for file, model in self._entries]
        merged: dict[str, Any] = {}
        for sections in reversed(by_model):
            merged = {name: merged.get(name, {}) | sections[name] for name in sections}
        key = "environment_parameters"
        if any(sections[key] != merged[key] for sections in by_model):
            log.info(
                "The models were trained with different environment parameters. Where they "
                "differ, the first model's values are used."
            )
        return merged

    def overridden_by(self, other: "ModelSet") -> "ModelSet":
        """Return a set in which the models of `other` replace this set's for their behaviours."""
        assigned = {file.behavior for file, _ in other._entries}
        kept = [(file, model) for file, model in self._entries if file.run_behavior not in assigned]
        return ModelSet([*kept, *other._entries])

    def find(self, behavior: str, in_scene: Collection[str]) -> UnityModel | None:
        """Return a behaviour's own model, or else a lone model that no other behaviour claims.

        Raises:
            CorralError: Several models are for this behaviour.
        """
        owners = [_behavior_of(file, model, in_scene) for file, model in self._entries]
        own = [model for model, owner in zip(self.models, owners, strict=True) if owner == behavior]
        if len(own) > 1:
            paths = " and ".join(str(model.path) for model in own)
            raise CorralError(f"{paths} are all for {behavior!r}. Assign each with Behavior=FILE.")
        if own:
            return own[0]
        if self._is_lone and owners[0] not in in_scene:
            return self.models[0]
        return None

    def choose(self, _brain: Brain, spec: BehaviorSpec, in_scene: Collection[str]) -> UnityModel:
        """Return a model that fits the behaviour. A lone model plays every behaviour."""
        model = self.find(spec.name, in_scene)
        if model is None and not self._is_lone:
            raise CorralError(
                f"The scene has {spec.name!r}, and no model is for it. Write {spec.name}=FILE."
            )
        model = model or self.models[0]
        if spec.name not in self._checked:
            model.check(spec)
            _warn_of_engine_mismatch(model, spec)
            self._checked.add(spec.name)
        return model

    @property
    def _is_lone(self) -> bool:
        """Whether the set is a single model that the user has not assigned to a behaviour."""
        if len(self._entries) != 1:
            return False
        file, _ = self._entries[0]
        return file.behavior is None


def _scene_settings(file: ModelFile, info: ModelInfo) -> dict[str, Any]:
    """Read scene settings from a model's metadata, or from its run if the metadata lacks them.

    The executable and its arguments are never taken, since the model may be untrusted.
    """
    lessons = info.lessons
    simulation = info.simulation
    if file.run and info.step is None:
        lessons = file.run.parameters()
    if file.run and not simulation:
        simulation = file.run.simulation()
    sections: dict[str, Any] = {
        name: {key: value for key, value in simulation.get(name, {}).items() if key in keys}
        for name, keys in SIMULATION_KEYS.items()
    }
    values = {name: lesson.value.model_dump(mode="json") for name, lesson in lessons.items()}
    return {**sections, "environment_parameters": values}


def _behavior_of(file: ModelFile, model: UnityModel, in_scene: Collection[str]) -> str:
    """A file's name outranks its metadata, since a behaviour may have been renamed."""
    given = file.behavior or file.run_behavior
    if given is not None:
        return given
    by_file_name = behavior_name(file.path.stem)
    if by_file_name in in_scene:
        return by_file_name
    recorded = model.info.behavior
    if recorded is not None and recorded in in_scene:
        return recorded
    return behavior_of_file(file.path)


def _sensor_names_in_run(file: ModelFile) -> list[str]:
    """Read sensor names from the model's run, since a format 1 model does not record them."""
    if file.run is None:
        return []
    metadata = file.run.newest_metadata(file.run_behavior or behavior_of_file(file.path))
    return metadata.spec.sensor_names if metadata else []


def _warn_of_engine_mismatch(model: UnityModel, spec: BehaviorSpec) -> None:
    package = spec.package
    if package.version and model.engine and model.engine != package.engine:
        log.warning(
            "%s is played here as %s would. In this build, which has package %s, it will act "
            "wrongly. Export it again with --engine %s.",
            model.path,
            ENGINE_NAMES[model.engine],
            package.version,
            package.engine,
        )
