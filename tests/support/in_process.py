"""A learner and its workers as threads of the test, over real gRPC."""

import os
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from corral import Client
from tests.support.processes import PATIENCE_S, make_build, wait_until
from trainer_service.config.loading import load_configuration
from trainer_service.config.run import RunSettings
from trainer_service.learner.learner import Learner
from trainer_service.restore.start import resolve_start
from trainer_service.runs.run_folder import RunFolder
from trainer_service.server.port import listening
from trainer_service.server.services import serve
from trainer_service.transport.address import Address
from trainer_service.transport.endpoints import LearnerEndpoint
from workers.envs.registry import kind_of
from workers.plan import PlayerPlan, WorkerPlan
from workers.worker import Worker

SMALL = {
    "hyperparameters": {"batch_size": 128, "buffer_size": 512, "num_epoch": 2},
    "network_settings": {"hidden_units": 16, "normalize": True},
    "max_steps": 3000,
    "summary_freq": 1000,
}


def run_settings(tmp_path, env=None, behavior=None, options=None, **sections):
    return RunSettings.model_validate(
        {
            "default_settings": SMALL | (behavior or {}),
            "env_settings": {"env_path": "builtin:ferry", "seed": 1} | (env or {}),
            "checkpoint_settings": {"results_dir": tmp_path / "results"} | (options or {}),
        }
        | sections
    )


def lamp_settings(tmp_path, *arguments, behavior=None, env=None, **options):
    """Settings that train `tests.support.lamp`, launched with these arguments."""
    build = make_build(tmp_path, [sys.executable, "-m", "tests.support.lamp", *arguments])
    quick = {
        "hyperparameters": {"batch_size": 64, "buffer_size": 256, "learning_rate": 0.01},
        "network_settings": SMALL["network_settings"] | {"vis_encode_type": "fully_connected"},
    }
    env = {"env_path": str(build)} | (env or {})
    return run_settings(tmp_path, env, quick | (behavior or {}), options)


def shipped_settings(tmp_path, name, behavior=None, **env):
    """The configuration that comes with an environment, with some of it overridden."""
    path = kind_of(name).find_config(name)
    flags = {
        "behaviors": dict.fromkeys(load_configuration(path).settings.behaviors, behavior),
        "env_settings": {"env_path": name, "seed": 1} | env,
        "checkpoint_settings": {"results_dir": tmp_path / "results"},
    }
    return load_configuration(path, flags).settings


@dataclass
class Run:
    learner: Learner
    folder: RunFolder
    address: Address

    def client(self):
        return Client(str(self.address), plaintext=True)  # This learner has no token to prove.

    def behavior(self, name):
        return self.learner.stats().behaviors.get(name)

    def wait_for(self, condition):
        def met():
            assert self.learner.outcome.error is None, self.learner.outcome.error
            return condition()

        return wait_until(met)


@contextmanager
def running(settings, workers=((0,),), lockstep=False, devices=("cpu",)):
    options = settings.checkpoint_settings
    folder = RunFolder(options.results_dir, options.run_id)
    players = PlayerPlan.of(settings, folder.logs, folder.path, os.environ)
    with folder.claim(options), listening(Address("127.0.0.1", 0)) as (server, address):
        start = resolve_start(folder, settings)
        learner = Learner(start, folder, list(map(torch.device, devices)), lockstep=lockstep)
        serve(server, learner)
        plans = [
            WorkerPlan(learner=LearnerEndpoint(address), numbers=n, players=players)
            for n in workers
        ]
        threads = [threading.Thread(target=Worker(plan).run, daemon=True) for plan in plans]
        for thread in threads:
            thread.start()
        try:
            yield Run(learner, folder, address)
        finally:
            learner.close()
            for thread in threads:
                thread.join(30)


def train(settings, *, lockstep=True, **options):
    """Run to the end, which may be an error in `learner.outcome.error`.

    In lockstep one player's training is the same every time, though it plays on for as long as the
    last save takes. Otherwise steps, episodes and checkpoints all depend on the scheduler, and a
    test may assert only what holds in any order.
    """
    with running(settings, lockstep=lockstep, **options) as run:
        assert run.learner.outcome.is_over.wait(PATIENCE_S)
    return run


def reaches(target, settings, **options):
    """Whether a hundred episodes in a row average the target before `max_steps`."""
    aim = {"target_reward": target}
    default = settings.default_settings
    sections = {
        "default_settings": default.model_copy(update=aim) if default else None,
        "behaviors": {name: own.model_copy(update=aim) for name, own in settings.behaviors.items()},
    }
    learner = train(settings.model_copy(update=sections), **options).learner
    assert learner.outcome.error is None
    return any(each.reached_target for each in learner.stats().behaviors.values())
