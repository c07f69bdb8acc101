"""Short jobs that run on a node and answer in their log. They need only Python itself.

python -m corral.cluster.node_tasks survey FILE DISTRIBUTION...
python -m corral.cluster.node_tasks send FOLDER PATTERN
"""

import base64
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trainer_service.core.file_transfer import chunk_folder

MARK = "corral: "
"""Begins each line of an answer. The last holds `null`."""

_KEEP_FILES_S = 3600.0  # if the command that fetches them has died


def _survey(file: str, *distributions: str) -> Iterator[Any]:
    versions = {}
    for name in distributions:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    # A build may be named without its suffix.
    has_file = any(os.path.isfile(os.path.expanduser(file + end)) for end in ("", ".x86_64"))  # noqa: PTH111, PTH113
    yield {"python": sys.version_info[:2], "versions": versions, "has_file": has_file}


def _send(folder: str, pattern: str) -> Iterator[Any]:
    for path, data in chunk_folder(Path(folder).expanduser(), pattern):
        yield path, base64.b64encode(data).decode()


def _answer(answers: Iterator[Any]) -> None:
    for answer in answers:
        sys.stdout.write(f"{MARK}{json.dumps(answer)}\n")
    sys.stdout.write(f"{MARK}null\n")
    sys.stdout.flush()


def _main(errand: str, *arguments: str) -> None:
    if errand == "survey":
        _answer(_survey(*arguments))
        return
    # Ray keeps a job's log on the node for good. So this job waits to be stopped, and empties it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _answer(_send(*arguments))
        time.sleep(_KEEP_FILES_S)
    finally:
        sys.stdout.flush()
        os.ftruncate(sys.stdout.fileno(), 0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
