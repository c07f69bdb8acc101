"""A captured step against the eager one that it was recorded from."""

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

OWN = {"network_settings": {"hidden_units": 8, "normalize": True}}
GAIL = OWN | {"demo_path": "any", "use_actions": True, "use_vail": True}
CASES = {
    "signals and cloning": (
        (5, 2),
        {
            "reward_signals": {"extrinsic": {}, "curiosity": OWN, "rnd": OWN, "gail": GAIL},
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
def replays(monkeypatch):
    calls, call = [], torchscript.TracedGraph.__call__
    monkeypatch.setattr(
        torchscript.TracedGraph, "__call__", lambda *all: calls.append(1) or call(*all)
    )
    return calls


@pytest.mark.parametrize("case", CASES)
def test_a_traced_step_learns_the_same_to_the_bit(case, replays, caplog):
    found, expected = learn(case, captures=True), learn(case, captures=False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (len(replays) > 4, caplog.text) == (True, "")


def test_a_traced_step_has_each_operators_gradient_mode_and_keeps_its_callers():
    def step(tables, hand):
        with_gradient = tables["x"] * 2
        with torch.no_grad():
            return {"with": with_gradient, "without": tables["x"] * 3}

    tables = {"x": torch.ones(1, requires_grad=True)}
    results = torchscript.TracedGraph(step, tables, {}, undo=lambda: None)(tables, {})
    assert {tag for tag, result in results.items() if result.requires_grad} == {"with"}
    assert torch.is_grad_enabled()


def test_a_cuda_graphs_arguments_reach_its_fixed_memory(monkeypatch, caplog):
    recordings = []

    def record(run, undo):  # As a graph does, this sees only the tensors that `run` has.
        recordings.append(result := run().clone())
        undo()
        return lambda: result.copy_(run())

    monkeypatch.setattr(cuda_graph, "record", record)
    monkeypatch.setitem(capturer.RECORDERS, "cpu", cuda_graph.CudaGraph)
    found, expected = (learn("a camera", captures=captures) for captures in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (len(recordings), caplog.text) == (2, ""), "only the third update outgrows the tables"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_learns_the_same(case, caplog):
    found, expected = (learn(case, captures=each, device="cuda")[0] for each in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)
    assert caplog.text == ""


@pytest.mark.parametrize("fault", ["raises", "does not learn", "learns NaN"])
def test_a_faulty_recording_is_noticed_and_leaves_no_trace(monkeypatch, caplog, fault):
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
