"""`make chaos`: ten minutes of training while players, workers and the learner are attacked.

`CHAOS_AUTO=1` trains with `--auto`, and `CHAOS_SEED` chooses other faults.
Between two deaths of the learner, the ledger is audited against the players' own counts.
"""

import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import yaml

from tests.support.counted_player import total_decisions
from tests.support.processes import free_port, make_build, wait_until
from tests.support.results import stale_models
from trainer_service.runs.checkpoint import read_newest
from workers.scenes.ball import Ball
from workers.scenes.catalog import find_config

SECONDS = 600
LEAST_FAULTS = 50
FAULTS_PER_LIFE = 10
SEED = int(os.environ.get("CHAOS_SEED", "1"))
PLAYERS = 3
AGENTS = Ball.agents_per_area
AUTO = "--auto" if os.environ.get("CHAOS_AUTO") else "--no-auto"
WINDOW = 4096 // 8  # of a worker that is alone. `--auto` stays within it for two million steps.
DEATHS = {"player": [signal.SIGKILL, signal.SIGSEGV], "worker": [signal.SIGKILL, signal.SIGTERM]}


class Chaos:
    """`corral train` with two actors, and one `corral worker`, of a player each."""

    def __init__(self, commands):
        self.commands = commands
        self.folder = commands.folder
        self.rng = random.Random(SEED)
        config = yaml.safe_load(find_config("ball").read_text())
        config["behaviors"]["Ball"]["max_steps"] = 10**7
        (self.folder / "ball.yaml").write_text(yaml.safe_dump(config))
        player = [sys.executable, "-m", "tests.support.counted_player", "--counts", self.folder]
        self.env = "--env", make_build(self.folder, player), "--timeout-wait", 10
        self.faults = Counter()
        self.wake_s = {}
        self.guest = None
        self.port = free_port()  # Any other run could take the default while the learner is dead.

    def start_learner(self):
        (self.folder / "results/ppo/run_logs/address").unlink(missing_ok=True)
        self.learner = self.commands.start(
            *("train", "ball.yaml", *self.env, "--num-envs", 2, "--num-workers", 2),
            *("--auto-resume", "--checkpoint-seconds", 10, "--seed", SEED, AUTO),
            *("--listen", f"127.0.0.1:{self.port}"),
        )
        self.client = self.learner.client("ppo")

    def check_models(self):
        """Resume with no players, so that the folder stands still, and compare it with itself."""
        run = self.folder / "results/ppo"
        (run / "run_logs/address").unlink(missing_ok=True)
        alone = self.commands.start("learner", "--resume", "--listen", f"127.0.0.1:{free_port()}")
        with alone.client("ppo") as client:
            assert not stale_models(run)
            client.stop()
        assert alone.finish() == 0

    def look_after(self):
        """Do what a scheduler would, and wake whoever has been suspended for long enough."""
        assert self.learner.process.poll() is None, self.learner.output
        if self.guest is None or self.guest.process.poll() is not None:
            assert self.guest is None or self.guest.process.returncode in (-9, 143), (
                self.guest.output
            )
            address = self.learner.address("ppo")
            self.guest = self.commands.start(
                "worker", "--learner", address, *self.env, "--log-dir", "logs"
            )
        for process, wake_s in list(self.wake_s.items()):
            if time.monotonic() > wake_s or not process.is_running():
                del self.wake_s[process]
                with suppress(psutil.Error):
                    process.resume()

    def wait(self, seconds):
        until_s = time.monotonic() + seconds
        wait_until(lambda: self.look_after() or time.monotonic() > until_s)

    def strike(self):
        """Kill or suspend something that has been at work, and return what was done to what."""
        found = {"learner": [psutil.Process(self.learner.process.pid)], "player": [], "worker": []}
        for process in self.commands.leftovers():
            count = self.folder / f"{process.pid}.count"
            with suppress(psutil.Error):
                if count.exists() and int(count.read_text() or 0):
                    found["worker"].append(process.parent().parent())
                    found["player"].append(process)
        kind = self.rng.choice(["player"] * 3 + ["worker"] * 3 + ["learner"])
        kind = kind if found[kind] else "learner"
        victim = self.rng.choice(found[kind])
        fault = "suspended" if kind == "learner" else self.rng.choice(["killed", "suspended"])
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(
                self.rng.choice(DEATHS[kind]) if fault == "killed" else signal.SIGSTOP
            )
            self.faults[f"{kind} {fault}"] += 1
            if fault == "suspended":  # for less than every timeout, or for more
                seconds = 3 if kind == "learner" else self.rng.choice([3, 20])
                self.wake_s[victim] = time.monotonic() + seconds
        return kind

    def audit(self):
        """Let everything recover, hold it still, and return the two counts of decisions."""

        def is_whole():
            self.look_after()
            if self.wake_s:
                return False
            players = [player for worker in self.client.workers() for player in worker.players]
            return len(players) == PLAYERS and all(p.connected and p.steps for p in players)

        wait_until(is_whole)
        self.client.pause()
        counts = None
        while counts != (counts := (total_decisions(self.folder), self.ball().ledger.decisions)):
            self.wait(1.5)
        ledger = self.ball().ledger
        kept = ledger.trained + ledger.buffered + ledger.not_training
        assert ledger.decisions == kept + sum(ledger.discarded.values())
        self.client.resume()
        return counts

    def ball(self):
        return self.client.stats().behaviors["Ball"]

    def live_once(self):
        self.start_learner()
        before = self.audit()
        struck = Counter()
        for _ in range(FAULTS_PER_LIFE):
            self.wait(self.rng.uniform(1, 5))
            struck[self.strike()] += 1
        made, counted = (now - then for now, then in zip(self.audit(), before, strict=True))
        print(f"{dict(struck)}: players made {made:,} decisions, the ledger counts {counted:,}")
        # A dead player may not have read its last answer. A dead worker takes its window along.
        assert -struck["player"] * AGENTS <= made - counted <= struck["worker"] * (WINDOW + AGENTS)

    def kill_learner(self):
        self.wait(self.rng.uniform(0, 3))
        self.learner.process.kill()
        self.learner.finish()
        self.client.close()
        self.faults["learner killed"] += 1
        guest = psutil.Process(self.guest.process.pid)
        survivors = {guest, *guest.children(recursive=True)}
        wait_until(lambda: set(self.commands.leftovers()) <= survivors, timeout_s=15)


def test_a_run_reaches_its_target_through_any_faults(commands):
    chaos = Chaos(commands)
    began_s = time.monotonic()
    saved_step = 0
    chaos.live_once()
    while time.monotonic() - began_s < SECONDS or chaos.faults.total() < LEAST_FAULTS:
        chaos.kill_learner()
        step = read_newest(commands.folder / "results/ppo/Ball").metadata.step
        assert step > saved_step
        saved_step = step
        chaos.check_models()
        chaos.live_once()
        assert f"Resuming Ball from step {step}." in chaos.learner.output

    ball = chaos.ball()
    chaos.client.stop()
    assert (chaos.learner.finish(), chaos.guest.finish()) == (0, 0)
    print(
        f"{chaos.faults.total()} faults in {time.monotonic() - began_s:.0f} s: {dict(chaos.faults)}"
    )
    print(f"Step {ball.step:,}, mean reward {ball.mean_reward:.1f}. {ball.ledger}")
    assert ball.mean_reward >= Ball.target
    wait_until(lambda: not commands.leftovers(), timeout_s=15)
