"""Loading a checkpoint's tensors into networks, which may have changed since it was saved.

Throughout, `state` is an optimizer's live tensors, and `saved` the stored arrays, both by name.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer_service.config.auto import CHOSEN_AS_IT_RUNS
from trainer_service.config.behavior import policy_settings
from trainer_service.config.network import PolicySettings
from trainer_service.config.parsing.merging import list_changes
from trainer_service.config.rewards import signal_name
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy
from trainer_service.runs.averaging import without_average
from trainer_service.runs.checkpoint import Checkpoint, read_checkpoint

log = logging.getLogger(__name__)

_Tensor = TypeVar("_Tensor", Tensor, Array)


def copy_into(state: Mapping[str, Tensor], saved: Mapping[str, Array]) -> None:
    with torch.no_grad():
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(saved[name]))


def resume_from(
    checkpoint: Checkpoint, state: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> None:
    """Load the behaviour's own checkpoint, and log the settings that have changed.

    Raises:
        CorralError: A network has changed, other than by adding or removing a reward signal.
    """
    metadata = checkpoint.metadata
    unreported = CHOSEN_AS_IT_RUNS if settings["auto"] else ()
    changed = list_changes(metadata.settings, settings)
    changes = "; ".join(each for each in changed if not each.startswith(unreported))
    changed_keys = metadata.settings["reward_signals"].keys() ^ settings["reward_signals"].keys()
    added_or_removed = set(map(signal_name, changed_keys))
    for module in _mismatched_modules(state, checkpoint.tensors):
        is_of_changed_signal = any(part in added_or_removed for part in module.split("."))
        if not is_of_changed_signal:
            raise CorralError(
                f"{checkpoint.path} does not fit this run, first at {module}. What has changed: "
                f"{changes or 'the version of corral'}. Restore the network's settings, or start a "
                "new run with --initialize-from to keep the parts that still fit."
            )
    if changes:
        log.info("Changed in the settings of %s: %s.", metadata.spec.name, changes)
    initialize_from(checkpoint.path, without_average(checkpoint.tensors), state)


def initialize_from(
    path: Path, saved: Mapping[str, Array], state: Mapping[str, Tensor]
) -> list[str]:
    """Load the modules whose shapes match. Warn of the other modules, and return their names."""
    matching = _matching_tensors(state, saved)
    if mismatched := _mismatched_modules(state, saved):
        log.warning(
            "These parts of %s do not fit, and start afresh, as does Adam: %s.",
            path,
            ", ".join(mismatched),
        )
        # A module is loaded whole or not at all: a normaliser's count is harmful without its mean.
        matching = {name for name in matching if _module(name) not in mismatched}
        matching = {name for name in matching if not _is_adam_state(name)}
    if any(name.startswith("adam.basis.") for name in saved.keys() - matching):
        # SOAP's moments mean nothing without their bases.
        matching = {name for name in matching if not name.startswith("adam.")}
    copy_into({name: state[name] for name in matching}, saved)
    return mismatched


def check_policy_fits(path: Path, saved: Mapping[str, Array], state: Mapping[str, Tensor]) -> None:
    """Raise `CorralError` unless an ML-Agents checkpoint matches the whole policy."""
    for module in _mismatched_modules(state, saved):
        if module.startswith("policy."):
            raise CorralError(
                f"{path} does not fit this run, first at {module}. Use the trainer_type and the "
                "network_settings that it was trained with, or start a new run with "
                "--initialize-from to keep the parts that still fit."
            )


def load_teacher(spec: BehaviorSpec, path: Path) -> Policy:
    """Read a checkpoint's policy, or raise `CorralError` unless it can play this behaviour."""
    checkpoint = read_checkpoint(path)
    teacher_spec = checkpoint.metadata.spec
    if differences := "; ".join(spec.differences(teacher_spec)):
        raise CorralError(f"The scene's {spec.name!r} differs from {path}'s: {differences}.")
    spec.check_sensor_order(teacher_spec.sensor_names, path)
    return policy_of(checkpoint)


def policy_of(checkpoint: Checkpoint) -> Policy:
    spec = checkpoint.metadata.spec
    settings = checkpoint.metadata.settings
    network = policy_settings(settings["trainer_type"], settings["network_settings"])
    return rebuild_policy(spec, network, checkpoint.tensors)


def rebuild_policy(
    spec: BehaviorSpec, network: PolicySettings, saved: Mapping[str, Array]
) -> Policy:
    """Build a policy on the CPU from saved tensors, or raise `CorralError` if any is missing."""
    with seeded(0):
        policy = Policy(spec, network)
    state = policy.state_dict(prefix="policy.")
    if missing := state.keys() - _matching_tensors(state, saved):
        name = min(missing)
        raise CorralError(
            f"The checkpoint of {spec.name!r} lacks the tensor {name} of shape "
            f"{list(state[name].shape)}. The checkpoint was written by another version of corral."
        )
    copy_into(state, saved)
    return policy


def without_adam(tensors: Mapping[str, _Tensor]) -> dict[str, _Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not _is_adam_state(name)}


def _matching_tensors(state: Mapping[str, Tensor], saved: Mapping[str, Array]) -> set[str]:
    return {name for name in state.keys() & saved if state[name].shape == saved[name].shape}


def _mismatched_modules(state: Mapping[str, Tensor], saved: Mapping[str, Array]) -> list[str]:
    unmatched = (state.keys() | saved) - _matching_tensors(state, saved)
    return sorted({_module(name) for name in unmatched if not _is_adam_state(name)})


def _module(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _is_adam_state(tensor_name: str) -> bool:
    return "adam" in tensor_name.split(".")
