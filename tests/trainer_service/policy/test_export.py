import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from tests.support.data import ACTION_SPECS, make_spec
from trainer_service.config.behavior import NetworkSettings
from trainer_service.policy import onnx_contract
from trainer_service.policy.export import export_onnx
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy


def trained_looking_policy(actions, normalize=True):
    with seeded(1), torch.no_grad():
        policy = Policy(
            make_spec(actions, sensors=(3, 5)), NetworkSettings(normalize=normalize, hidden_units=8)
        )
        for parameter in policy.parameters():
            parameter.normal_(0, 0.4)
        policy.normalizer.absorb([torch.randn(50, size) * 3 + 1 for size in (3, 5)])
    return policy.requires_grad_(False)


def random_inputs(actions, rows):
    rng = np.random.default_rng(rows)
    inputs = {f"obs_{i}": rng.normal(0, 9, (rows, size)) for i, size in enumerate((3, 5))}
    if actions.branches:
        mask = rng.random((rows, actions.choices)) < 0.5
        mask[:, np.cumsum(actions.branch_sizes) - 1] = True
        inputs["action_masks"] = mask
    return {name: array.astype(np.float32) for name, array in inputs.items()}


def run(model, inputs):
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(model)
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def distributions(policy, inputs):
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    return policy([tensors["obs_0"], tensors["obs_1"]], tensors.get("action_masks"))


def test_the_signature_is_the_one_that_unity_reads():
    model = export_onnx(trained_looking_policy(ACTION_SPECS["hybrid"]))
    session = onnxruntime.InferenceSession(model)
    assert [(p.name, p.type, p.shape) for p in (*session.get_inputs(), *session.get_outputs())] == [
        ("obs_0", "tensor(float)", ["batch", 3]),
        ("obs_1", "tensor(float)", ["batch", 5]),
        ("action_masks", "tensor(float)", ["batch", 5]),
        ("version_number", "tensor(float)", [1]),
        ("memory_size", "tensor(float)", [1]),
        ("continuous_actions", "tensor(float)", ["batch", 2]),
        ("continuous_action_output_shape", "tensor(float)", [1]),
        ("deterministic_continuous_actions", "tensor(float)", ["batch", 2]),
        ("discrete_actions", "tensor(int64)", ["batch", 2]),
        ("discrete_action_output_shape", "tensor(float)", [1, 2]),
        ("deterministic_discrete_actions", "tensor(int64)", ["batch", 2]),
    ]
    assert [opset.version for opset in onnx.load_from_string(model).opset_import] == [9]

    # Unity finds the constants by running the model on zeros, the mask included.
    outputs = run(model, {p.name: np.zeros((1, p.shape[1]), "f4") for p in session.get_inputs()})
    constants = ["version_number", "memory_size", "continuous_action_output_shape"]
    assert [outputs[name].tolist() for name in constants] == [[3], [0], [2]]
    assert outputs["discrete_action_output_shape"].tolist() == [[3, 2]]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("actions", ACTION_SPECS.values(), ids=ACTION_SPECS)
def test_deterministic_outputs_equal_the_policys(actions, normalize):
    policy = trained_looking_policy(actions, normalize)
    model = export_onnx(policy)
    for rows in (1, 7):
        inputs = random_inputs(actions, rows)
        outputs = run(model, inputs)
        assert ("continuous_actions" in outputs) == bool(actions.continuous_size)
        assert ("discrete_actions" in outputs) == bool(actions.branches)
        for kind, distribution in distributions(policy, inputs).items():
            expected = distribution.for_unity(distribution.mode())
            np.testing.assert_allclose(
                outputs[f"deterministic_{kind}_actions"], expected, atol=1e-5
            )


def test_sampled_outputs_are_distributed_like_the_policys():
    policy = trained_looking_policy(ACTION_SPECS["hybrid"])
    inputs = {"obs_0": np.ones(3), "obs_1": np.ones(5), "action_masks": [1, 0, 1, 1, 1]}
    inputs = {name: np.tile(row, (20_000, 1)).astype(np.float32) for name, row in inputs.items()}
    outputs = run(export_onnx(policy), inputs)
    for kind, distribution in distributions(policy, inputs).items():
        with seeded(0):
            expected = distribution.for_unity(distribution.sample()).numpy()
        found = outputs[f"{kind}_actions"]
        assert found.std(0).min() > 0.1
        np.testing.assert_allclose(found.mean(0), expected.mean(0), atol=0.03)
        np.testing.assert_allclose(found.std(0), expected.std(0), atol=0.03)
    assert np.abs(outputs["continuous_actions"]).max() <= 1
    assert 1 not in outputs["discrete_actions"][:, 0]


def test_a_sensor_of_size_zero_keeps_its_input():
    policy = Policy(make_spec(sensors=(0, 2)), NetworkSettings(normalize=True))
    inputs = onnx.load_from_string(export_onnx(policy)).graph.input
    assert [port.name for port in inputs] == ["obs_0", "obs_1", "action_masks"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: setattr(model.opset_import[0], "version", 18), "opsets"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Loop"), "operators Loop"),
        (lambda model: model.graph.output.pop(), "Unity expects"),
    ],
)
def test_the_check_catches_a_model_that_unity_would_not_load(spoil, message):
    policy = trained_looking_policy(ACTION_SPECS["hybrid"])
    model = onnx.load_from_string(export_onnx(policy))
    spoil(model)
    with pytest.raises(onnx_contract.ContractError, match=message):
        onnx_contract.check(model, policy.spec)
