"""`corral inspect`."""

from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path

import click

from corral.cli.display.reports import describe_ledger
from trainer_service.core.errors import CorralError
from trainer_service.core.logs import printable
from trainer_service.core.protocol import LATEST
from trainer_service.core.specs import ObservationSpec
from trainer_service.demos.recording import Recording
from trainer_service.storage.metadata import read_metadata

_Facts = dict[str, list[str]]
"""The lines under each label."""


@click.command(
    short_help="Describe a demonstration, a checkpoint or a model.",
    help="Describe FILE: a .demo recording, a .safetensors checkpoint or an .onnx model.",
)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def inspect(file: Path) -> None:
    """Print what a file holds.

    Args:
        file: Its suffix says what it is.
    """
    if (describe := _BY_SUFFIX.get(file.suffix.lower())) is None:
        raise CorralError(
            f"{file} is not a .demo, .safetensors or .onnx file. For YAML, use `corral check`."
        )
    for label, lines in describe(file).items():
        for index, line in enumerate(lines):
            click.echo(printable(f"{'' if index else label:<16}{line}"))


def _demo(path: Path) -> _Facts:
    recording = Recording.read(path)
    if not len(recording.steps):
        raise CorralError(str(recording.damage))
    infos = [record.info for record in recording.records]
    episodes = sum(info.done for info in infos[:-1]) + 1
    continuous, discrete = recording.taken()
    taken = [f"branch {i} chose {_tally(choices.tolist())}" for i, choices in enumerate(discrete.T)]
    if continuous.size:
        taken.append(f"continuous from {continuous.min():.3g} to {continuous.max():.3g}")
    return {
        "demonstration": [recording.header.name],
        "behavior": [recording.behavior],
        "sensors": _sensors(recording.reader("hwc").spec.observations),
        "actions": [recording.actions.describe(), *taken],
        "steps": [f"{len(recording.steps):,}, in {episodes:,} episode(s)"],
        "mean reward": [f"{sum(info.reward for info in infos) / episodes:.4g}"],
        "warning": [recording.damage] if recording.damage else [],
    }


def _checkpoint(path: Path) -> _Facts:
    metadata = read_metadata(path)
    network, created = (
        metadata.settings["network_settings"],
        datetime.fromtimestamp(metadata.created),
    )
    return {
        "checkpoint": [f"format {metadata.format_version}, saved {created:%Y-%m-%d %H:%M:%S}"],
        "behavior": [metadata.spec.name],
        "Unity package": [metadata.spec.package.version] if metadata.spec.package.version else [],
        "sensors": _sensors(metadata.spec.observations),
        "actions": [metadata.spec.actions.describe()],
        "trainer": [metadata.settings["trainer_type"]],
        "network": [f"{key}: {value}" for key, value in network.items()],
        "reward signals": [", ".join(metadata.settings["reward_signals"])],
        "step": [f"{metadata.step:,}, after {metadata.policy_version:,} update(s)"],
        "mean reward": [] if metadata.mean_reward is None else [f"{metadata.mean_reward:.4g}"],
        "ELO": [f"{metadata.self_play.ratings[LATEST]:.0f}"] if metadata.self_play else [],
        "ledger": [describe_ledger(metadata.ledger)],
    }


def _model(path: Path) -> _Facts:
    from corral.cli.display.model_summary import (
        describe_model,  # Every other command would wait for onnx.
    )

    return describe_model(path)


def _sensors(sensors: Iterable[ObservationSpec]) -> list[str]:
    return [f"{i}: {each.describe()} {each.name}".rstrip() for i, each in enumerate(sensors)]


def _tally(choices: Iterable[int]) -> str:
    return ", ".join(f"{choice} ({times:,}x)" for choice, times in sorted(Counter(choices).items()))


_BY_SUFFIX: dict[str, Callable[[Path], _Facts]] = {
    ".demo": _demo,
    ".safetensors": _checkpoint,
    ".pt": _checkpoint,
    ".onnx": _model,
}
