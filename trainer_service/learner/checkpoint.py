"""The checkpoint format: one safetensors file, with a JSON description in its header."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from trainer_service.config.network import NetworkSettings
from trainer_service.core.errors import CorralError
from trainer_service.learner.description import HEADER_KEY, Description, read_description
from trainer_service.learner.run_folder import write_atomically
from trainer_service.policy.policy import Policy

log = logging.getLogger(__name__)

_SHAPING_SETTINGS = (
    "normalize",
    "hidden_units",
    "num_layers",
    "vis_encode_type",
    "goal_conditioning_type",
    "memory",
)


def write_checkpoint(path: Path, description: Description, state: Mapping[str, Tensor]) -> None:
    """Save atomically.

    Args:
        path: The file.
        description: Goes into its header.
        state: Tensors by name, on any device.
    """
    copies = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    header = {HEADER_KEY: description.model_dump_json()}
    write_atomically(path, safetensors.torch.save(copies, header))


def load_checkpoint(path: Path, state: Mapping[str, Tensor], *, whole_policy: bool) -> Description:
    """Copy a checkpoint's tensors into live ones, warning of the modules that do not fit.

    Args:
        path: The file.
        state: The tensors to fill, by name.
        whole_policy: Refuse a checkpoint whose policy differs in any tensor's name or shape.

    Raises:
        CorralError: The file cannot be read, or its policy differs and must not.
    """
    description, saved = read_description(path), safetensors.torch.load_file(path)
    fitting = {name for name in state.keys() & saved if state[name].shape == saved[name].shape}
    # A module is loaded whole or not at all: a normaliser's count is harmful without its mean.
    misfits = sorted({_module(n) for n in (state.keys() | saved) - fitting if not _is_adams(n)})
    if whole_policy and (in_policy := [name for name in misfits if name.startswith("policy.")]):
        network = description.settings["network_settings"]
        shape = ", ".join(f"{key}: {json.dumps(network[key])}" for key in _SHAPING_SETTINGS)
        raise CorralError(
            f"{path} does not fit this run, first at {in_policy[0]}. It was trained with "
            f"{description.spec.describe()}, and {shape}. Restore these, or start a new run with "
            "--initialize-from to keep the parts that still fit."
        )
    if misfits:
        log.warning("These parts of %s do not fit, and start afresh: %s.", path, ", ".join(misfits))
        fitting = {n for n in fitting if _module(n) not in misfits and not _is_adams(n)}
    with torch.no_grad():
        for name in fitting:
            state[name].copy_(saved[name])
    return description


def load_policy(path: Path) -> Policy:
    """Rebuild a policy from its checkpoint alone.

    Args:
        path: The file.

    Raises:
        CorralError: It cannot be read, or lacks part of the policy.
    """
    description = read_description(path)
    policy = Policy(description.spec, NetworkSettings(**description.settings["network_settings"]))
    with safe_open(path, "pt") as file:
        names = file.keys()
        saved = {n: file.get_tensor(n) for n in names if n.startswith("policy.")}
    for name, tensor in policy.state_dict(prefix="policy.").items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise CorralError(
                f"{path} lacks the tensor {name} of shape {list(tensor.shape)}. It is damaged, or "
                "was written by another version of corral."
            )
        tensor.copy_(saved[name])
    return policy


def _module(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _is_adams(tensor_name: str) -> bool:
    return "adam" in tensor_name.split(".")
