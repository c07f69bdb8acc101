"""Reading the runs, checkpoints and ONNX files that a user has named as opponents."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.protocol import OutsideModel
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.export.model_fit import check_fit
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.runs.file_names import behavior_of_file, opponent_key
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.stored_run import SUFFIX, StoredRun, read_checkpoint
from trainer_service.saving.export import export_checkpoint

log = logging.getLogger(__name__)

_MAX_BYTES = 256 << 20  # of one behaviour's models, which a worker gets in one message


def read_outside_models(
    spec: BehaviorSpec, settings: RunSettings, folder: RunFolder, behaviors: Collection[str]
) -> dict[int, OutsideModel]:
    """Return a behaviour's models by number. A path has the same number in every run.

    A resume plays the run's own copy, since the original may have been moved or trained further,
    or replaced by `--export-to`.

    Args:
        behaviors: All that the run is known to have. A flag gives its model to each of them, and
            the model plays only its own.

    Raises:
        CorralError: A path has no model that fits the behaviour, or the models are too large.
    """
    own = settings.for_behavior(spec.name)
    options = settings.checkpoint_settings
    paths = [path for listed in own.opponent_paths.values() for path in listed]
    models = {}
    for path in paths:
        copy = folder.opponent_copy(spec.name, path)
        has_copy = options.resume and copy.exists()
        try:
            content = _read_copy(copy, spec, path) if has_copy else _read_original(spec, path)
            model = _parse(content, path)
            owner = _owner(model, path, behaviors)
            if own.frozen_model or owner in (None, spec.name):
                check_fit(model.graph, spec, path)
                spec.check_sensor_order(ModelInfo.read_from(model).sensor_names, path)
                number = -1 - opponent_key(spec.name, path)
                models[number] = OutsideModel(_short_name(path, paths), content)
            else:
                log.info("%s is a model of %s, and so does not play %s.", path, owner, spec.name)
            _check_size(sum(len(each.onnx) for each in models.values()), path)
            if not (has_copy or options.inference):
                write_atomically(copy, content)
        except OSError as error:
            raise CorralError(f"Cannot load the opponent {path}: {error}.") from None
    return models


def _find_file(spec: BehaviorSpec, path: Path) -> Path:
    return StoredRun(path).model_for(spec.name) if path.is_dir() else path


def _read_original(spec: BehaviorSpec, path: Path) -> bytes:
    file = _find_file(spec, path)
    if file.suffix in (SUFFIX, ".pt"):
        return export_checkpoint(read_checkpoint(file))
    _check_size(file.stat().st_size, file)
    return file.read_bytes()


def _read_copy(copy: Path, spec: BehaviorSpec, path: Path) -> bytes:
    with suppress(OSError, CorralError):
        if _find_file(spec, path).stat().st_mtime > copy.stat().st_mtime:
            log.warning(
                "%s has changed, and the run goes on with its copy of the earlier model. To play "
                "the new one, give it another path.",
                path,
            )
    return copy.read_bytes()


def _parse(content: bytes, path: Path) -> onnx.ModelProto:
    with suppress(DecodeError):
        model = onnx.load_from_string(content)
        if model.graph.node:
            return model
    raise CorralError(f"{path} is not an ONNX model.")


def _owner(model: onnx.ModelProto, path: Path, behaviors: Collection[str]) -> str | None:
    """A file's name outranks its metadata, since a behaviour may have been renamed."""
    by_file_name = behavior_of_file(path) if path.suffix == ".onnx" else None
    names = by_file_name, ModelInfo.read_from(model).behavior
    return next((name for name in names if name in behaviors), None)


def _check_size(nbytes: int, path: Path) -> None:
    if nbytes > _MAX_BYTES:
        raise CorralError(f"With {path}, a behavior's opponents pass {_MAX_BYTES >> 20} MiB.")


def _short_name(path: Path, all_paths: Sequence[Path]) -> str:
    """Name no more folders than tell the models apart, since a run's statistics get published."""
    others = [other.parts for other in all_paths if other != path]
    length = 1
    while any(other[-length:] == path.parts[-length:] for other in others):
        length += 1
    name = "/".join(path.parts[-length:]) or path.absolute().name
    return name.encode(errors="replace").decode()
