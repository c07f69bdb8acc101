"""The folder and environment variables that keep an embedded Ray from contacting the outside."""

import site
import sys
import tempfile
from pathlib import Path

# Ray's socket paths add 84 characters, and a socket path may have at most 103.
_MAX_TEMP_PATH = 19


def make_folder() -> Path:
    """Make a private folder to be Ray's home and hold its sockets and logs."""
    parent = tempfile.gettempdir()
    if sys.platform != "win32" and not (parent.isascii() and len(parent) <= _MAX_TEMP_PATH):
        parent = "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="corral-", dir=parent))
    # Without this file, Ray probes cloud metadata addresses to identify its provider.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def environment(folder: Path) -> dict[str, str]:
    """Return the variables to set before Ray is imported, for a folder from `make_folder`."""
    return {
        "HOME": str(folder),
        "USERPROFILE": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),  # Keeps `pip install --user` packages importable.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # Despite its name, this is what keeps Ray on 127.0.0.1 under Linux.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray is told of no GPUs, and would hide them from the players and from --worker-device.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        # Ray would lower the scheduling priority of its actors, and so of the players.
        "RAY_worker_niceness": "0",
        # Under `uv run`, Ray would pack up the working folder and install it anew for each actor.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
