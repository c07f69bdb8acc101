"""Putting a checkpoint's tensors into live networks, which may have changed since."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer_service.config.network import PolicySettings
from trainer_service.config.parsing.merging import list_changes
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy
from trainer_service.storage.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def copy_into(state: Mapping[str, Tensor], saved: Mapping[str, Array]) -> None:
    """Overwrite live tensors.

    Args:
        state: By name, on any device.
        saved: Has each of them, in the same shape.
    """
    with torch.no_grad():
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(saved[name]))


def resume_from(
    checkpoint: Checkpoint, state: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> None:
    """Go on with the same networks, and list the settings that have changed.

    Args:
        checkpoint: The behaviour's own.
        state: The optimizer's tensors. Whole reward signals may have come or gone.
        settings: The behaviour's present ones, as plain data.

    Raises:
        CorralError: One of the networks has changed.
    """
    metadata = checkpoint.metadata
    changes = "; ".join(list_changes(metadata.settings, settings))
    come_or_gone = metadata.settings["reward_signals"].keys() ^ settings["reward_signals"].keys()
    for module in _misfits(state, checkpoint.tensors):
        if come_or_gone.isdisjoint(module.split(".")):
            raise CorralError(
                f"{checkpoint.path} does not fit this run, first at {module}. What has changed: "
                f"{changes or 'the version of corral'}. Restore the network's settings, or start a "
                "new run with --initialize-from to keep the parts that still fit."
            )
    if changes:
        log.info("Changed in the settings of %s: %s.", metadata.spec.name, changes)
    initialize_from(checkpoint.path, checkpoint.tensors, state)


def initialize_from(path: Path, saved: Mapping[str, Array], state: Mapping[str, Tensor]) -> None:
    """Take the modules that fit, and warn of the others.

    Args:
        path: Any run's checkpoint, for the warning.
        saved: Its tensors.
        state: The optimizer's tensors.
    """
    fitting = _fitting(state, saved)
    if misfits := _misfits(state, saved):
        log.warning(
            "These parts of %s do not fit, and start afresh, as does Adam: %s.",
            *(path, ", ".join(misfits)),
        )
        # A module is loaded whole or not at all: a normaliser's count is harmful without its mean.
        fitting = {n for n in fitting if _module(n) not in misfits and not _is_adams(n)}
    copy_into({name: state[name] for name in fitting}, saved)


def check_policy_fits(path: Path, saved: Mapping[str, Array], state: Mapping[str, Tensor]) -> None:
    """Make sure that a checkpoint which does not describe itself has the whole policy.

    Args:
        path: Its file.
        saved: Its tensors.
        state: The optimizer's.

    Raises:
        CorralError: It has another.
    """
    for module in _misfits(state, saved):
        if module.startswith("policy."):
            raise CorralError(
                f"{path} does not fit this run, first at {module}. Use the trainer_type and the "
                "network_settings that it was trained with, or start a new run with "
                "--initialize-from to keep the parts that still fit."
            )


def rebuild_policy(
    spec: BehaviorSpec, network: PolicySettings, saved: Mapping[str, Array]
) -> Policy:
    """Make a policy on the CPU.

    Args:
        spec: Its behaviour.
        network: Its settings.
        saved: An optimizer's tensors.

    Raises:
        CorralError: They lack part of it.
    """
    with seeded(0):
        policy = Policy(spec, network)
    state = policy.state_dict(prefix="policy.")
    if lacking := state.keys() - _fitting(state, saved):
        name = min(lacking)
        raise CorralError(
            f"The checkpoint of {spec.name!r} lacks the tensor {name} of shape "
            f"{list(state[name].shape)}. It was written by another version of corral."
        )
    copy_into(state, saved)
    return policy


def _fitting(state: Mapping[str, Tensor], saved: Mapping[str, Array]) -> set[str]:
    return {name for name in state.keys() & saved if state[name].shape == saved[name].shape}


def _misfits(state: Mapping[str, Tensor], saved: Mapping[str, Array]) -> list[str]:
    unmatched = (state.keys() | saved) - _fitting(state, saved)
    return sorted({_module(name) for name in unmatched if not _is_adams(name)})


def _module(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _is_adams(tensor_name: str) -> bool:
    return "adam" in tensor_name.split(".")
