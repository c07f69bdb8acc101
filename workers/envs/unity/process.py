"""A launched Unity build."""

import subprocess
import sys
from contextlib import suppress

import psutil

from workers.envs.killing import kill_session
from workers.envs.log_file import LogFile
from workers.envs.unity import proxy, watchdog
from workers.envs.unity.executable import find_executable
from workers.plan import PlayerPlan

_DEATH_TIMEOUT_S = 5.0
_MEANINGS = {
    watchdog.CANNOT_EXECUTE: "this machine cannot execute it",
    127: "a library or a program that it needs is missing",
    128 + 6: "it aborted",
    128 + 9: "it was killed, perhaps for lack of memory",
    128 + 11: "a segmentation fault",
}


def player_command(plan: PlayerPlan, number: int, port: int) -> list[str]:
    """Build the command line that ML-Agents would.

    Args:
        plan: The user's wishes.
        number: The player's.
        port: Where it is to call.
    """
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
        """Launch it.

        Args:
            plan: The user's wishes.
            number: The player's.
            port: Where it is to call, which must be listening already.
        """
        command = player_command(plan, number, port)
        self._logs = [LogFile(plan.logs / f"Player-{number}{s}.log") for s in ("", "-console")]
        for log in self._logs:
            log.put_aside()
        with self._logs[1].path.open("ab") as console:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                cwd=plan.working_dir,
                env=proxy.bypass_for_localhost(plan.environ),
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def fate(self) -> str | None:
        """Say how the player ended, or None while it runs."""
        if (code := self._watchdog.poll()) is None:
            return None
        if code < 0:
            return "lost its watchdog"
        meaning = _MEANINGS.get(code)
        return f"exited with code {code}" + (f" ({meaning})" if meaning else "")

    def memory_bytes(self) -> int:
        """Add up the resident memory of the player and of all that it has started."""
        total = 0
        with suppress(psutil.Error):  # One that has just ended is noticed otherwise.
            for process in psutil.Process(self._watchdog.pid).children(recursive=True):
                total += process.memory_info().rss
        return total

    def trim_logs(self) -> None:
        """Keep them within their cap."""
        for log in self._logs:
            log.trim()

    def last_words(self) -> str:
        """Quote the end of the player's logs, for an error message."""
        return "".join(log.quote() for log in self._logs)

    def kill(self) -> bool:
        """Have the player killed, without waiting, and say whether it is dead yet."""
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.close()
        if (code := self._watchdog.poll()) is None:
            with suppress(psutil.Error):  # If it was suspended with the player, it could not act.
                psutil.Process(self._watchdog.pid).resume()
        elif code < 0:
            kill_session(self._watchdog.pid)
        return code is not None

    def wait(self) -> None:
        """Wait for the end that `kill` has begun."""
        with suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
            self._watchdog.wait(_DEATH_TIMEOUT_S)
