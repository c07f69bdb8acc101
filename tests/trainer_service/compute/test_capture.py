"""A captured step against the eager one that it was captured from."""

import weakref
from dataclasses import dataclass

import pytest
import torch

from tests.support.data import (
    ACTION_SPECS,
    CAMERA,
    MEMORY,
    make_optimizer,
    make_settings,
    make_spec,
    random_trajectories,
    run_update,
)
from trainer_service.compute.capture import capturer, cuda_graph, torchscript

SIGNAL = {"network_settings": {"hidden_units": 8, "normalize": True}}
GAIL = SIGNAL | {"demo_path": "any", "use_actions": True, "use_vail": True}
CASES = {
    "signals and cloning": (
        (5, 2),
        {
            "reward_signals": {"extrinsic": {}, "curiosity": SIGNAL, "rnd": SIGNAL, "gail": GAIL},
            "behavioral_cloning": {"demo_path": "any", "steps": 1000},
        },
    ),
    "memory": ((5,), {"network_settings": {"hidden_units": 8, "memory": MEMORY}}),
    "a camera": ((CAMERA,), {}),
    "large layers": ((5,), {"network_settings": {"hidden_units": 256}}),
}


def learn(case, *, captures, device="cpu"):
    """Three updates of growing sizes, under moving schedules."""
    sensors, sections = CASES[case]
    spec = make_spec(ACTION_SPECS["hybrid"], sensors)
    settings = make_settings(hyperparameters={"batch_size": 32, "num_epoch": 2}, **sections)
    optimizer = make_optimizer(spec, settings, device, captures=captures)
    size = settings.network_settings.memory_size
    statistics = [
        run_update(optimizer, random_trajectories(spec, steps, size, seed=steps), steps / 100)
        for steps in (40, 44, 70)
    ]
    return statistics, dict(optimizer.state())


@pytest.fixture
def graph_calls(monkeypatch):
    calls, call = [], torchscript.TorchScriptGraph.__call__
    monkeypatch.setattr(
        torchscript.TorchScriptGraph, "__call__", lambda *all: calls.append(1) or call(*all)
    )
    return calls


@pytest.mark.parametrize("case", CASES)
def test_a_traced_step_learns_the_same_to_the_bit(case, graph_calls, caplog):
    found, expected = learn(case, captures=True), learn(case, captures=False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (len(graph_calls) > 4, caplog.text) == (True, "")


def test_a_traced_step_has_each_operators_gradient_mode_and_keeps_its_callers():
    def step(data, inputs):
        with_gradient = data[0] * 2
        with torch.no_grad():
            return {"with": with_gradient, "without": data[0] * 3}

    data = [torch.ones(1, requires_grad=True)]
    results = torchscript.TorchScriptGraph(step, data, [], undo=lambda: None)(data, [])
    assert {tag for tag, result in results.items() if result.requires_grad} == {"with"}
    assert torch.is_grad_enabled()


def test_a_cuda_graphs_arguments_reach_its_fixed_memory(monkeypatch, caplog):
    captures_made = []

    def capture_kernels(run, undo):  # As a graph does, this sees only the tensors that `run` has.
        captures_made.append(result := run().clone())
        undo()
        return lambda: result.copy_(run())

    monkeypatch.setattr(cuda_graph, "capture_kernels", capture_kernels)
    monkeypatch.setitem(capturer.BACKENDS, "cpu", cuda_graph.CudaGraph)
    found, expected = (learn("a camera", captures=captures) for captures in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (len(captures_made), caplog.text) == (2, ""), (
        "only the third update outgrows the static data"
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_learns_the_same(case, caplog):
    found, expected = (learn(case, captures=each, device="cuda")[0] for each in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)
    assert caplog.text == ""


@pytest.mark.parametrize("fault", ["raises", "does not learn", "learns NaN"])
def test_a_faulty_capture_is_noticed_and_leaves_no_trace(monkeypatch, caplog, fault):
    def spoil(module):
        if fault == "raises":
            raise RuntimeError("no such operator")
        for node in list(module.graph.nodes):
            if node.target is torch.ops.aten._fused_adam_.tensor_lr:
                if fault == "does not learn":
                    module.graph.erase_node(node)
                    continue
                with module.graph.inserting_before(node):
                    rate = module.graph.call_function(torch.div, (node.kwargs["lr"], 0.0))
                node.update_kwarg("lr", rate)
        return prepare(module)

    prepare = torchscript._for_torchscript
    monkeypatch.setattr(torchscript, "_for_torchscript", spoil)
    found, expected = (learn("large layers", captures=captures) for captures in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert caplog.text.count("trains without a captured step") == 1


@dataclass(frozen=True)
class Data:
    values: torch.Tensor


def test_an_updates_data_is_flattened_once_and_not_kept_after_the_update(monkeypatch):
    flattened, flatten = [], capturer.flatten
    monkeypatch.setattr(capturer, "flatten", lambda v: flattened.append(type(v[0])) or flatten(v))
    runner = capturer.StepCapturer(torchscript.TorchScriptGraph, dict, "Agent")

    def step(data, indices):
        return {"sum": data.values.index_select(0, indices).sum()}

    for scale in (1, 10):
        data = Data(scale * torch.arange(3.0))
        sums = [runner.run(step, "key", data, torch.tensor([i]))["sum"] for i in range(3)]
        assert sums == [0, scale, 2 * scale]
    assert flattened.count(Data) == 2
    values = weakref.ref(data.values)
    del data
    assert values() is None


def test_an_argument_that_cannot_be_flattened_is_never_captured_as_a_constant(caplog):
    runner = capturer.StepCapturer(torchscript.TorchScriptGraph, dict, "Agent")
    data = Data(torch.ones(()))
    found = [runner.run(lambda d, x: {"x": d.values * x}, "key", data, x)["x"] for x in (1.0, 2.0)]
    assert (found, "cannot take a float" in caplog.text) == ([1, 2], True)
