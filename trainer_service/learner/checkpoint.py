"""The checkpoint format: one safetensors file, with a JSON description in its header."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainer_service.core.errors import CorralError, NotSupportedError
from trainer_service.core.run_stats import Ledger
from trainer_service.core.specs import BehaviorSpec
from trainer_service.learner.run_folder import write_atomically

log = logging.getLogger(__name__)

SUFFIX = ".safetensors"
_HEADER_KEY = "corral"
_SHAPING_SETTINGS = ("normalize", "hidden_units", "num_layers")


class Description(BaseModel, frozen=True):
    """What a checkpoint says of itself.

    Attributes:
        format_version: Rises when an older release could no longer read the file.
        spec: The behaviour's sensors and actions.
        settings: Its section of the configuration.
        step: Its step.
        policy_version: How many updates it has had.
        ledger: Where its decisions went.
        mean_reward: Over its last 100 episodes.
        created: In seconds since 1970.
    """

    format_version: Literal[1] = 1
    spec: BehaviorSpec
    settings: dict[str, Any]
    step: int
    policy_version: int
    ledger: Ledger
    mean_reward: float | None
    created: float


def find_checkpoints(folder: Path) -> list[Path]:
    """List a behaviour's checkpoints, oldest first.

    Args:
        folder: The behaviour's, which need not exist.
    """
    pattern = re.compile(rf".+-(\d+){re.escape(SUFFIX)}")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob(f"*{SUFFIX}"))
    return [path for _, path in sorted((int(m[1]), path) for m, path in matches if m)]


def write_checkpoint(path: Path, description: Description, state: Mapping[str, Tensor]) -> None:
    """Save atomically.

    Args:
        path: The file.
        description: Goes into its header.
        state: Tensors by name, on any device.
    """
    copies = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    header = {_HEADER_KEY: description.model_dump_json()}
    write_atomically(path, safetensors.torch.save(copies, header))


def read_description(path: Path) -> Description:
    """Read a checkpoint's header alone.

    Args:
        path: The file.

    Raises:
        CorralError: It is missing, damaged, or of a format that this release does not know.
    """
    if path.suffix == ".pt":
        raise NotSupportedError(f"Loading the ML-Agents checkpoint {path}")
    try:
        with safe_open(path, "pt") as file:
            return Description.model_validate_json((file.metadata() or {}).get(_HEADER_KEY, "{}"))
    except (OSError, SafetensorError) as error:
        raise CorralError(f"Cannot read the checkpoint {path}: {error}") from None
    except ValidationError as error:
        if any(problem["loc"] == ("format_version",) for problem in error.errors()):
            raise CorralError(
                f"{path} was written by a newer corral. Upgrade to read it."
            ) from None
        raise CorralError(f"{path} is not a corral checkpoint.") from None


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
        shape = ", ".join(f"{key}: {str(network[key]).lower()}" for key in _SHAPING_SETTINGS)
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


def _module(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _is_adams(tensor_name: str) -> bool:
    return tensor_name.startswith("adam.")
