"""Short jobs that run on a node and answer in their log. They need only Python itself.

python -m corral.cluster.errands survey FILE DISTRIBUTION...
python -m corral.cluster.errands send FOLDER PATTERN
"""

import base64
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trainer_service.core.parcels import cut_folder

MARK = "corral: "
"""Begins each line of an answer. The last holds `null`."""


def _survey(file: str, *distributions: str) -> Iterator[Any]:
    versions = {}
    for name in distributions:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    # A build may be named without its suffix.
    has_file = any(os.path.isfile(os.path.expanduser(file + end)) for end in ("", ".x86_64"))  # noqa: PTH111, PTH113
    yield {"python": sys.version_info[:2], "versions": versions, "has_file": has_file}


def _send(folder: str, pattern: str) -> Iterator[Any]:
    for path, data in cut_folder(Path(folder).expanduser(), pattern):
        yield path, base64.b64encode(data).decode()


def _main(errand: str, *arguments: str) -> None:
    answers = _survey(*arguments) if errand == "survey" else _send(*arguments)
    for answer in answers:
        sys.stdout.write(f"{MARK}{json.dumps(answer)}\n")
    sys.stdout.write(f"{MARK}null\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
