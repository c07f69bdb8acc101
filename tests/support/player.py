"""A Unity player whose observations are numbered, and which keeps a diary of what it was told.

Its agents decide at different rates, end episodes in both ways, and come back under new ids.
"""

import argparse
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Aggregation, Brain, PlayerStat
from trainer_service.core.simulation import AgentSteps, Tick
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.unity_client import play

SENSORS = (ObservationSpec("player", (1,)), ObservationSpec("number and previous number", (2,)))
ACTIONS = ActionSpec(1, (3,))
LATE_TICK = 30


def reward_for(number):
    return number % 7 / 8


def crash():
    """End as the system ends a process that has run out of memory."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), ctypes.c_uint32(0xC0000017))
    os.kill(os.getpid(), signal.SIGKILL)


class Agent:
    ids = iter(range(10**9))

    def __init__(self, brain, period, lifetime):
        self.brain = brain
        self.period = period
        self.lifetime = lifetime
        self.id = next(self.ids)
        self.restart()

    def restart(self):
        self.age = 0
        self.number = -1


class Numbered:
    def __init__(self, options, seed):
        self.options = options
        self.player = int(options.logFile.stem.rpartition("-")[2])
        self.agents = [Agent(Brain("Early"), 1 + i % 3, 5 + 40 * i) for i in range(5)]
        self.ticks = 0
        self.numbers = iter(range(10**9))
        self.asked = {}
        self.diary = (options.logFile.parent / f"diary-{self.player}.jsonl").open("a", buffering=1)
        self.log = options.logFile.open("w")
        self.note(seed=seed, pid=os.getpid(), home=str(Path.home()), arguments=sys.argv[1:])

    def note(self, **entry):
        self.diary.write(json.dumps(entry) + "\n")

    def note_actions(self, actions):
        for brain, agents in self.asked.items():
            for agent, continuous, discrete in zip(agents, *actions[brain], strict=True):
                action = [float(continuous[0]), int(discrete[0])]
                self.note(behavior=brain.behavior, number=agent.number, action=action)

    def step(self, reply):
        if reply.parameters or reply.reset:
            self.note(parameters=reply.parameters, reset=reply.reset)
        if reply.actions:
            self.note_actions(reply.actions)
        if reply.reset:
            for agent in self.agents:
                agent.restart()
        self.misbehave()
        if self.ticks == LATE_TICK and self.options.late:
            self.agents += [Agent(Brain("Late", team), 1, 9) for team in (0, 1)]

        ending = [agent for agent in self.agents if agent.age >= agent.lifetime]
        endings = self.entries(ending, is_ending=True)
        for agent in ending:
            agent.restart()
            if agent.period == 2:  # These agents come back under new ids.
                agent.id = next(Agent.ids)
        deciding = [agent for agent in self.agents if self.ticks % agent.period == 0]
        self.asked = self.by_brain(deciding)
        self.ticks += 1
        stats = [PlayerStat("Scene/Ticks", 1.0, Aggregation.SUM)]
        return Tick(endings, self.entries(deciding, is_ending=False), stats)

    def misbehave(self):
        options = self.options
        is_first_life = not (self.options.logFile.parent / "died").exists()
        if self.player in options.slow:
            time.sleep(0.01)
        while self.player in options.gated and self.ticks >= 20 and not options.gate.exists():
            time.sleep(0.01)
        while self.ticks == 1 and not all(map(self.has_acted, range(options.together))):
            time.sleep(0.01)
        if options.flood:
            for log in (self.log, sys.stdout):
                print(f"tick {self.ticks}".ljust(100_000, "."), file=log, flush=True)
        if options.faulty and self.player not in options.faulty:
            return
        if self.ticks == options.leak_at and is_first_life:
            (options.logFile.parent / "died").touch()
            self.leak = b"x" * 300_000_000
        if self.ticks == options.crash_at and (is_first_life or options.every_life):
            (options.logFile.parent / "died").touch()
            print("NullReferenceException in Agent.OnActionReceived", file=self.log, flush=True)
            if options.freeze:
                psutil.Process().suspend()
            crash()

    def has_acted(self, player):
        return any("action" in entry for entry in read_diary(self.options.logFile.parent, player))

    @staticmethod
    def by_brain(agents):
        grouped = {}
        for agent in agents:
            grouped.setdefault(agent.brain, []).append(agent)
        return grouped

    def entries(self, everyone, is_ending):
        return {
            brain: self.describe(brain, agents, is_ending)
            for brain, agents in self.by_brain(everyone).items()
        }

    def describe(self, brain, agents, is_ending):
        previous = np.array([agent.number for agent in agents])
        for agent in agents:
            agent.number = next(self.numbers)
            agent.age += 1
        numbers = np.array([agent.number for agent in agents])
        endings = [RowKind.TRUNCATED if a.period == 3 else RowKind.TERMINATED for a in agents]
        readings = np.stack([numbers, previous], axis=1).astype(np.float32)
        mask = np.arange(3) != numbers[:, None] % 3
        reward = reward_for(previous)
        every = self.options.spoil_every
        value = self.options.spoil_with
        if every and self.ticks % every == 0 and (self.options.spoil != "mask" or not is_ending):
            self.note(spoiled=int(numbers[0]), previous=int(previous[0]), is_ending=is_ending)
            match self.options.spoil:
                case "observation":
                    readings[0, 1] = value
                case "reward":
                    reward[0] = value
                case "mask":
                    mask[0] = False
        if self.ticks == self.options.misshape_at:
            readings = readings[:, :1]
        return AgentSteps(
            BehaviorSpec(brain.behavior, SENSORS, ACTIONS),
            agent=np.array([agent.id for agent in agents]),
            kind=np.array(endings) if is_ending else np.zeros(len(agents), int),
            observations=(np.full((len(agents), 1), self.player, np.float32), readings),
            action_mask=mask,
            reward=reward,
            group_reward=np.zeros(len(agents)),
            group=np.zeros(len(agents), int),
        )


def read_diary(logs, player=0):
    path = logs / f"diary-{player}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("-logFile", type=Path)
    parser.add_argument("--late", action="store_true", help="add a behaviour with two teams")
    parser.add_argument("--slow", type=int, nargs="*", default=[], help="these players dawdle")
    parser.add_argument("--gated", type=int, nargs="*", default=[], help="these wait for --gate")
    parser.add_argument("--gate", type=Path)
    parser.add_argument("--together", type=int, default=0, help="so many wait for each other")
    parser.add_argument("--crash-at", type=int)
    parser.add_argument("--freeze", action="store_true", help="instead of dying")
    parser.add_argument("--every-life", action="store_true")
    parser.add_argument("--faulty", type=int, nargs="*", help="only these crash or leak")
    parser.add_argument("--leak-at", type=int, help="take 300 MB")
    parser.add_argument("--flood", action="store_true", help="write 100 kB to each log every tick")
    parser.add_argument("--misshape-at", type=int)
    parser.add_argument("--spoil", choices=["observation", "reward", "mask"])
    parser.add_argument("--spoil-with", type=float)
    parser.add_argument("--spoil-every", type=int, help="ticks")
    options = parser.parse_known_args()[0]
    play(lambda seed, _areas: Numbered(options, seed), options.mlagents_port)
