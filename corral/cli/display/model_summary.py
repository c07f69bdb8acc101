"""A description of an ONNX model from any exporter, for `corral inspect`."""

import math
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.numpy_helper import to_array

from trainer_service.config.limits import read_limits
from trainer_service.core.errors import CorralError
from trainer_service.core.unity_package import ENGINE_NAMES
from trainer_service.policy.export.barracuda import required_engine
from trainer_service.policy.export.model_info import (
    ModelInfo,
    find_unity_problems,
    needs_sentis_2_6,
)


def describe_model(path: Path) -> dict[str, list[str]]:
    """Describe a model as lines of text by label. Raise `CorralError` if the file is not ONNX."""
    model = _load(path)
    graph = model.graph
    about = ModelInfo.read_from(model)
    constants = _constant_outputs(graph)
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    operators = {node.op_type for node in graph.node}
    problems = list(find_unity_problems(model))
    return {
        "model": [f"by {model.producer_name} {model.producer_version}"],
        "behavior": [about.behavior] if about.behavior else [],
        "run": [about.run] if about.run else [],
        "step": [] if about.step is None else [f"{about.step:,}"],
        "score": _describe_score(about),
        "stats": [f"{key} = {value:.4g}" for key, value in (about.score_stats or {}).items()],
        "limits": [f"{each.stat} {each.describe()}" for each in read_limits(about.limits or {})],
        "actions": ["continuous ones are not sampled"] if about.has_mean_actions else [],
        "lessons": [
            f"{parameter} = {lesson.value.describe()} ({lesson.name})"
            for parameter, lesson in about.lessons.items()
        ],
        "sensors": [f"{index}: {name}" for index, name in enumerate(about.sensor_names)],
        "runs on": [] if problems else _describe_engines(model),
        "opset": [str(opset.version) for opset in model.opset_import],
        "inputs": [_describe_value(info) for info in graph.input if info.name not in weights],
        "outputs": [_describe_value(info, constants.get(info.name)) for info in graph.output],
        "weights": [f"{sum(weights.values()):,}"],
        "operators": [" ".join(sorted(operators))],
        "warning": problems,
    }


def _load(path: Path) -> onnx.ModelProto:
    with suppress(DecodeError, OSError):
        model = onnx.load(path, load_external_data=False)
        if model.graph.node:
            return model
    raise CorralError(f"{path} is not an ONNX model.")


def _describe_engines(model: onnx.ModelProto) -> list[str]:
    if needs_sentis_2_6(model):
        return ["only Sentis 2.6 and later (com.unity.ai.inference), because of its opset"]
    if engine := required_engine(model.graph):
        return [f"only {ENGINE_NAMES[engine]}"]
    return list(ENGINE_NAMES.values())


def _describe_score(about: ModelInfo) -> list[str]:
    score = about.full_score
    if score is None:
        return []
    if about.is_score_rating:
        return [f"ELO {score.describe('game')}"]
    if about.is_score_own:
        return [score.describe()]
    return [f"{score.describe()}, in training, by this policy and those before it"]


def _describe_value(info: onnx.ValueInfoProto, constant: onnx.TensorProto | None = None) -> str:
    """Format an input's or an output's type and shape, and the values of a constant output."""
    tensor = info.type.tensor_type
    data_type = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    sizes = [axis.dim_value if axis.HasField("dim_value") else "batch" for axis in tensor.shape.dim]
    shape = ", ".join(map(str, sizes))
    description = f"{info.name}: {data_type} [{shape}]"
    if constant is None:
        return description
    values = ", ".join(f"{value:g}" for value in to_array(constant).ravel())
    return f"{description} = {values}"


def _constant_outputs(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Find constant outputs such as `version_number`, which exporters store in three ways."""
    tensors = {tensor.name: tensor for tensor in graph.initializer if not tensor.external_data}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in tensors:
            tensors[node.output[0]] = tensors[node.input[0]]
        elif node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
    return {info.name: tensors[info.name] for info in graph.output if info.name in tensors}
