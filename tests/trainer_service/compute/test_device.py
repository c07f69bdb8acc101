"""corral's side of a GPU, with the GPU and its driver stood in for."""

import sys
import tomllib
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.data import (
    CAMERA,
    make_optimizer,
    make_settings,
    make_spec,
    random_trajectories,
    run_update,
)
from tests.support.processes import ROOT, posix_only, python, write_script
from trainer_service import TORCH_REQUIREMENT
from trainer_service.compute import device
from trainer_service.compute.device import CPU, NvidiaGpu, gpu_options, usable_devices
from trainer_service.core.errors import CorralError
from trainer_service.policy.export.unity import check_exporter
from trainer_service.policy.policy import Policy
from trainer_service.runs.checkpoint import read_checkpoint, read_newest, write_checkpoint

CUDA = torch.device("cuda")
FAULTS = [
    ("Torch not compiled with CUDA enabled", "581.57", r"581\.57.* pip install .*/whl/cu130"),
    ("CUDA error: no kernel image is available\nMore", "572.16", "pip install .*/whl/cu128"),
    ("The NVIDIA driver on your system is too old.", "470.82.01", "Update the NVIDIA driver"),
    ("CUDA out of memory.", "581.57", "Free the GPU"),
]


def with_a_gpu(monkeypatch, fault=None, driver="581.57", capability=8.9):
    def ones_on_the_cpu(*shape, device):
        if fault and device != CPU:
            raise RuntimeError(fault)
        return torch.full(shape, 1.0)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "find_nvidia_gpu", lambda: NvidiaGpu("GeForce", driver, capability))
    monkeypatch.setattr(torch, "ones", ones_on_the_cpu)


def test_a_gpu_that_works_is_offered_beside_the_cpu_unless_it_is_hidden(monkeypatch):
    with_a_gpu(monkeypatch)
    assert (usable_devices(None), usable_devices("cpu")) == ([CUDA, CPU], [CPU])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert usable_devices(None) == [CPU]


@pytest.mark.parametrize(("fault", "driver", "cure"), FAULTS)
def test_a_gpu_that_cannot_be_driven_is_a_warning_or_if_asked_for_an_error(
    monkeypatch, caplog, fault, driver, cure
):
    with_a_gpu(monkeypatch, fault, driver)
    assert usable_devices(None) == [CPU]
    with pytest.raises(CorralError, match=cure) as raised:
        usable_devices("cuda")
    problem = str(raised.value).partition("'cuda': ")[2]
    assert all(text in problem for text in (fault[:18], torch.__version__, driver))
    assert problem in caplog.text


def test_an_old_card_is_sent_to_the_last_wheel_that_has_its_kernels(monkeypatch):
    with_a_gpu(monkeypatch, "CUDA error: no kernel image is available", capability=6.1)
    with pytest.raises(CorralError, match="/whl/cu126"):
        usable_devices("cuda")


@posix_only("shell script")
def test_the_driver_is_read_from_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert device.find_nvidia_gpu() is None
    write_script(
        tmp_path / "nvidia-smi",
        python("print('NVIDIA L4, 570.86.15, 8.9\\nT4, 570.86.15, 7.5')"),
    )
    assert device.find_nvidia_gpu() == ("NVIDIA L4", "570.86.15", 8.9)


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_a_device_that_does_not_exist_is_a_clear_error(name):
    with pytest.raises(CorralError, match=f"Cannot use the torch device '{name}'"):
        usable_devices(name)


def test_advice_names_the_projects_own_cap_on_torch():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert TORCH_REQUIREMENT.replace("<", ">=2.6,<") in dependencies


def test_the_host_stays_two_steps_ahead_of_a_gpu(monkeypatch):
    queued = []
    finished = []

    class Event:
        def __init__(self, blocking):
            self.step = len(queued)

        def record(self):
            queued.append(self.step)

        def synchronize(self):
            finished.append(self.step)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    limit = device.RunAheadLimit(CUDA)
    for _ in range(5):
        limit.record_step()
    assert (queued, finished) == ([0, 1, 2, 3, 4], [0, 1, 2])


@pytest.mark.parametrize(("tf32", "precision"), [(False, "ieee"), (True, "tf32")])
def test_tf32_follows_its_flag_and_the_callers_own_precision_is_restored(request, tf32, precision):
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only allow_tf32")
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    callers = ["tf32", "ieee", "tf32"]
    for backend, own in zip(backends, callers, strict=True):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = own
    with gpu_options(CPU, tf32=tf32, is_repeatable=False):
        assert [each.fp32_precision for each in backends] == [precision] * 3
        check_exporter()
    assert [each.fp32_precision for each in backends] == callers


@pytest.mark.parametrize("is_repeatable", [False, True])
def test_lockstep_uses_deterministic_algorithms_until_the_run_ends(is_repeatable):
    with gpu_options(CPU, tf32=False, is_repeatable=is_repeatable):
        assert torch.are_deterministic_algorithms_enabled() == is_repeatable
    assert not torch.are_deterministic_algorithms_enabled()


def test_no_kernel_is_compiled_at_run_time(monkeypatch):
    native = pytest.importorskip("torch.backends.python_native")
    monkeypatch.setattr(type(native), "available_dsls", ["triton"])  # as in a CUDA build
    with gpu_options(CPU, tf32=False, is_repeatable=False):
        assert not native.triton.enabled
    assert native.triton.enabled


def test_channels_last_weights_are_stored_in_order(tmp_path):
    policy = Policy(make_spec(sensors=[CAMERA]), make_settings().policy)
    expected = policy.dump_weights()
    state = policy.to(memory_format=torch.channels_last).state_dict()
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    assert not all(array.flags.c_contiguous for array in arrays.values())
    assert policy.dump_weights() == expected
    stored = read_newest(ROOT / "tests/fixtures/format-2/Lamp")
    write_checkpoint(stored._replace(path=tmp_path / "a.safetensors", tensors=arrays))
    np.testing.assert_equal(read_checkpoint(tmp_path / "a.safetensors").tensors, arrays)


def test_a_torch_without_its_private_names_trains_the_same_with_warnings(monkeypatch, caplog):
    def train():
        settings = make_settings(hyperparameters={"batch_size": 8, "buffer_size": 40})
        optimizer = make_optimizer(make_spec(), settings, captures=True)
        run_update(optimizer, random_trajectories())
        return torch.cat([tensor.detach().flatten() for tensor in optimizer.state().values()])

    expected = train()
    monkeypatch.delattr(torch, "_fused_adam_")
    monkeypatch.setitem(sys.modules, "torch.utils._python_dispatch", SimpleNamespace())
    for name in ("jit_graph", "operator_trace"):
        monkeypatch.delitem(sys.modules, f"trainer_service.compute.capture.{name}")
    assert train().allclose(expected, atol=1e-5)
    assert "lacks the fused Adam" in caplog.text
    assert "trains without a captured step" in caplog.text


def test_a_torch_without_the_old_exporter_is_refused_at_the_start(monkeypatch):
    check_exporter()
    monkeypatch.setattr(torch.onnx, "export", lambda *_: None)
    with pytest.raises(CorralError, match=r"cannot write the ONNX opset 9.*pip install"):
        check_exporter()
