import pytest
import torch

from tests.support.data import make_spec
from trainer_service.compute import device
from trainer_service.compute.device import advise_on_size, choose_device
from trainer_service.config.network import PolicySettings
from trainer_service.core.errors import CorralError
from trainer_service.policy.policy import Policy

FAULTS = {
    "CUDA error: no kernel image is available for execution on the device\nMore": "has no code",
    "The NVIDIA driver on your system is too old (found version 11040).": "Update the NVIDIA",
    "CUDA out of memory.": "Free the GPU",
}


def with_a_gpu(monkeypatch, fault=None):
    def compute(_device):
        if fault:
            raise RuntimeError(fault)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(device, "_compute_on", compute)


def test_cuda_is_the_default_when_it_works(monkeypatch):
    with_a_gpu(monkeypatch)
    assert (choose_device(None).type, choose_device("cpu").type) == ("cuda", "cpu")


@pytest.mark.parametrize(("fault", "fix"), FAULTS.items())
def test_a_gpu_that_cannot_be_driven_means_the_cpu_unless_it_was_asked_for(
    monkeypatch, caplog, fault, fix
):
    with_a_gpu(monkeypatch, fault)
    assert choose_device(None).type == "cpu"
    assert fault[:18] in caplog.text
    assert fix in caplog.text
    with pytest.raises(CorralError, match=fix):
        choose_device("cuda")


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_a_device_that_does_not_exist_is_a_clear_error(name):
    with pytest.raises(CorralError, match=f"Cannot use the torch device '{name}'"):
        choose_device(name)


@pytest.mark.parametrize(("batch_size", "is_small"), [(64, True), (2048, False)])
def test_a_network_too_small_for_a_gpu_is_pointed_out(caplog, batch_size, is_small):
    caplog.set_level("INFO")
    advise_on_size(Policy(make_spec(sensors=[8]), PolicySettings()), batch_size)
    assert ("--torch-device cpu" in caplog.text) == is_small
