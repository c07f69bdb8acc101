"""The surroundings in which an embedded Ray contacts nothing outside the machine."""

import site
import sys
import tempfile
from pathlib import Path

# Ray's sockets lie 84 characters deeper, and a socket's path may have 103.
_MAX_TEMP_PATH = 19


def make_folder() -> Path:
    """Make a private folder to be Ray's home and hold its sockets and logs."""
    parent = tempfile.gettempdir()
    if sys.platform != "win32" and not (parent.isascii() and len(parent) <= _MAX_TEMP_PATH):
        parent = "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="corral-", dir=parent))
    # Without this file, Ray asks the clouds' metadata addresses which of them it runs on.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def environment(folder: Path) -> dict[str, str]:
    """Return the variables to set before Ray is imported.

    Args:
        folder: From `make_folder`.
    """
    return {
        "HOME": str(folder),
        "USERPROFILE": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),  # What `pip install --user` put in the real home.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # Despite its name, this is what keeps Ray on 127.0.0.1 under Linux.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray is told of no GPUs, and would hide them from the players and from --worker-device.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        # Ray would put its actors, and so the players, last in line for the cores.
        "RAY_worker_niceness": "0",
        # Under `uv run`, Ray would pack up the working folder and install it anew for each actor.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
