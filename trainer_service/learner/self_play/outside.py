"""Reading the runs, checkpoints and ONNX files that a user has named as opponents."""

from collections.abc import Sequence
from pathlib import Path

from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.protocol import OutsideModel
from trainer_service.core.seeds import derive_seed
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.stored_run import StoredRun, read_checkpoint
from trainer_service.saving.export import export_checkpoint

_MAX_BYTES = 256 << 20  # of one behaviour's models, which a worker gets in one message


def read_outside_models(
    behavior: str, paths: Sequence[Path], folder: RunFolder, *, is_resumed: bool, keeps_copies: bool
) -> dict[int, OutsideModel]:
    """Return a behaviour's models by number. A path has the same number in every run.

    A resume plays the run's own copy, since the original may have been moved or trained further,
    or replaced by `--export-to`.

    Raises:
        CorralError: A path has no model for the behaviour, or the models are too large.
    """
    models = {}
    for path in paths:
        key = derive_seed(behavior, path.as_posix().encode(errors="replace").decode())
        copy = folder.logs / f"opponent-{key:08x}.onnx"
        has_copy = is_resumed and copy.exists()
        try:
            content = copy.read_bytes() if has_copy else _read_model(behavior, path)
            if keeps_copies and not has_copy:
                write_atomically(copy, content)
        except OSError as error:
            raise CorralError(f"Cannot load the opponent {path}: {error}.") from None
        models[-1 - key] = OutsideModel(_short_name(path, paths), content)
        _check_size(sum(len(each.onnx) for each in models.values()), path)
    return models


def _read_model(behavior: str, path: Path) -> bytes:
    if path.is_dir():
        path = StoredRun(path).model_for(behavior)
    if path.suffix in (".safetensors", ".pt"):
        return export_checkpoint(read_checkpoint(path))
    _check_size(path.stat().st_size, path)
    return path.read_bytes()


def _check_size(nbytes: int, path: Path) -> None:
    if nbytes > _MAX_BYTES:
        raise CorralError(f"With {path}, a behavior's opponents pass {_MAX_BYTES >> 20} MiB.")


def _short_name(path: Path, all_paths: Sequence[Path]) -> str:
    """Name no more folders than tell the models apart, since a run's statistics get published."""
    parts = path.absolute().parts
    others = [other.absolute().parts for other in all_paths if other.absolute().parts != parts]
    length = 1
    while any(other[-length:] == parts[-length:] for other in others):
        length += 1
    return "/".join(parts[-length:]).encode(errors="replace").decode()
