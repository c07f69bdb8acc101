"""A copy of a run that is safe to publish: results without details of the user's machine."""

import json
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any

import yaml

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.base import Settings
from trainer_service.config.behavior import BehaviorSettings, SelfPlaySettings
from trainer_service.config.limits import LimitSettings
from trainer_service.config.network import MemorySettings, NetworkSettings
from trainer_service.config.parsing.document import write_document
from trainer_service.config.rewards import CloningSettings, GAILSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.runs.stored_run import EVENTS, StoredRun, read_checkpoint, write_checkpoint
from workers.envs.registry import is_build

if TYPE_CHECKING:
    from tensorboard.compat.proto.summary_pb2 import Summary

_Data = dict[str, Any]


def _keys_of(*sections: type[Settings]) -> _Data:
    return dict.fromkeys(key for section in sections for key in section.model_fields)


# These are allow-lists, so a new setting is private by default.
_PUBLIC_SECTIONS = ("format_version", "environment_parameters", "engine_settings")
_PUBLIC_ENV_KEYS = ("num_areas", "seed", "uncompressed_image_order")
# A behaviour's own keys at every depth, with None for a value. Other keys are plugins' options.
_NETWORK = _keys_of(NetworkSettings) | {"memory": _keys_of(MemorySettings)}
_SIGNAL = _keys_of(GAILSettings) | {"network_settings": _NETWORK}
_BEHAVIOR = _keys_of(BehaviorSettings) | {
    "hyperparameters": _keys_of(*HYPERPARAMETERS.values()),
    "network_settings": _NETWORK,
    "behavioral_cloning": _keys_of(CloningSettings),
    "self_play": _keys_of(SelfPlaySettings),
}
_PUBLIC_EVENTS = ("file_version", "session_log", "summary")
_PRIVATE_FILES = ("configuration.yaml", "stats.json")
_PRIVATE_SUFFIXES = (".npz", ".hdf5", ".damaged")
_MODEL_CARD = """\
---
{metadata}---

# **{trainer}** Agent playing **{behavior}**

A policy for the [Unity ML-Agents](https://github.com/Unity-Technologies/ml-agents) behavior
`{behavior}`, trained with corral. Give its `.onnx` file to an agent's Behavior Parameters.
For one of Unity's own example scenes, <https://huggingface.co/unity> plays it in a browser: choose
`{repo_id}` there.

To judge it or to train it further, download it into `results/{name}`:

```bash
corral evaluate results/{name} --env YOUR_BUILD
corral train --env YOUR_BUILD --run-id {name} --resume
```
"""


def write_public_copy(run: Path, target: Path, repo_id: str) -> list[PurePosixPath]:
    """Write the files to publish into the empty folder `target`, and return their paths.

    The run's folder is not modified. `repo_id` is used only in the model card.

    Raises:
        CorralError: The folder is not a run that has a model, or a checkpoint is damaged.
    """
    stored = StoredRun(run)
    files = {file: source for file, source in stored.result_files().items() if _is_public(file)}
    behaviors = [
        name for name in stored.behaviors if PurePosixPath(stored.model_path(name).name) in files
    ]
    if not (behaviors and stored.has_settings):
        raise CorralError(
            f"{run} is not a run that has a model. Give a run's folder, such as results/ppo."
        )
    settings = stored.settings()
    # Leaderboards use the first behaviour in the configuration. Skip any that has no model.
    behavior = next((name for name in settings.behaviors if name in behaviors), behaviors[0])
    public = _public_configuration(yaml.safe_load(settings.to_yaml()))
    texts = {
        "README.md": _model_card(settings.for_behavior(behavior).trainer_type, behavior, repo_id),
        "config.json": json.dumps(public),
        "configuration.yaml": write_document(public),
    }
    for name, text in texts.items():
        write_atomically(target / name, text.encode())
    for number, (file, source) in enumerate(files.items()):
        copy = target / file
        copy.parent.mkdir(exist_ok=True)
        if file.name.startswith(EVENTS):  # The file name includes the host name.
            _copy_events(source, copy.with_name(f"{EVENTS}{number:010}.corral"))
        elif file.suffix == ".safetensors":
            _copy_checkpoint(source, copy)
        elif file.suffix == ".json":
            _copy_status(source, copy)
        else:
            shutil.copyfile(source, copy)
    written = (path for path in target.rglob("*") if path.is_file())
    return sorted(PurePosixPath(*path.relative_to(target).parts) for path in written)


def _is_public(file: PurePosixPath) -> bool:
    is_older_pt = file.suffix == ".pt" and file.name != "checkpoint.pt"
    return not (file.name in _PRIVATE_FILES or file.suffix in _PRIVATE_SUFFIXES or is_older_pt)


def _public_configuration(data: _Data) -> _Data:
    env = {key: data["env_settings"][key] for key in _PUBLIC_ENV_KEYS}
    env_path = data["env_settings"]["env_path"]
    if env_path and not is_build(env_path):
        env["env_path"] = env_path
    defaults = data["default_settings"]
    return {key: data[key] for key in _PUBLIC_SECTIONS} | {
        "default_settings": _public_behavior(defaults) if defaults else None,
        "behaviors": {name: _public_behavior(each) for name, each in data["behaviors"].items()},
        "env_settings": env,
    }


def _public_behavior(settings: _Data) -> _Data:
    signals = dict.fromkeys(settings["reward_signals"], _SIGNAL)
    limits = dict.fromkeys(settings.get("limits", ()), _keys_of(LimitSettings))
    public: _Data = _allowed(settings, _BEHAVIOR | {"reward_signals": signals, "limits": limits})
    sections = [*public["reward_signals"].values(), public["behavioral_cloning"]]
    for section in filter(None, sections):
        for key in section.keys() & {"demo_path", "teacher"}:
            section[key] = _public_path(section[key])
    if public["self_play"]:  # Outside models are not published, and a resume can do without them.
        public["self_play"]["opponents"] = []
    public["versus"] = list(map(_public_path, public.get("versus", ())))
    if public.get("frozen_model"):
        public["frozen_model"] = _public_path(public["frozen_model"])
    return public | {"init_path": None}


def _public_path(text: str) -> str:
    """Keep a path inside the working folder, and only the file's name of any other path."""
    path = PureWindowsPath(text)  # This accepts both / and \.
    is_outside = bool(path.anchor) or ".." in path.parts
    return path.name if is_outside else path.as_posix()


def _allowed(data: Any, keys: _Data | None) -> Any:
    """Keep only the keys of an allow-list, at every depth."""
    if not isinstance(data, dict):
        return data
    if keys is None:
        return {}
    return {key: _allowed(value, keys[key]) for key, value in data.items() if key in keys}


def _copy_checkpoint(source: Path, copy: Path) -> None:
    checkpoint = read_checkpoint(source)
    settings = _public_behavior(checkpoint.metadata.settings)
    metadata = checkpoint.metadata.model_copy(update={"settings": settings})
    # The evidence has the mean of each camera's frames, which is a picture of the game.
    write_checkpoint(checkpoint._replace(path=copy, metadata=metadata, evidence={}))


def _copy_events(source: Path, copy: Path) -> None:
    """Copy only curves and histograms, since text holds settings and pictures show the game."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.summary.writer.record_writer import RecordWriter

    with copy.open("wb") as file:
        for event in LegacyEventFileLoader(str(source)).Load():
            is_public = event.WhichOneof("what") in _PUBLIC_EVENTS
            if is_public and all(map(_is_statistic, event.summary.value)):
                RecordWriter(file).write(event.SerializeToString())


def _is_statistic(value: "Summary.Value") -> bool:
    is_tensor_of_scalar = value.metadata.plugin_data.plugin_name == "scalars"
    return is_tensor_of_scalar or value.WhichOneof("value") in ("simple_value", "histo")


def _copy_status(source: Path, copy: Path) -> None:
    def without_private(section: _Data) -> _Data:
        section.pop("command_line_arguments", None)  # in ML-Agents' timers
        section.pop("builds", None)  # Workers are named after their hosts.
        if section.get("error"):
            section["error"] = "See the run's own folder."  # Errors may quote paths and logs.
        if "file_path" in section:
            section["file_path"] = PureWindowsPath(section["file_path"]).name
            section["auxillary_file_paths"] = []
        return section

    with suppress(ValueError):  # A killed ML-Agents leaves truncated JSON.
        content = json.loads(source.read_bytes(), object_hook=without_private)
        copy.write_text(json.dumps(content, indent=4))


def _model_card(trainer: str, behavior: str, repo_id: str) -> str:
    tags = [
        behavior,
        "deep-reinforcement-learning",
        "reinforcement-learning",
        f"ML-Agents-{behavior}",
    ]
    return _MODEL_CARD.format(
        metadata=write_document({"library_name": "ml-agents", "tags": tags}),
        trainer=trainer,
        behavior=behavior,
        repo_id=repo_id,
        name=repo_id.rpartition("/")[2],
    )
