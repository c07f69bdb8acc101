"""Real `corral` processes, and waiting for conditions."""

import itertools
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from corral import Client
from workers.envs.supervision import OWN_SESSION

IS_WINDOWS = sys.platform == "win32"
BUILD_SUFFIX = {"win32": ".exe", "darwin": ".app"}.get(sys.platform, ".x86_64")
ROOT = Path(__file__).parents[2]
CORRAL = [sys.executable, "-m", "corral"]
# The frame rate leaves the cores to the commands that a test starts beside the run.
ENDLESS = """
engine_settings: {target_frame_rate: 80}
default_settings:
  max_steps: 1e9
  summary_freq: 1000
  hyperparameters: {batch_size: 128, buffer_size: 512}
  network_settings: {hidden_units: 16, normalize: true}
"""
PLAY_BALL = (
    "import sys, corral.__main__ as m; sys.argv[1:] = 'play', 'ball', *sys.argv[1:3]; m.main()"
)
TEST_PLAYER = [sys.executable, "-m", "tests.support.player"]
# Only a hang should use this up. On two busy cores a test takes four times as long as alone.
PATIENCE_S = 240
START_S = 40 if IS_WINDOWS else 10  # for a player to connect. Under Wine that is slow.

# A port that the system hands out could go to anyone before a slow process binds it. These lie
# below that range, in a block for each of xdist's processes (gw0, gw1, ...) and one for no xdist.
_BLOCK = int(os.environ.get("PYTEST_XDIST_WORKER", "-1").removeprefix("gw")) + 1
_OWN_PORTS = itertools.count(20_000 + 100 * _BLOCK)


# A Windows build is a program. This is the script in it, which runs Python's arguments in place.
_WINDOWS_BUILD = """#!python
import runpy, sys
sys.path.insert(0, {root!r})
first, *rest = {words!r} + sys.argv[1:]
sys.argv = rest if first in ("-m", "-c") else [first, *rest]
if first == "-m":
    runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
elif first == "-c":
    exec(rest[0])
else:
    runpy.run_path(first, run_name="__main__")
"""
# Only a process on the same console can press Ctrl-C there.
_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def posix_only(what):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {what}")


def home_at(folder):
    return dict.fromkeys(("HOME", "USERPROFILE"), str(folder))


def tokens_at(folder):
    """The variables that make a command look for the user's tokens in another folder."""
    names = {"win32": ["APPDATA"], "darwin": ["HOME"]}.get(sys.platform, ["XDG_CONFIG_HOME"])
    return dict.fromkeys(names, str(folder))


def python(code):
    return [sys.executable, "-c", code]


def wait_until(condition, timeout_s=PATIENCE_S):
    asked_s = time.monotonic()
    deadline_s = asked_s + timeout_s
    while not (result := condition()):
        now_s = time.monotonic()
        assert now_s < deadline_s, "the condition never came true"
        # A costly condition must not starve the processes that it waits for.
        time.sleep(min(0.02 + 3 * (now_s - asked_s), 2))
        asked_s = time.monotonic()
    return result


def is_free(port):
    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not IS_WINDOWS)
        probe.bind(("127.0.0.1", port))
        return True
    return False


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    return next(filter(is_free, _OWN_PORTS))


def make_build(folder, command, name="Game"):
    """Write a stand-in for this system's Unity build. The command must be Python's."""
    assert command[0] == sys.executable
    build = folder / f"{name}{BUILD_SUFFIX}"
    words = list(map(str, command))
    program = build / "Contents/MacOS" / name if sys.platform == "darwin" else build
    program.parent.mkdir(parents=True, exist_ok=True)
    if IS_WINDOWS:
        from distlib.scripts import ScriptMaker

        script = build.with_suffix(".py")
        script.write_text(_WINDOWS_BUILD.format(root=str(ROOT), words=words[1:]), "utf-8")
        maker = ScriptMaker(str(folder), str(folder))
        maker.force = True
        maker.clobber = True
        maker.make(script.name)
        script.unlink()
    else:
        write_script(program, words)
    return build


def write_script(path, command):
    words = shlex.join(map(str, command))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} exec {words} "$@"\n')
    path.chmod(0o755)
    return path


class Started:
    def __init__(self, process, log, folder):
        self.process = process
        self._log = log
        self._folder = folder

    @property
    def output(self):
        return self._log.read_text("utf-8", "replace")

    def wait_for(self, condition):
        def met():
            has_exited = self.process.poll() is not None
            result = condition()
            assert result or not has_exited, self.output
            return result

        return wait_until(met)

    def wait_to_say(self, pattern):
        return self.wait_for(lambda: re.search(pattern, self.output))

    def address(self, run_id):
        file = self._folder / "results" / run_id / "run_logs" / "address"
        self.wait_for(file.exists)
        return file.read_text().strip()

    def client(self, run_id, **credentials):
        return Client(self.address(run_id), **credentials)

    def press_ctrl_c(self):
        """Interrupt the command and every other process that a terminal's Ctrl-C would reach."""
        if IS_WINDOWS:
            subprocess.run([*python(_PRESS_CTRL_C), str(self.process.pid)], check=True)
        else:
            os.killpg(self.process.pid, signal.SIGINT)

    def finish(self):
        return self.process.wait(PATIENCE_S)


class Commands:
    def __init__(self, folder):
        self.folder = folder
        # Every descendant inherits the mark, which SPT_NOENV keeps readable in Ray's processes.
        self.environ = {**os.environ, "CORRAL_TEST_MARK": str(folder), "SPT_NOENV": "1"}
        self._count = 0

    def start(self, *arguments, prefix=(), program=CORRAL, environ=None, **options):
        self._count += 1
        log = self.folder / f"output-{self._count}.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                [*prefix, *program, *map(str, arguments)],
                **(streams | options),
                cwd=self.folder,
                env=self.environ | (environ or {}),
                **OWN_SESSION,
            )
        return Started(process, log, self.folder)

    def run(self, *arguments, **options):
        started = self.start(*arguments, **options)
        return started.finish(), started.output

    def succeed(self, *arguments, **options):
        code, output = self.run(*arguments, **options)
        assert code == 0, output
        return output

    def leftovers(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):  # Wine raises the latter for a dying process.
                if process.environ().get("CORRAL_TEST_MARK") == str(self.folder):
                    process.info = process.as_dict(["environ", "name", "cmdline"])
                    found.append(process)
        return found

    def find(self, text):
        """List the test's processes that have a text near the start of their command line."""
        found = []
        for process in self.leftovers():
            words = process.info["cmdline"] or []
            if text in " ".join(words[:6]):
                found.append(process)
        # On Windows, a venv's python.exe only launches the real interpreter.
        launchers = {process.ppid() for process in found}
        return [process for process in found if process.pid not in launchers]

    def kill_leftovers(self):
        for process in self.leftovers():
            with suppress(psutil.Error):
                process.kill()
