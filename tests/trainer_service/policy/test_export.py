from dataclasses import astuple, replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from corral.cli.display.model_summary import describe_model
from tests.support.data import (
    ACTION_SPECS,
    BUFFER,
    CAMERA,
    EVERY_SENSOR,
    GOAL,
    GRID,
    MEMORY,
    make_spec,
    random_readings,
)
from trainer_service.config.network import PolicySettings
from trainer_service.core.specs import ObservationSpec
from trainer_service.policy.export import barracuda, contract
from trainer_service.policy.export.unity import export_onnx
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy

ENCODERS = ["simple", "nature_cnn", "resnet", "match3", "fully_connected"]
UNITY_IMPORTS = set(
    "Add ArgMax Cast Clip Concat Constant Conv Div Exp Gemm Identity LeakyRelu Less Log LSTM "  # noqa: SIM905
    "MatMul MaxPool Mul Multinomial Pow RandomNormalLike ReduceMean ReduceSum Relu Reshape Sigmoid "
    "Slice Softmax Sqrt Squeeze Sub Tanh Transpose".split()
)


def trained_looking_policy(actions, sensors=(3, 5), **options):
    spec = make_spec(actions, sensors)
    with seeded(1), torch.no_grad():
        policy = Policy(spec, PolicySettings(**{"normalize": True, "hidden_units": 8} | options))
        for parameter in policy.parameters():
            is_matrix = parameter.squeeze().ndim > 1
            parameter.normal_(0, 1.2 / parameter[0].numel() ** 0.5 if is_matrix else 0.3)
        seen = random_readings(spec, 50, np.random.default_rng(0))
        policy.normalizer.absorb([*map(torch.from_numpy, seen)])
    return policy.requires_grad_(False)


def random_inputs(policy, rows):
    """As Unity gives them: all floats, with pixels in 0..1."""
    rng = np.random.default_rng(rows)
    actions = policy.spec.actions
    inputs = {
        f"obs_{i}": readings / 255 if readings.dtype == np.uint8 else readings * 3
        for i, readings in enumerate(random_readings(policy.spec, rows, rng))
    }
    if actions.branches:
        inputs["action_masks"] = mask = rng.random((rows, actions.choices)) < 0.7
        mask[:, np.cumsum(actions.branch_sizes) - 1] = True
    if size := policy.settings.memory_size:
        inputs["recurrent_in"] = rng.normal(size=(rows, 1, size))
    return {name: array.astype(np.float32) for name, array in inputs.items()}


def run(model, inputs):
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(model)
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def as_trained(policy, inputs):
    """Run the policy on what a worker would have had: bytes from cameras, and flat memory."""
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    observations = [
        (tensors[f"obs_{i}"] * 255).round().byte() if sensor.is_8_bit else tensors[f"obs_{i}"]
        for i, sensor in enumerate(policy.spec.observations)
    ]
    memory = tensors["recurrent_in"][:, 0] if "recurrent_in" in tensors else None
    return policy(observations, tensors.get("action_masks"), memory)


def expected_signature(policy):
    (size, branches) = astuple(policy.spec.actions)
    memory = policy.settings.memory_size
    shapes = {f"obs_{i}": ["batch", *s.shape] for i, s in enumerate(policy.spec.observations)}
    shapes |= {"action_masks": ["batch", sum(branches)]} if branches else {}
    shapes |= {"recurrent_in": ["batch", 1, memory]} if memory else {}
    shapes |= {"version_number": [1], "memory_size": [1]}
    for kind, width in (("continuous", size), ("discrete", len(branches))):
        if width:
            shapes[f"{kind}_actions"] = ["batch", width]
            shapes[f"{kind}_action_output_shape"] = [1, width] if kind == "discrete" else [1]
            shapes[f"deterministic_{kind}_actions"] = ["batch", width]
    shapes |= {"recurrent_out": ["batch", 1, memory]} if memory else {}
    return [
        (name, "tensor(int64)" if name.endswith("discrete_actions") else "tensor(float)", shape)
        for name, shape in shapes.items()
    ]


def check_against_contract_and_policy(policy):
    model = export_onnx(policy)
    parsed = onnx.load_from_string(model)
    session = onnxruntime.InferenceSession(model)
    ports = (*session.get_inputs(), *session.get_outputs())
    assert [(port.name, port.type, port.shape) for port in ports] == expected_signature(policy)
    assert [opset.version for opset in parsed.opset_import] == [9]
    assert {node.op_type for node in parsed.graph.node} <= UNITY_IMPORTS
    message = [
        list(node.attribute[0].ints) for node in parsed.graph.node if node.op_type == "Transpose"
    ]
    assert [0, 2, 3, 1] not in message, "Barracuda mishandles it"

    for rows in (1, 7):
        inputs = random_inputs(policy, rows)
        outputs = run(model, inputs)
        (distributions, memory) = as_trained(policy, inputs)
        assert outputs["memory_size"] == policy.settings.memory_size
        expected = {
            f"deterministic_{kind}_actions": distribution.for_unity(distribution.mode())
            for kind, distribution in distributions.items()
        }
        if memory is not None:
            expected["recurrent_out"] = memory[:, None]
        for name, values in expected.items():
            torch.testing.assert_close(torch.from_numpy(outputs[name]), values, atol=1e-4, rtol=0)
    zeros = {name: np.zeros_like(array[:1]) for name, array in inputs.items()}
    assert all(np.isfinite(values).all() for values in run(model, zeros).values())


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


@pytest.mark.parametrize("memory", [None, MEMORY], ids=["plain", "recurrent"])
@pytest.mark.parametrize("actions", ACTION_SPECS.values(), ids=ACTION_SPECS)
@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_encoder_action_and_memory_exports(encoder, actions, memory):
    policy = trained_looking_policy(actions, (CAMERA, 3), vis_encode_type=encoder, memory=memory)
    check_against_contract_and_policy(policy)


@pytest.mark.parametrize("memory", [None, MEMORY], ids=["plain", "recurrent"])
@pytest.mark.parametrize("actions", ACTION_SPECS.values(), ids=ACTION_SPECS)
@pytest.mark.parametrize("sensors", [(3, 5), EVERY_SENSOR], ids=["vectors", "everything"])
def test_attention_and_goals_export_with_every_action_and_memory(sensors, actions, memory):
    check_against_contract_and_policy(trained_looking_policy(actions, sensors, memory=memory))


@pytest.mark.parametrize(
    ("sensors", "options"),
    [
        ((BUFFER,), {}),
        ((BUFFER, ObservationSpec("", (1, 7)), 2), {}),
        ((GOAL,), {"num_layers": 1}),
        ((replace(GRID, is_goal=True), 2), {}),
        ((GOAL, 2), {"goal_conditioning_type": "none", "normalize": False}),
    ],
)
def test_unusual_sensors_export(sensors, options):
    policy = trained_looking_policy(ACTION_SPECS["hybrid"], sensors, **options)
    check_against_contract_and_policy(policy)


def test_sampled_outputs_are_distributed_like_the_policys():
    policy = trained_looking_policy(ACTION_SPECS["hybrid"])
    inputs = {"obs_0": np.ones(3), "obs_1": np.ones(5), "action_masks": [1, 0, 1, 1, 1]}
    inputs = {name: np.tile(row, (20_000, 1)).astype(np.float32) for name, row in inputs.items()}
    outputs = run(export_onnx(policy), inputs)
    for kind, distribution in as_trained(policy, inputs)[0].items():
        with seeded(0):
            expected = distribution.for_unity(distribution.sample()).numpy()
        found = outputs[f"{kind}_actions"]
        assert found.std(0).min() > 0.1
        np.testing.assert_allclose(found.mean(0), expected.mean(0), atol=0.03)
        np.testing.assert_allclose(found.std(0), expected.std(0), atol=0.03)
    assert np.abs(outputs["continuous_actions"]).max() <= 1
    assert 1 not in outputs["discrete_actions"][:, 0]


def test_a_sensor_of_size_zero_keeps_its_input():
    policy = Policy(make_spec(sensors=(0, 2)), PolicySettings(normalize=True))
    inputs = onnx.load_from_string(export_onnx(policy)).graph.input
    assert [port.name for port in inputs] == ["obs_0", "obs_1", "action_masks"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: setattr(model.opset_import[0], "version", 18), "opsets"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Loop"), "operators Loop"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Identity"), "Identity node"),
        (lambda model: model.graph.output.pop(), "Unity expects"),
    ],
)
def test_the_check_catches_a_model_that_unity_would_not_load(spoil, message):
    policy = trained_looking_policy(ACTION_SPECS["hybrid"])
    model = onnx.load_from_string(export_onnx(policy))
    spoil(model)
    with pytest.raises(contract.ContractError, match=message):
        contract.Contract(policy.spec, memory_size=0).check(model)


@pytest.mark.parametrize("memory", [None, MEMORY])
@pytest.mark.parametrize("actions", ["continuous", "hybrid"])
def test_a_squashed_policy_keeps_to_the_contract(actions, memory):
    policy = trained_looking_policy(ACTION_SPECS[actions], squashed=True, memory=memory)
    check_against_contract_and_policy(policy)


TABLE, CUBE = (ObservationSpec("table", shape, is_table=True) for shape in [(4, 3), (2, 4, 3)])


def test_tables_keep_to_the_contract():
    check_against_contract_and_policy(trained_looking_policy(ACTION_SPECS["hybrid"], (TABLE, CUBE)))


@pytest.mark.parametrize(
    "sensors",
    [(BUFFER, 3, ObservationSpec("more", (2, 5))), (TABLE,), (0, 3), (0, BUFFER), (3, CUBE)],
)
def test_a_model_for_barracuda_acts_alike_on_what_barracuda_feeds_it(sensors):
    policy = trained_looking_policy(ACTION_SPECS["continuous"], sensors)
    inputs = random_inputs(policy, rows=5)
    fed = {
        name: each.reshape(5, *each.shape[:0:-1]).swapaxes(1, 2).copy() if each.ndim == 3 else each
        for name, each in inputs.items()
        if each.size
    }
    sentis = export_onnx(policy, "sentis")
    adapted = export_onnx(policy, "barracuda")
    graph = onnx.load_from_string(adapted).graph
    name = "deterministic_continuous_actions"
    assert [port.name for port in graph.input] == list(fed)
    assert {node.op_type for node in graph.node} <= UNITY_IMPORTS
    np.testing.assert_allclose(run(adapted, fed)[name], run(sentis, inputs)[name], atol=1e-6)
    needed = barracuda.required_engine(onnx.load_from_string(sentis).graph)
    assert (needed == "sentis") == (sentis != adapted) == policy.spec.depends_on_engine


@pytest.mark.parametrize("engine", ["barracuda", "sentis"])
def test_equal_weights_are_each_stored_for_their_own_layer(engine):
    policy = trained_looking_policy(ACTION_SPECS["hybrid"], EVERY_SENSOR, memory=MEMORY)
    for parameter in policy.parameters():
        parameter.zero_()
    graph = onnx.load_from_string(export_onnx(policy, engine)).graph
    copies = {node.output[0] for node in graph.node if node.op_type == "Identity"}
    assert copies == contract.Contract(policy.spec, 0).constants.keys()
    layers = [node for node in graph.node if node.op_type in ("Gemm", "Conv")]
    stored = {tensor.name for tensor in graph.initializer}
    assert {name for node in layers for name in node.input[1:]} <= stored


@pytest.mark.parametrize(
    ("opset", "sensor", "runs_on", "warning"),
    [
        (15, 3, "Barracuda", None),
        (16, 3, "only Sentis 2.6", None),
        (25, 3, "only Sentis 2.6", None),
        (26, 3, None, "opsets 7 to 25"),
        (18, BUFFER, None, "arranged for Barracuda"),
    ],
)
def test_inspect_names_the_engine_that_an_opset_needs(tmp_path, opset, sensor, runs_on, warning):
    policy = trained_looking_policy(ACTION_SPECS["hybrid"], [sensor])
    model = onnx.load_from_string(export_onnx(policy, "barracuda"))
    model.opset_import[0].version = opset
    onnx.save(model, tmp_path / "model.onnx")
    summary = describe_model(tmp_path / "model.onnx")
    for label, words in (("runs on", runs_on), ("warning", warning)):
        assert words in summary[label][0] if words else not summary[label]
