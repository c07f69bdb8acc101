"""A launched Unity build."""

import subprocess
import sys
from contextlib import suppress

from workers.envs.unity import watchdog
from workers.envs.unity.executable import find_executable
from workers.log_tail import log_tail
from workers.plan import PlayerPlan


def player_command(plan: PlayerPlan, number: int, port: int) -> list[str]:
    """Build the command line that ML-Agents would.

    Args:
        plan: The user's wishes.
        number: The player's.
        port: Where it is to call.
    """
    command = [str(find_executable(str(plan.env.env_path), plan.working_dir))]
    if plan.no_graphics or (plan.no_graphics_monitor and number != 0):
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
        self._log = plan.logs / f"Player-{number}.log"
        self._console = plan.logs / f"Player-{number}-console.log"
        with self._console.open("wb") as console:
            self._watchdog = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    watchdog.__file__,
                    *player_command(plan, number, port),
                ],
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                cwd=plan.working_dir,
                env=plan.environ,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def exit_code(self) -> int | None:
        """Return how the player ended, or None while it runs."""
        return self._watchdog.poll()

    def last_words(self) -> str:
        """Quote the end of the player's logs, for an error message."""
        return log_tail(self._log) + log_tail(self._console)

    def end(self, patience_s: float) -> None:
        """Wait for the player to exit, and kill it if it does not.

        Args:
            patience_s: How long to wait.
        """
        with suppress(subprocess.TimeoutExpired):
            self._watchdog.wait(patience_s)
        self._watchdog.communicate()  # This closes the watchdog's pipe.
