"""Every learned part at once, on every kind of sensor and action."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.data import (
    ACTION_SPECS,
    EVERY_SENSOR,
    MEMORY,
    make_optimizer,
    make_settings,
    make_spec,
    random_trajectories,
    run_update,
)
from tests.support.processes import ROOT
from trainer_service.compute.capture.flat_step import flatten

pytestmark = pytest.mark.slow


def everything(
    actions,
    device,
    seed=0,
    encoder="simple",
    memory=MEMORY,
    shared=False,
    plain=False,
    captures=False,
):
    network = {"normalize": True, "hidden_units": 8, "vis_encode_type": encoder}
    signal = {"network_settings": network}
    gail = signal | {"demo_path": "any", "use_actions": not plain, "use_vail": not plain}
    settings = make_settings(
        hyperparameters={"shared_critic": shared, "batch_size": 8, "num_epoch": 1},
        network_settings=network | {"memory": memory},
        reward_signals={
            "extrinsic": {} if plain else False,
            "curiosity": signal,
            "rnd": signal,
            "gail": gail,
        },
        behavioral_cloning={"demo_path": "any", "num_epoch": 1},
    )
    spec = make_spec(actions, EVERY_SENSOR)
    experience = random_trajectories(spec, 8, settings.network_settings.memory_size)
    demonstrations = random_trajectories(spec, 8, seed=1)
    return make_optimizer(spec, settings, device, demonstrations, seed, captures), experience


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        ("continuous", {"encoder": "resnet"}),
        ("discrete", {"encoder": "nature_cnn", "shared": True}),
        ("branches", {"encoder": "match3", "memory": None, "plain": True}),
        ("hybrid", {"encoder": "fully_connected", "memory": None, "shared": True}),
        ("hybrid", {}),
    ],
)
class TestAnUpdate:
    @pytest.mark.usefixtures("meta_adam")
    def test_stays_on_its_device_and_never_reads_from_it(self, actions, options):
        # Meta tensors have no data: reading one raises, and so does mixing one with a CPU tensor.
        optimizer, experience = everything(ACTION_SPECS[actions], "meta", **options)
        prepared = optimizer.prepare(experience, 0.0)
        minibatch, cloning = prepared.minibatches
        tensors = [
            *optimizer.update(minibatch).values(),
            *optimizer.update(cloning).values(),
            *optimizer.state().values(),
            *prepared.rewards.values(),
            *flatten([minibatch, cloning]),
        ]
        assert {tensor.device.type for tensor in tensors} == {"meta"}
        assert minibatch.data.steps.rows.observations[0].dtype == torch.uint8

    def test_changes_every_weight_but_rnds_target(self, actions, options):
        optimizer, experience = everything(ACTION_SPECS[actions], "cpu", **options)
        before = {name: tensor.clone() for name, tensor in optimizer.state().items()}
        run_update(optimizer, experience)
        after = optimizer.state()
        assert all(tensor.isfinite().all() for tensor in after.values())
        weights = [name for name in before if "weight" in name and "adam" not in name]
        unchanged = {name for name in weights if before[name].equal(after[name])}
        assert unchanged == {name for name in weights if name.startswith("signals.rnd.target.")}


def test_the_state_holds_all_that_has_been_learned():
    (trained, experience), (restored, _) = (
        everything(ACTION_SPECS["hybrid"], "cpu", n) for n in (0, 1)
    )
    run_update(trained, experience)
    for name, tensor in restored.state().items():
        tensor.copy_(trained.state()[name])
    expected, found = (each.prepare(experience, 0.0) for each in (trained, restored))
    assert all(reward.all() for reward in expected.rewards.values())
    torch.testing.assert_close(found.rewards, expected.rewards)
    torch.testing.assert_close(found.statistics, expected.statistics)
    owners = {
        name.removesuffix("adam.step") for name in trained.state() if name.endswith("adam.step")
    }
    assert owners == {"", "cloning.", "signals.curiosity.", "signals.gail.", "signals.rnd."}


def test_the_statistics_have_mlagents_tags():
    optimizer, experience = everything(ACTION_SPECS["hybrid"], "cpu")
    losses = ["Policy", "Value", "Curiosity Forward", "Curiosity Inverse", "RND", "GAIL", "GAIL KL"]
    gail = ["Policy Estimate", "Expert Estimate", "Grad Mag Loss", "Beta"]
    assert [set(statistics) for statistics in run_update(optimizer, experience)] == [
        {
            "Policy/Entropy",
            "Policy/Gradient Norm",
            *(f"Losses/{n} Loss" for n in losses),
            *(f"Policy/GAIL {n}" for n in gail),
        },
        {"Losses/Pretraining Loss"},
    ]
    estimates = {f"Policy/{name} Value Estimate" for name in ("Curiosity", "Gail", "Rnd")}
    assert estimates < optimizer.prepare(experience, 0.0).statistics.keys()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_gpu_benchmark_finds_no_difference_from_the_cpu(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    command = [
        sys.executable,
        ROOT / "benchmarks/gpu.py",
        "--device",
        device,
        *("--report", tmp_path / "report.md"),
        "--cases",
        *(("POCA", "SAC", "Everything") if device == "cuda" else ("SAC",)),
    ]
    environ = os.environ | {"OMP_NUM_THREADS": "1"}  # Its threads would wait on the other tests.
    assert f"| {command[-1]} |" in subprocess.check_output(command, text=True, env=environ)
