import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

from tests.support.data import (
    ACTION_SPECS,
    CAMERA,
    EVERY_SENSOR,
    MEMORY,
    make_spec,
    random_readings,
)
from tests.support.in_process import run_settings, train
from trainer_service.config.network import PolicySettings
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import ActingGraph
from trainer_service.learner import updater
from trainer_service.policy.export.acting_graph import build_acting_graph
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy
from workers.rollout.eager_inference import EagerInference
from workers.rollout.inference import GraphInference, sample_noise


@pytest.mark.parametrize(
    ("actions", "sensors", "options"),
    [
        *((actions, (3, 0, 2), {"normalize": True}) for actions in ACTION_SPECS.values()),
        *((actions, (3,), {"deterministic": True}) for actions in ACTION_SPECS.values()),
        (ACTION_SPECS["hybrid"], EVERY_SENSOR, {"normalize": True, "memory": MEMORY}),
        (ACTION_SPECS["hybrid"], (3,), {"squashed": True}),
        (ACTION_SPECS["discrete"], (CAMERA,), {"vis_encode_type": "resnet"}),
    ],
)
def test_a_graph_traced_from_fresh_weights_equals_eager_under_later_ones(actions, sensors, options):
    spec = make_spec(actions, sensors)
    settings = PolicySettings(hidden_units=16, **options)
    policy = Policy(spec, settings)
    rng = np.random.default_rng(0)
    graph = GraphInference(build_acting_graph(policy))
    eager = EagerInference(spec, settings.model_dump_json())
    for rows in (1, 7):
        with seeded(rows), torch.no_grad():
            for parameter in policy.parameters():
                parameter.normal_(0, 0.05)
            policy.normalizer.absorb([*map(torch.from_numpy, random_readings(spec, 9, rng))])
        inputs = {f"obs_{i}": each for i, each in enumerate(random_readings(spec, rows, rng))}
        inputs["memory"] = rng.random((rows, settings.memory_size), np.float32)
        inputs["action_mask"] = np.float32(rng.random((rows, actions.choices)) < 0.7)
        inputs["action_mask"][:, np.cumsum(actions.branch_sizes, dtype=int) - 1] = 1
        inputs |= sample_noise(rng, actions, rows)
        for inference in (graph, eager):
            inference.load(policy.dump_weights())
        torch.testing.assert_close(graph.act(inputs), eager.act(inputs), rtol=1e-4, atol=1e-5)


def cannot_trace(_policy):
    raise RuntimeError("no such operator")


@pytest.mark.parametrize("build", [cannot_trace, lambda _policy: ActingGraph(b"garbage", ())])
def test_without_a_usable_graph_workers_warn_and_use_torch(tmp_path, monkeypatch, caplog, build):
    monkeypatch.setattr(updater, "build_acting_graph", build)
    run = train(run_settings(tmp_path))
    assert "in torch, which is slower" in caplog.text
    assert run.behavior("Ferry").policy_version >= 3


def test_a_learners_graph_cannot_read_the_workers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(b"mine")
    stolen = onnx.TensorProto(name="stolen", dims=[4], data_type=onnx.TensorProto.UINT8)
    stolen.data_location = onnx.TensorProto.EXTERNAL
    stolen.external_data.add(key="location", value="private")
    output = onnx.helper.make_tensor_value_info("discrete", stolen.data_type, [4])
    node = onnx.helper.make_node("Identity", ["stolen"], ["discrete"])
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "thief", [], [output], [stolen]),
        ir_version=8,
        opset_imports=[onnx.helper.make_opsetid("", 17)],
    )
    with pytest.raises(Exception, match=r"private|stolen"):
        GraphInference(ActingGraph(model.SerializeToString(), ())).load(safetensors.numpy.save({}))


def test_a_worker_device_that_is_not_there_is_named():
    with pytest.raises(CorralError, match="cannot use --worker-device cuda:99"):
        EagerInference(make_spec(), "{}", "cuda:99")
