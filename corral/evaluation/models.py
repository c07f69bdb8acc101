"""Finding the models that a user names, and giving each behaviour its own."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import ENGINE_NAMES
from trainer_service.runs.checkpoint import read_checkpoint
from trainer_service.runs.file_names import NEWER, behavior_name, current_model, read_stems
from trainer_service.runs.metadata import SUFFIX, find_checkpoints, read_metadata
from workers.evaluation.unity_model import UnityModel

log = logging.getLogger(__name__)

_MODEL_SUFFIX = re.compile(rf"(-best|-\d+)?({NEWER})?$")


class ModelFile(NamedTuple):
    """An ONNX file or a checkpoint.

    Attributes:
        behavior: The one that the user has assigned it to.
        run_behavior: The one that it belongs to in the run's folder that the user has named.
    """

    path: Path
    behavior: str | None = None
    run_behavior: str | None = None


def find_model_files(source: str, *, best: bool) -> list[ModelFile]:
    """Resolve a run's folder, a file or `Behavior=FILE`, or raise `CorralError`."""
    behavior, equals, file = source.partition("=")
    is_assignment = equals and not os.path.exists(source)  # noqa: PTH110
    if not os.path.exists(path := Path(file if is_assignment else source)):  # noqa: PTH110
        raise CorralError(f"There is no run or model at {path}.")
    if not path.is_dir():
        return [ModelFile(path, behavior if is_assignment else None)]
    if is_assignment:
        raise CorralError(f"{behavior}= takes a model or a checkpoint, and {path} is a folder.")
    names = {stem: name for name, stem in read_stems(path).items()}
    models = sorted(p for p in path.glob("*.onnx") if p.is_file() and not p.stem.endswith(NEWER))
    # A behaviour's own name may end in -best.
    matching = [p for p in models if (p.stem.endswith("-best") and p.stem not in names) == best]
    if not matching:
        advice = (
            "corral keeps one after 100 episodes." if best else "Name one run's folder, or a file."
        )
        raise CorralError(f"{path} has no {'best ' * best}model. {advice}")
    stems = ((p, p.stem.removesuffix("-best" * best)) for p in matching)
    return [ModelFile(current_model(p), None, names.get(s, behavior_name(s))) for p, s in stems]


def find_checkpoint_files(directory: Path) -> dict[int, Path]:
    """List every policy in a behaviour's folder by step, as its model if it has one."""
    files = {}
    for path in directory.glob(f"*{SUFFIX}"):
        with suppress(CorralError):
            files[read_metadata(path).step] = path
    for path in directory.glob("*.onnx"):
        if match := re.search(r"-(\d+)$", path.stem):
            files[int(match[1])] = path
    return dict(sorted(files.items()))


class ModelLoader:
    """Gives each model random numbers of its own, or opponents would mirror each other."""

    def __init__(self, seed: int, *, deterministic: bool) -> None:
        self._seeds: Iterator[int] = (derive_seed(seed, "model", number) for number in count())
        self._deterministic = deterministic

    def load(self, files: Sequence[ModelFile]) -> "ModelSet":
        return ModelSet([(file, self._open(file.path)) for file in files])

    def _open(self, path: Path) -> UnityModel:
        content = None
        if path.suffix in (SUFFIX, ".pt"):
            checkpoint = read_checkpoint(path)
            from trainer_service.restore.tensors import export_checkpoint  # Imports torch.

            content = export_checkpoint(checkpoint)
        model = UnityModel(path, content, next(self._seeds), deterministic=self._deterministic)
        model.sensor_names = model.sensor_names or _sensor_names_beside(path)
        for problem in model.problems:
            log.warning("%s: %s", path, problem)
        return model


class ModelSet:
    """The models that play together, at most one for each behaviour."""

    def __init__(self, entries: Sequence[tuple[ModelFile, UnityModel]]) -> None:
        self._entries, self._checked = entries, set[str]()
        self.models = [model for _, model in entries]

    def overridden_by(self, other: "ModelSet") -> "ModelSet":
        """Return a set in which the other's assigned models replace these."""
        assigned = {file.behavior for file, _ in other._entries}
        kept = [entry for entry in self._entries if entry[0].run_behavior not in assigned]
        return ModelSet([*kept, *other._entries])

    def find(self, behavior: str, in_scene: Collection[str]) -> UnityModel | None:
        """Return a behaviour's own model, or else a lone one that is for no behaviour in the scene.

        Raises:
            CorralError: Several are for this behaviour.
        """
        owners = [_behavior_of(*entry, in_scene) for entry in self._entries]
        match [
            model for model, owner in zip(self.models, owners, strict=True) if owner == behavior
        ]:
            case [model]:
                return model
            case []:
                is_free = self._is_lone and owners[0] not in in_scene
                return self.models[0] if is_free else None
            case several:
                paths = " and ".join(str(model.path) for model in several)
                raise CorralError(
                    f"{paths} are all for {behavior!r}. Evaluate one at a time, play them against "
                    "each other with --versus, or assign each with Behavior=FILE."
                )

    def choose(self, _brain: Brain, spec: BehaviorSpec, in_scene: Collection[str]) -> UnityModel:
        """Return a model that fits the behaviour. A lone one plays every behaviour."""
        if (model := self.find(spec.name, in_scene)) is None and not self._is_lone:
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
        return len(self._entries) == 1 and self._entries[0][0].behavior is None


def _behavior_of(file: ModelFile, model: UnityModel, in_scene: Collection[str]) -> str:
    """A file's very name outranks its metadata, since a behaviour may have been renamed."""
    if (named := file.behavior or file.run_behavior) is not None:
        return named
    if (named := behavior_name(file.path.stem)) in in_scene:
        return named
    if (recorded := model.info.behavior) is not None and recorded in in_scene:
        return recorded
    return behavior_name(_MODEL_SUFFIX.sub("", file.path.stem))


def _sensor_names_beside(model: Path) -> list[str]:
    """Read sensor names from a nearby checkpoint, since a format 1 model does not record them."""
    for folder in (model.with_name(_MODEL_SUFFIX.sub("", model.stem) or "_"), model.parent):
        for checkpoint in find_checkpoints(folder)[-1:]:
            with suppress(CorralError):
                spec = read_metadata(checkpoint).spec
                if model.stem.startswith(spec.name):
                    return spec.sensor_names
    return []


def _warn_of_engine_mismatch(model: UnityModel, spec: BehaviorSpec) -> None:
    package = spec.package
    if package.version and model.engine and model.engine != package.engine:
        log.warning(
            "%s is played here as %s would. In this build, which has package %s, it will act "
            "wrongly. Export it again with --engine %s.",
            *(model.path, ENGINE_NAMES[model.engine], package.version, package.engine),
        )
