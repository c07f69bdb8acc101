"""A captured step against the eager one that it was captured from."""

import contextvars
import sys
import threading
import time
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
from trainer_service.compute import workshop
from trainer_service.compute.capture import capturer, cuda_graph, jit_graph
from trainer_service.policy.body import uses_bf16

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
    calls = []
    call = jit_graph.JitGraph.__call__
    monkeypatch.setattr(jit_graph.JitGraph, "__call__", lambda *all: calls.append(1) or call(*all))
    return calls


@pytest.mark.parametrize("case", CASES)
def test_a_traced_step_learns_the_same_to_the_bit(case, graph_calls, caplog):
    found = learn(case, captures=True)
    expected = learn(case, captures=False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (len(graph_calls) > 4, caplog.text) == (True, "")


@pytest.mark.parametrize("case", CASES)
def test_bf16_is_captured_to_the_bit_and_learns_nearly_as_float32(case, caplog):
    (context := contextvars.copy_context()).run(uses_bf16.set, True)
    found, eager = (context.run(learn, case, captures=each) for each in (True, False))
    torch.testing.assert_close(found, eager, rtol=0, atol=0)
    in_float32 = learn(case, captures=False)[0]
    torch.testing.assert_close(found[0], in_float32, rtol=0.05, atol=0.02)
    assert (found[0] != in_float32, caplog.text) == (True, "")


def test_a_traced_step_keeps_its_callers_gradient_mode():
    @torch.no_grad()
    def step(data, inputs):
        return {"doubled": data[0] * 2}

    data = [torch.ones(1, requires_grad=True)]
    results = jit_graph.JitGraph(step, data, [], undo=lambda: None)(data, [])
    assert (results, torch.is_grad_enabled()) == ({"doubled": 2}, True)


def test_a_cuda_graphs_arguments_reach_its_fixed_memory(monkeypatch, caplog):
    captures_made = []

    def capture_kernels(_graphs, run, undo):  # As a graph does, this sees only `run`'s tensors.
        result = run().clone()
        captures_made.append(result)
        undo()
        return lambda: result.copy_(run())

    monkeypatch.setattr(cuda_graph.CudaGraphs, "capture_kernels", capture_kernels)
    monkeypatch.setattr(workshop, "make_backend", lambda _device: cuda_graph.CudaGraphs())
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
    def spoil(graph, externals):
        if fault == "raises":
            raise RuntimeError("no such operator")
        for node in graph.findAllNodes("aten::_fused_adam_"):
            with graph.insert_point_guard(node):
                rate = torch.tensor(0.0 if fault == "does not learn" else torch.nan)
                node.replaceInput(6, graph.insertConstant(rate))
        return graph, externals

    trace = jit_graph.trace_operators
    monkeypatch.setattr(jit_graph, "trace_operators", lambda *all: spoil(*trace(*all)))
    found, expected = (learn("large layers", captures=captures) for captures in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert caplog.text.count("trains without a captured step") == 1


@dataclass(frozen=True)
class Data:
    values: torch.Tensor


def test_an_updates_data_is_flattened_once_and_not_kept_after_the_update(monkeypatch):
    flattened = []
    flatten = capturer.flatten
    monkeypatch.setattr(capturer, "flatten", lambda v: flattened.append(type(v[0])) or flatten(v))
    runner = capturer.StepCapturer(jit_graph.JitGraph, dict, "Agent")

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
    runner = capturer.StepCapturer(jit_graph.JitGraph, dict, "Agent")
    data = Data(torch.ones(()))
    found = [runner.run(lambda d, x: {"x": d.values * x}, "key", data, x)["x"] for x in (1.0, 2.0)]
    assert (found, "cannot take a float" in caplog.text) == ([1, 2], True)


@pytest.mark.parametrize(
    "select", [lambda x: x[x > 0], lambda x: x[(x > 0).nonzero()], torch.unique]
)
def test_a_step_whose_shapes_depend_on_its_data_stays_eager_without_a_warning(select, caplog):
    runner = capturer.StepCapturer(jit_graph.JitGraph, dict, "Agent")
    data = Data(torch.ones(()))

    def step(data, values):
        return {"count": data.values * len(select(values))}

    counts = [runner.run(step, "key", data, torch.tensor(x))["count"] for x in ([1, 2], [0, 0])]
    assert counts[0] == 2 > counts[1]
    assert caplog.text == ""


def test_a_captured_step_finishes_while_another_thread_keeps_pythons_lock():
    matrix = torch.eye(1024)
    steps_taken = torch.zeros(())

    def step(data, inputs):
        product = data[0] @ inputs[0] @ matrix @ matrix
        return {"steps": steps_taken.add_(product[0, 0])}

    arguments = [matrix.clone()], [matrix.clone()]
    captured = jit_graph.JitGraph(step, *arguments, undo=steps_taken.zero_)
    count = steps_taken.numpy()
    seen = []
    may_start = threading.Event()

    def keep_the_lock():
        may_start.wait()
        deadline_s = time.monotonic() + 30
        while not float(count) and time.monotonic() < deadline_s:
            pass
        seen.append(float(count))

    (other := threading.Thread(target=keep_the_lock)).start()
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        may_start.set()
        captured(*arguments)
        other.join()
    finally:
        sys.setswitchinterval(interval_s)
    assert seen == [1]
