"""Plugins that are named as `module:Class`, and what may and may not import them."""

import copy
import json
import shutil
import sys
import zipfile

import pytest
import torch

from corral.cluster.package import temporary_package
from corral.cluster.shipping import ship_modules
from corral.plugins import Algorithm
from tests.support.in_process import run_settings, train
from tests.support.processes import ROOT, make_build
from tests.support.results import contents
from trainer_service.config.loading import load_configuration
from trainer_service.core.errors import CorralError

PLUGINS = "a2c", "effort", "pooled", "float_properties"
CONFIG = """
behaviors:
  Idle:
    trainer_type: mine.a2c:A2C
    max_steps: 8000
    summary_freq: 1000
    hyperparameters: {batch_size: 64, buffer_size: 128, learning_rate: 0.02, beta: 0}
    network_settings: {vis_encode_type: "mine.pooled:build", hidden_units: 8}
    reward_signals:
      mine.effort:Effort: {strength: 2, free: 0.1}
env_settings:
  side_channels:
    mine.float_properties:FloatProperties: {wind: 2.5}
"""


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "examples/plugins/corral_examples", tmp_path / "mine")
    (tmp_path / "mine/__init__.py").write_text("open('imported', 'w').close()")
    (tmp_path / "c.yaml").write_text(CONFIG)
    return tmp_path


@pytest.mark.many_commands
def test_the_users_file_loads_them_and_a_stored_run_never_does(project, commands):
    build = make_build(project, [sys.executable, "-m", "tests.support.echoing_player"])
    flags = "--env", build, "--num-workers", 0, "--policy-lag", 0, "--seed", 1
    assert "WARNING]" not in commands.succeed("train", "c.yaml", *flags)
    rows = [
        line.split(",") for line in (project / "results/ppo/stats.csv").read_text().splitlines()
    ]
    efforts = [float(row[-1]) for row in rows if row[3] == "Policy/Effort Reward"]
    assert efforts[0] < 3 * efforts[-1] <= 0
    assert any(row[3] == "Properties/wind" for row in rows)

    (imported := project / "imported").unlink()
    run = "results/ppo"
    checkpoint = next(project.glob("results/ppo/Idle/*[0-9].safetensors"))
    commands.succeed("evaluate", run, "--env", build, "--episodes", 2)
    commands.succeed("inspect", checkpoint)
    commands.succeed("compare", run, run)
    commands.succeed("push", run, "--dry-run", "preview")
    for command in (
        ("export", run),
        ("train", "--resume"),
        ("evaluate", checkpoint, "--env", build),
        ("distill", run, "--hidden-units", 4, "--env", build),
    ):
        code, output = commands.run(*command)
        assert (code, "is not imported. If you trust it, set CORRAL_PLUGINS=" in output) == (
            1,
            True,
        )
    assert not imported.exists()

    commands.succeed("export", run, environ={"CORRAL_PLUGINS": "mine.pooled:build"})
    longer = "--resume", "--set", "behaviors.Idle.max_steps=9000"
    assert "Resuming Idle" in commands.succeed("train", "c.yaml", *longer, *flags)


@pytest.mark.parametrize("scene", ["ball", "cliff"])
@pytest.mark.long
def test_the_example_algorithm_learns(project, commands, scene):
    settings = {
        "trainer_type": "mine.a2c:A2C",
        "hyperparameters": {"batch_size": 64, "buffer_size": 256, "learning_rate": 0.003},
        "network_settings": {"normalize": True, "hidden_units": 32},
        "max_steps": 200_000,
    }
    if scene == "cliff":
        settings["reward_signals"] = {"extrinsic": {}, "curiosity": {"strength": 0.02}}
    (project / "c.yaml").write_text(json.dumps({"default_settings": settings}))
    flags = "--env", f"builtin:{scene}", "--num-workers", 0, "--policy-lag", 0, "--seed", 1
    target = {"ball": 30, "cliff": 0.8}[scene]
    assert "reached its target" in commands.succeed(
        "train", "c.yaml", "--target-reward", target, *flags
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("beta: 0", "betta: 0", "c.yaml:7: behaviors.Idle.hyperparameters.betta: unknown key"),
        (
            "free:",
            "fre:",
            "c.yaml:10: behaviors.Idle.reward_signals.mine.effort:Effort.fre: unknown",
        ),
        ("a2c:A2C", "a2c:A3C", "The algorithm 'mine.a2c:A3C' cannot be loaded: AttributeError"),
        ("a2c:A2C", "pooled:build", "is no algorithm"),
        ("mine.a2c:A2C", "a2c", "it should be 'ppo', 'poca', 'sac' or a plugin's module:Class"),
    ],
)
def test_a_mistake_is_named_with_its_line(project, monkeypatch, old, new, message):
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (project / "c.yaml").write_text(CONFIG.replace(old, new))
    with pytest.raises(CorralError) as caught:
        load_configuration(project / "c.yaml", is_users_own=True)
    assert message in str(caught.value)


def test_submit_ships_their_modules(project, monkeypatch):
    monkeypatch.chdir(project)
    with temporary_package() as package:
        ship_modules(package, load_configuration(project / "c.yaml").settings)
        with zipfile.ZipFile(package.finish()) as shipped:
            assert {f"mine/{name}.py" for name in PLUGINS} <= set(shipped.namelist())


class Targeted(Algorithm):
    """Keeps a deep copy of its network, as DQN does."""

    def __init__(self, settings, shop):
        super().__init__(settings, shop)
        self.network = self.make_network(1)
        self.target = copy.deepcopy(self.network)

    def losses(self, rollout):
        values = self.network(seen := rollout.batch.observations)
        self.target.load_state_dict(self.network.state_dict())
        assert torch.equal(self.target(seen), values)
        yield values.mean()
        yield values


def test_a_copied_network_shares_the_normalizer_and_a_loss_must_be_a_number(tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_PLUGINS", name := "tests.corral.test_local_plugins:Targeted")
    behavior = {"trainer_type": name, "hyperparameters": {"batch_size": 64, "buffer_size": 128}}
    error = train(run_settings(tmp_path, behavior=behavior)).learner.outcome.error
    assert "Targeted.losses must yield tensors of one number" in str(error)


SECRETIVE = """
from corral.plugins import SideChannel, StatsWriter
from mine.a2c import A2C, A2CSettings
from mine.effort import Effort, EffortSettings

class Options(A2CSettings):
    api_key: str = ""
    pin: int = 0
    login: dict[str, str] = {}

class SignalOptions(EffortSettings):
    api_key: str = ""

class Trainer(A2C):
    settings_type = Options

class Signal(Effort):
    settings_type = SignalOptions

class Writer(StatsWriter):
    def __init__(self, folder, **options): pass
    def write(self, summary, samples): pass
"""
CANARIES = """
default_settings:
  trainer_type: mine.secretive:Trainer
  max_steps: 600
  summary_freq: 200
  hyperparameters:
    {batch_size: 64, buffer_size: 128, api_key: canary, pin: 1234, login: {canary: canary}}
  reward_signals:
    extrinsic: {}
    mine.secretive:Signal: {api_key: canary}
  self_play: {canary: canary}
behaviors:
  Idle: {}
environment_parameters:
  wind: {sampler_type: uniform, sampler_parameters: {min_value: 0, max_value: 1}}
env_settings:
  env_args: [canary]
  side_channels:
    mine.float_properties:FloatProperties: {canary: 2.5}
stats_writers:
  mine.secretive:Writer: {api_key: canary}
"""


@pytest.mark.many_commands
def test_a_push_has_no_option_of_any_plugin(project, commands):
    (project / "mine/secretive.py").write_text(SECRETIVE)
    (project / "c.yaml").write_text(CANARIES)
    commands.succeed("train", "c.yaml", "--env", "builtin:ball", "--num-workers", 0)
    private = b"canary", b"api_key", b"login", b"pin\x12", b'"pin"', b"pin:"
    assert sum(b"canary" in each for each in contents(project / "results/ppo").values()) >= 3
    commands.succeed("push", "results/ppo", "--dry-run", "preview")
    published = contents(project / "preview", without="")
    assert not [(name, w) for name in published for w in private if w in published[name]]
    assert b"buffer_size: 128" in published["configuration.yaml"]
