"""`corral inspect`: describe a demonstration, a checkpoint or a model."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import click

from corral.cli.display.reports import describe_ledger
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.protocol import LATEST_SNAPSHOT
from trainer_service.core.specs import ObservationSpec
from trainer_service.demos.recording import Recording
from trainer_service.runs.metadata import read_metadata

_Description = dict[str, list[str]]
"""Lines of text, by label."""


@click.command(
    short_help="Describe a demonstration, a checkpoint or a model.",
    help="Describe FILE: a .demo recording, a .safetensors checkpoint or an .onnx model.",
)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def inspect(file: Path) -> None:
    for label, lines in _describe(file).items():
        for index, line in enumerate(lines):
            click.echo(printable(f"{'' if index else label:<16}{line}"))


def _describe(path: Path) -> _Description:
    match path.suffix.lower():
        case ".demo":
            return _describe_demo(path)
        case ".safetensors" | ".pt":
            return _describe_checkpoint(path)
        case ".onnx":
            from corral.cli.display.model_summary import describe_model  # onnx is slow to import.

            return describe_model(path)
    raise CorralError(
        f"{path} is not a .demo, .safetensors or .onnx file. For YAML, use `corral check`."
    )


def _describe_demo(path: Path) -> _Description:
    recording = Recording.read(path)
    if not len(recording.steps):
        raise CorralError(str(recording.warning))
    episodes = int(recording.is_done[:-1].sum()) + 1
    continuous, discrete = recording.recorded_actions()
    action_lines = [
        f"branch {branch} chose {_format_counts(choices)}"
        for branch, choices in enumerate(discrete.T.tolist())
    ]
    if continuous.size:
        action_lines.append(f"continuous from {continuous.min():.3g} to {continuous.max():.3g}")
    return {
        "demonstration": [recording.header.name],
        "behavior": [recording.behavior],
        "sensors": _describe_sensors(recording.reader("hwc").spec.observations),
        "actions": [recording.actions.describe(), *action_lines],
        "steps": [f"{len(recording.steps):,}, in {episodes:,} episode(s)"],
        "mean reward": [f"{sum(each.info.reward for each in recording.records()) / episodes:.4g}"],
        "warning": [recording.warning] if recording.warning else [],
    }


def _describe_checkpoint(path: Path) -> _Description:
    metadata = read_metadata(path)
    network = metadata.settings["network_settings"]
    created = datetime.fromtimestamp(metadata.created)
    return {
        "checkpoint": [f"format {metadata.format_version}, saved {created:%Y-%m-%d %H:%M:%S}"],
        "behavior": [metadata.spec.name],
        "Unity package": [metadata.spec.package.version] if metadata.spec.package.version else [],
        "sensors": _describe_sensors(metadata.spec.observations),
        "actions": [metadata.spec.actions.describe()],
        "trainer": [metadata.settings["trainer_type"]],
        "network": [f"{key}: {value}" for key, value in network.items()],
        "reward signals": [", ".join(metadata.settings["reward_signals"])],
        "step": [f"{metadata.step:,}, after {metadata.policy_version:,} update(s)"],
        "mean reward": [metadata.score.describe()]
        if metadata.score and not metadata.self_play
        else [],
        "ELO": [f"{metadata.self_play.ratings[LATEST_SNAPSHOT]:.0f}"] if metadata.self_play else [],
        "ledger": [describe_ledger(metadata.ledger)],
    }


def _describe_sensors(sensors: Iterable[ObservationSpec]) -> list[str]:
    return [f"{i}: {each.describe()} {each.name}".rstrip() for i, each in enumerate(sensors)]


def _format_counts(choices: Iterable[int]) -> str:
    return ", ".join(f"{choice} ({count:,}x)" for choice, count in sorted(Counter(choices).items()))
