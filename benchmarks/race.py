"""One run of one trainer, judged only by what its simulations saw."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.witness import CURVES_VARIABLE, EPISODES_VARIABLE
from trainer_service.core.arrays import Array

_ROOT = Path(__file__).parents[1]
_START_TIMEOUT_S = 60.0
_EXIT_TIMEOUT_S = 60.0


class Curve(NamedTuple):
    """All of a run's players together, from its first action.

    Attributes:
        seconds: [T] Since the launch.
        steps: [T] Decisions so far.
        reward: [T] The mean of each player's last episodes, or NaN before it has had enough.
    """

    seconds: Array
    steps: Array
    reward: Array

    @property
    def steps_per_s(self) -> float:
        """The mean rate over the whole run."""
        return float((self.steps[-1] - self.steps[0]) / (self.seconds[-1] - self.seconds[0]))

    def reaching(self, target: float) -> tuple[float, float]:
        """Return the seconds and steps at which the reward reached a target, or infinities."""
        for index in np.flatnonzero(self.reward >= target):
            return float(self.seconds[index]), float(self.steps[index])
        return np.inf, np.inf


def race(
    command: Sequence[str | Path],
    env: str | Sequence[str],
    *,
    seconds: float,
    target: float = np.inf,
    episodes: int = 100,
) -> Curve:
    """Run a trainer until it ends, reaches a target, or has had its time.

    Args:
        command: A trainer that takes `mlagents-learn`'s flags.
        env: An `--env`, or else the arguments of `benchmarks.player`.
        seconds: How long the trainer may run, from its first action.
        target: A mean reward.
        episodes: How many of the last episodes make a mean reward.

    Raises:
        RuntimeError: The trainer failed.
    """
    with tempfile.TemporaryDirectory(prefix="corral-race-") as scratch:
        folder = Path(scratch)
        log = Path(scratch, "trainer.log")
        flags = [
            "--env",
            env if isinstance(env, str) else make_build(folder, "benchmarks.player", env),
        ]
        environ = {**os.environ, CURVES_VARIABLE: scratch, "PYTHONPATH": str(_ROOT)}
        environ[EPISODES_VARIABLE] = str(episodes)
        # A shell's background job ignores Ctrl-C, and would hand that on to the trainer.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        launched_s = time.time()
        with log.open("wb") as output:
            trainer = subprocess.Popen(
                [*command, *flags], stdout=output, stderr=output, cwd=folder, env=environ
            )
        try:
            while trainer.poll() is None:
                time.sleep(1.0)
                curve = _read_curve(folder, launched_s)
                if not curve and time.time() - launched_s > _START_TIMEOUT_S:
                    trainer.kill()
                if curve and (np.ptp(curve.seconds) >= seconds or (curve.reward >= target).any()):
                    break
            curve = _read_curve(folder, launched_s)
        finally:
            code = _stop(trainer)
        if code or curve is None:
            raise RuntimeError(f"{command} exited with code {code}:\n{log.read_text()}")
        return curve


def _stop(trainer: subprocess.Popen[bytes]) -> int:
    """Press Ctrl-C, kill the trainer if it does not end in time, and return its exit code."""
    trainer.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        return trainer.wait(_EXIT_TIMEOUT_S)
    trainer.kill()
    return trainer.wait()


def make_build(folder: Path, module: str, arguments: Sequence[str]) -> str:
    """Write a script that stands in for a Unity build, and return its path."""
    words = shlex.join([sys.executable, "-m", module, *arguments])
    build = folder / "Player.x86_64"
    build.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(_ROOT))} exec {words} "$@"\n')
    build.chmod(0o755)
    return str(build)


def _read_curve(folder: Path, launched_s: float) -> Curve | None:
    texts = (path.read_text().split("\n")[:-1] for path in folder.glob("*.jsonl"))
    players = [np.array(list(map(json.loads, lines)), float).T for lines in texts if lines]
    if not players:
        return None
    times = np.unique(np.concatenate([player[0] for player in players]))
    steps = np.array([np.interp(times, at, decisions) for at, decisions, _ in players])
    rewards = np.array([np.interp(times, at, reward) for at, _, reward in players])
    return Curve(times - launched_s, steps.sum(axis=0), rewards.mean(axis=0))
