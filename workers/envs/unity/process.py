"""Launching, watching and killing the process of a Unity build."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

import psutil

from workers.envs.log_file import player_logs
from workers.envs.supervision import OWN_SESSION, describe_exit, kill_session
from workers.envs.unity import watchdog
from workers.envs.unity.executable import find_executable
from workers.plan import PlayerPlan

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_KILL_TIMEOUT_S = 5.0


def player_command(plan: PlayerPlan, number: int, port: int) -> list[str]:
    """Build the same command line as ML-Agents."""
    command = [str(find_executable(str(plan.env.env_path), plan.working_dir))]
    if plan.is_headless(number):
        command += ["-nographics", "-batchmode"]
    command += ["--mlagents-port", str(port)]
    if "-logfile" not in map(str.lower, plan.env.env_args):
        command += ["-logFile", str(plan.logs / f"Player-{number}.log")]
    return [*command, *plan.env.env_args]


class PlayerProcess:
    """Runs a build behind a watchdog, out of reach of the terminal's Ctrl-C."""

    def __init__(self, plan: PlayerPlan, number: int, port: int) -> None:
        """Launch the build. `port` must already be listening."""
        command = player_command(plan, number, port)
        self._logs = player_logs(plan.logs, number)
        for log in self._logs:
            log.rotate()
        _, console_log = self._logs
        with console_log.path.open("ab") as console:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                cwd=plan.working_dir,
                env=without_proxy_for_localhost(plan.environ),
                **OWN_SESSION,
            )

    def exit_reason(self) -> str | None:
        """Describe how the player ended, or return None while it runs."""
        code = self._watchdog.poll()
        if code is None:
            return None
        if code < 0:
            return "lost its watchdog"
        return describe_exit(code)

    def memory_bytes(self) -> int:
        """Return the resident memory of the player and its descendants."""
        total = 0
        with suppress(psutil.Error):  # `exit_reason` reports a player that has just ended.
            for process in psutil.Process(self._watchdog.pid).children(recursive=True):
                total += process.memory_info().rss
        return total

    def trim_logs(self) -> None:
        for log in self._logs:
            log.trim()

    def log_tail(self) -> str:
        """Quote the end of the player's logs, for an error message."""
        return "".join(log.quote() for log in self._logs)

    def kill(self) -> bool:
        """Tell the watchdog to kill the player, and return whether the player is dead yet."""
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.close()
        code = self._watchdog.poll()
        if code is None:
            with suppress(psutil.Error):  # The watchdog may be suspended along with the player.
                psutil.Process(self._watchdog.pid).resume()
        elif code < 0:  # The watchdog was killed, and has left the player behind.
            kill_session(self._watchdog.pid)
        return code is not None

    def wait(self) -> None:
        """Wait for the player to die after `kill`."""
        with suppress(subprocess.TimeoutExpired):  # The player may be stuck in a device driver.
            self._watchdog.wait(_KILL_TIMEOUT_S)


def without_proxy_for_localhost(environ: Mapping[str, str]) -> dict[str, str]:
    """Return a player's environment variables, with `localhost` added to `no_proxy`.

    Unity's gRPC library sends its calls to an HTTP proxy unless `no_proxy`, in lower case, lists
    `localhost`. The library knows no wildcard, and does not trim spaces.
    """
    # Other libraries read NO_PROXY only while there is no no_proxy, so its hosts are carried over.
    hosts = environ.get("no_proxy") or environ.get("NO_PROXY")
    name = "NO_PROXY" if os.name == "nt" else "no_proxy"  # Windows ignores the case of a name.
    return {**environ, name: f"{hosts},localhost" if hosts else "localhost"}


def proxy_advice(environ: Mapping[str, str]) -> str:
    """Return a warning sentence if a proxy is set, or else an empty string.

    A player that the user starts most likely has the same variables as `environ`.
    """
    for name, value in environ.items():
        if value and name.lower() in _PROXY_VARIABLES:
            return (
                f" {name} is set, so Unity will call that proxy instead, unless it was started "
                "with localhost in the lower-case variable no_proxy."
            )
    return ""
