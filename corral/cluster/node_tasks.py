"""Short jobs that run on a node and print results to their log.

Only `key` needs corral's dependencies to be installed.

python -m corral.cluster.node_tasks probe FILE DISTRIBUTION...
python -m corral.cluster.node_tasks key
python -m corral.cluster.node_tasks send FOLDER PATTERN
"""

import base64
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trainer_service.core.output.file_transfer import chunk_folder

RESULT_PREFIX = "corral: "
"""Starts each line that holds a JSON result. The last such line holds `null`."""

_KEY_LINGER_S = 120.0  # The job holds its GPU until it is stopped, or for this long.
_SEND_LINGER_S = 3600.0  # Exit after this long if the downloading command has died.


def _probe(file: str, *distributions: str) -> Iterator[Any]:
    versions = {}
    for name in distributions:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    # Unlike Path's methods, these functions never raise for an unknown user or a closed folder.
    path = os.path.expanduser(file)  # noqa: PTH111
    candidates = path, f"{path}.x86_64"  # A build may be named without its suffix.
    has_file = any(map(os.path.isfile, candidates))
    yield {"python": sys.version_info[:2], "versions": versions, "has_file": has_file}


def _make_key() -> Iterator[Any]:
    """Leave a private key in a file that only this user can read, so that it crosses no network."""
    from trainer_service.transport.tls import generate_keys

    private_key, public_key = generate_keys()
    with tempfile.NamedTemporaryFile("w", prefix="corral-key-", delete=False) as file:
        file.write(private_key)
    yield {"key_file": file.name, "public_key": public_key}


def _send(folder: str, pattern: str) -> Iterator[Any]:
    for path, data in chunk_folder(Path(folder).expanduser(), pattern):
        yield path, base64.b64encode(data).decode()


def _print_results(results: Iterator[Any]) -> None:
    for result in results:
        sys.stdout.write(f"{RESULT_PREFIX}{json.dumps(result)}\n")
    sys.stdout.write(f"{RESULT_PREFIX}null\n")
    sys.stdout.flush()


def _main(task: str, *arguments: str) -> None:
    if task == "probe":
        _print_results(_probe(*arguments))
    elif task == "key":
        _print_results(_make_key())
        time.sleep(_KEY_LINGER_S)
    else:
        _send_and_erase(*arguments)


def _send_and_erase(folder: str, pattern: str) -> None:
    """Print the files, wait to be stopped, and then empty the log, which Ray never deletes."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _print_results(_send(folder, pattern))
        time.sleep(_SEND_LINGER_S)
    finally:
        sys.stdout.flush()
        os.ftruncate(sys.stdout.fileno(), 0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
