"""A script that runs the command in its arguments, and kills it when standard input closes.

The worker holds the other end of that pipe, so a player cannot outlive its worker, even if the
player is frozen and the worker was killed outright. The script imports only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading

CANNOT_EXECUTE = 126  # As in a shell, where death by signal n is also 128 + n.
# From Windows' winnt.h.
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000


def bind_descendants() -> None:
    """On Windows, have the system kill all later descendants when this process ends in any way."""
    if sys.platform == "win32":
        kernel = ctypes.windll.kernel32
        handle = ctypes.c_void_p
        job = handle(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = _KILL_ON_JOB_CLOSE  # its LimitFlags
        size = ctypes.sizeof(limits)
        kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, limits, size)
        kernel.AssignProcessToJobObject(job, handle(kernel.GetCurrentProcess()))


def _kill(player: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            player.kill()
        else:
            os.killpg(player.pid, signal.SIGKILL)  # A build may be a script that starts the game.


def _kill_when_stdin_closes(player: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    _kill(player)


def _main() -> int:
    bind_descendants()
    group = None if sys.platform == "win32" else 0
    try:
        player = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=group)
    except OSError as error:
        sys.stderr.write(f"{error}\n")
        return CANNOT_EXECUTE
    threading.Thread(target=_kill_when_stdin_closes, args=[player], daemon=True).start()
    code = player.wait()
    _kill(player)
    if code < 0:  # The player died by the signal whose number is -code.
        return 128 - code
    # Windows' codes, such as 0xC0000005, pass through `sys.exit` only as signed numbers.
    return ctypes.c_int32(code).value


if __name__ == "__main__":
    sys.exit(_main())
