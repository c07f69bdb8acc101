"""A description of an ONNX model from any exporter, for `corral inspect`."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.numpy_helper import to_array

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
    try:
        model = onnx.load(path, load_external_data=False)
    except (DecodeError, OSError):
        model = onnx.ModelProto()
    if not (graph := model.graph).node:
        raise CorralError(f"{path} is not an ONNX model.")
    constants = _constant_outputs(graph)
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    engine = required_engine(graph)
    engines = [f"only {ENGINE_NAMES[engine]}"] if engine else list(ENGINE_NAMES.values())
    if needs_sentis_2_6(model):
        engines = ["only Sentis 2.6 and later (com.unity.ai.inference), because of its opset"]
    about = ModelInfo.read_from(model)
    problems = list(find_unity_problems(model))
    lessons = about.lessons.items()
    return {
        "model": [f"by {model.producer_name} {model.producer_version}"],
        "behavior": [about.behavior] if about.behavior else [],
        "run": [about.run] if about.run else [],
        "step": [] if about.step is None else [f"{about.step:,}"],
        "score": _describe_score(about),
        "lessons": [f"{key} = {each.value.describe()} ({each.name})" for key, each in lessons],
        "sensors": [f"{index}: {name}" for index, name in enumerate(about.sensor_names)],
        "runs on": [] if problems else engines,
        "opset": [str(opset.version) for opset in model.opset_import],
        "inputs": [_describe_value(info) for info in graph.input if info.name not in weights],
        "outputs": [_describe_value(info) + constants.get(info.name, "") for info in graph.output],
        "weights": [f"{sum(weights.values()):,}"],
        "operators": [" ".join(sorted({node.op_type for node in graph.node}))],
        "warning": problems,
    }


def _describe_score(about: ModelInfo) -> list[str]:
    if (score := about.full_score) is None:
        return []
    if about.is_score_rating:
        return [f"ELO {score.describe('game')}"]
    whose = "" if about.is_score_own else ", in training, by this policy and those before it"
    return [score.describe() + whose]


def _describe_value(info: onnx.ValueInfoProto) -> str:
    tensor = info.type.tensor_type
    sizes = (axis.dim_value if axis.HasField("dim_value") else "batch" for axis in tensor.shape.dim)
    shape = ", ".join(map(str, sizes))
    return f"{info.name}: {onnx.TensorProto.DataType.Name(tensor.elem_type).lower()} [{shape}]"


def _constant_outputs(graph: onnx.GraphProto) -> dict[str, str]:
    """Format the values of constant outputs such as `version_number`, however they are stored."""
    tensors = {tensor.name: tensor for tensor in graph.initializer if not tensor.external_data}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in tensors:
            tensors[node.output[0]] = tensors[node.input[0]]
        elif node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
    return {
        info.name: " = "
        + ", ".join(f"{value:g}" for value in np.ravel(to_array(tensors[info.name])))
        for info in graph.output
        if info.name in tensors
    }
