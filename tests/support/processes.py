"""Real `corral` processes, and waiting for conditions."""

import itertools
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from corral import Client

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
TEST_PLAYER = [sys.executable, "-m", "tests.support.player"]
# Only a hang should use this up. On two busy cores a test takes four times as long as alone.
PATIENCE_S = 240

# A port that the system hands out could go to anyone before a slow process binds it. These lie
# below that range, in a block for each of xdist's processes (gw0, gw1, ...) and one for no xdist.
_BLOCK = int(os.environ.get("PYTEST_XDIST_WORKER", "-1").removeprefix("gw")) + 1
_OWN_PORTS = itertools.count(20_000 + 100 * _BLOCK)


def wait_until(condition, timeout_s=PATIENCE_S):
    deadline_s = (asked_s := time.monotonic()) + timeout_s
    while not (result := condition()):
        now_s = time.monotonic()
        assert now_s < deadline_s, "the condition never came true"
        # A costly condition must not starve the processes that it waits for.
        time.sleep(min(0.02 + 3 * (now_s - asked_s), 2))
        asked_s = time.monotonic()
    return result


def is_free(port):
    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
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


def make_build(folder, command, name="Game.x86_64"):
    """Write a script that stands in for a Unity build."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    words = shlex.join(map(str, command))
    path.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} exec {words} "$@"\n')
    path.chmod(0o755)
    return path


class Started:
    def __init__(self, process, log, folder):
        self.process, self._log, self._folder = process, log, folder

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition):
        def met():
            has_exited, result = self.process.poll() is not None, condition()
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
            process = subprocess.Popen(
                [*prefix, *program, *map(str, arguments)],
                **{"stdout": output, "stderr": output} | options,
                cwd=self.folder,
                env=self.environ | (environ or {}),
                start_new_session=True,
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
        return [
            process
            for process in psutil.process_iter(["environ", "name", "cmdline"])
            if (process.info["environ"] or {}).get("CORRAL_TEST_MARK") == str(self.folder)
        ]

    def find(self, text):
        """Those with a text near the start of their command line."""
        return [p for p in self.leftovers() if text in " ".join((p.info["cmdline"] or [])[:6])]

    def kill_leftovers(self):
        for process in self.leftovers():
            with suppress(psutil.Error):
                process.kill()
