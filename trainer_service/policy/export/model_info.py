"""What an ONNX file says of itself, and whether Unity would load it. This needs no torch."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

import onnx
from pydantic import BaseModel, JsonValue, ValidationError

from trainer_service.config.limits import LimitSettings
from trainer_service.config.parameters import LessonSettings
from trainer_service.core.scoring.score import Score
from trainer_service.policy.export.barracuda import required_engine

_OPSETS = range(7, 26)
_LAST_OPSET_BEFORE_SENTIS_2_6 = 15
_QUANTISED = frozenset(
    "ConvInteger DequantizeLinear DynamicQuantizeLinear DynamicQuantizeLSTM "  # noqa: SIM905
    "DynamicQuantizeMatMul MatMulInteger QGemm QLinearConv QLinearMatMul QuantizeLinear".split()
)
# From the lists of unsupported operators for Sentis 1.2 and 2.1: those that exporters produce.
_UNSUPPORTED = frozenset(
    "EyeLike GRU If Loop RNN ReverseSequence Scan SequenceAt SequenceConstruct SequenceEmpty "  # noqa: SIM905
    "SequenceInsert SplitToSequence Unique".split()
)


class ModelInfo(BaseModel, frozen=True):
    """A model's metadata: each field as JSON, under its name. Other exporters write none.

    Attributes:
        run: The last part of the run id.
        run_uuid: Tells the run from others of that name.
        score: The mean of a `Score`, whose other fields follow.
        is_score_own: False if the score comes from the last episodes of training, in which
            earlier policies played too.
        is_score_rating: Whether the score is an Elo rating, and not a mean return.
        simulation: The settings that decide how the scene behaves, by section and key.
        lessons: By environment parameter, the lesson that was in force, without its criteria.
        weights: The values that steered parameters had, on which a score from training depends.
        has_mean_actions: Whether the continuous actions are means, even without Deterministic
            Inference.
        sensor_names: In the order of the inputs.
    """

    behavior: str | None = None
    run: str | None = None
    run_uuid: str | None = None
    step: int | None = None
    score: float | None = None
    score_low: float | None = None
    score_high: float | None = None
    score_episodes: int | None = None
    score_stats: dict[str, float] | None = None
    is_score_own: bool | None = None
    is_score_rating: bool | None = None
    simulation: dict[str, Mapping[str, JsonValue]] = {}
    lessons: dict[str, LessonSettings] = {}
    limits: dict[str, LimitSettings] | None = None
    weights: dict[str, float] | None = None
    has_mean_actions: bool | None = None
    sensor_names: list[str] = []
    corral_version: str | None = None

    @property
    def full_score(self) -> Score | None:
        if self.score is None:
            return None
        score = Score(self.score, self.score_low, self.score_high, self.score_episodes or 0)
        return score.with_stats(self.score_stats or {})

    def with_score(self, score: Score, *, is_own: bool, is_rating: bool) -> "ModelInfo":
        fields = {
            "score": score.mean,
            "score_low": score.low,
            "score_high": score.high,
            "score_episodes": score.episodes,
            "score_stats": score.stats or None,
            "is_score_own": is_own,
            "is_score_rating": is_rating,
        }
        return self.model_copy(update=fields)

    def write_to(self, model: onnx.ModelProto) -> None:
        fields = self.model_dump(mode="json", exclude_none=True)
        onnx.helper.set_model_props(model, {key: json.dumps(fields[key]) for key in fields})

    @classmethod
    def read_from(cls, model: onnx.ModelProto) -> "ModelInfo":
        """Skip the entries that do not parse, since other tools may use the same keys."""
        fields: dict[str, JsonValue] = {}
        for entry in model.metadata_props:
            with suppress(ValueError, ValidationError, RecursionError):
                field = {entry.key: json.loads(entry.value)}
                cls.model_validate(field)
                fields |= field
        return cls.model_validate(fields)


def needs_sentis_2_6(model: onnx.ModelProto) -> bool:
    """Return whether a model's opset is too new for Barracuda and for an earlier Sentis."""
    return any(opset > _LAST_OPSET_BEFORE_SENTIS_2_6 for opset in _standard_opsets(model))


def _standard_opsets(model: onnx.ModelProto) -> list[int]:
    return [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]


def find_unity_problems(model: onnx.ModelProto) -> Iterator[str]:
    """Yield a sentence for each reason why Unity would not load a model."""
    graph = model.graph
    operators = {node.op_type for node in graph.node}
    foreign = {node.op_type for node in graph.node if node.domain not in ("", "ai.onnx")}
    if not any(port.name == "version_number" for port in graph.output):
        yield "ML-Agents cannot load this model: it has no version_number."
    if quantised := operators & _QUANTISED:
        yield (
            "Unity cannot import this model, since it is quantised "
            f"({', '.join(sorted(quantised))}). For a smaller model, use corral distill."
        )
    if unknown := (operators & _UNSUPPORTED | foreign) - _QUANTISED:
        yield f"Unity cannot import the operators {', '.join(sorted(unknown))}."
    for opset in _standard_opsets(model):
        if opset not in _OPSETS:
            yield f"Unity supports the opsets {_OPSETS[0]} to {_OPSETS[-1]}, and not {opset}."
    if needs_sentis_2_6(model) and required_engine(graph) == "barracuda":
        yield "The model is arranged for Barracuda, but its opset needs Sentis 2.6 or later."
    if any(tensor.external_data for tensor in graph.initializer):
        yield "The model's weights are in another file, which older Unity packages do not read."
    inputs = (port for port in graph.input if port.name.startswith("obs_"))
    if any(port.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for port in inputs):
        yield "ML-Agents gives observations as 32-bit floats, and this model takes another type."
