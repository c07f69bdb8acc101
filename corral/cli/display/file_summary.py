"""The report of `corral inspect`. Callers must pass the text through `printable`."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from corral.cli.display.reports import describe_ledger
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import LATEST_SNAPSHOT
from trainer_service.core.specs import ObservationSpec
from trainer_service.demos.recording import Recording
from trainer_service.runs.metadata import read_metadata

_Description = dict[str, list[str]]
"""Lines of text, by label."""


def describe_file(path: Path) -> str:
    """Format labelled lines, or raise `CorralError` for a file of another kind."""
    lines = []
    for label, texts in _describe(path).items():
        for index, text in enumerate(texts):
            shown_label = label if index == 0 else ""
            lines.append(f"{shown_label:<16}{text}")
    return "\n".join(lines)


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
    total_reward = sum(record.info.reward for record in recording.records())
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
        "mean reward": [f"{total_reward / episodes:.4g}"],
        "warning": [recording.warning] if recording.warning else [],
    }


def _describe_checkpoint(path: Path) -> _Description:
    metadata = read_metadata(path)
    network = metadata.settings["network_settings"]
    created = datetime.fromtimestamp(metadata.created)
    package_version = metadata.spec.package.version
    mean_reward = []
    elo = []
    if metadata.self_play:
        elo.append(f"{metadata.self_play.ratings[LATEST_SNAPSHOT]:.0f}")
    elif metadata.score:
        mean_reward.append(metadata.score.describe())
    return {
        "checkpoint": [f"format {metadata.format_version}, saved {created:%Y-%m-%d %H:%M:%S}"],
        "behavior": [metadata.spec.name],
        "Unity package": [package_version] if package_version else [],
        "sensors": _describe_sensors(metadata.spec.observations),
        "actions": [metadata.spec.actions.describe()],
        "trainer": [metadata.settings["trainer_type"]],
        "network": [f"{key}: {value}" for key, value in network.items()],
        "reward signals": [", ".join(metadata.settings["reward_signals"])],
        "step": [f"{metadata.step:,}, after {metadata.policy_version:,} update(s)"],
        "mean reward": mean_reward,
        "ELO": elo,
        "ledger": [describe_ledger(metadata.ledger)],
    }


def _describe_sensors(sensors: Iterable[ObservationSpec]) -> list[str]:
    return [
        f"{index}: {sensor.describe()} {sensor.name}".rstrip()
        for index, sensor in enumerate(sensors)
    ]


def _format_counts(choices: Iterable[int]) -> str:
    counts = sorted(Counter(choices).items())
    return ", ".join(f"{choice} ({count:,}x)" for choice, count in counts)
