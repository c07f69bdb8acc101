"""Checking a results folder against its checkpoints."""

from trainer_service.runs.checkpoint import read_checkpoint, read_newest
from trainer_service.runs.run_folder import RunFolder
from trainer_service.saving.export import export_checkpoint


def stale_models(run):
    """List the models that are missing, or that are not the export of their checkpoint."""
    folder = RunFolder.at(run)
    pairs = []
    for name in folder.stems.copy():
        if newest := read_newest(folder.behavior(name)):
            pairs += [(newest, folder.model(name)), (newest, newest.path.with_suffix(".onnx"))]
        best = folder.best_checkpoint(name)
        if best.exists():
            pairs.append((read_checkpoint(best), folder.model(name, best=True)))
    assert pairs, f"{run} has no checkpoint"
    return [
        model.name
        for checkpoint, model in pairs
        if not model.exists() or model.read_bytes() != export_checkpoint(checkpoint)
    ]


def contents(folder, *, without="run_logs"):
    files = (path for path in folder.rglob("*") if path.is_file() and without not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
