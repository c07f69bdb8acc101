"""Finding checkpoints and reading their headers, which needs no torch."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from trainer_service.core.errors import CorralError, NotSupportedError
from trainer_service.core.run_stats import Ledger
from trainer_service.core.specs import BehaviorSpec

SUFFIX = ".safetensors"
HEADER_KEY = "corral"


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
        with safe_open(path, "np") as file:
            return Description.model_validate_json((file.metadata() or {}).get(HEADER_KEY, "{}"))
    except (OSError, SafetensorError) as error:
        raise CorralError(f"Cannot read the checkpoint {path}: {error}") from None
    except ValidationError as error:
        if any(problem["loc"] == ("format_version",) for problem in error.errors()):
            raise CorralError(
                f"{path} was written by a newer corral. Upgrade to read it."
            ) from None
        raise CorralError(f"{path} is not a corral checkpoint.") from None
