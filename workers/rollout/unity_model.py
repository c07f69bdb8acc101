"""Running an exported model as Unity would. The model itself samples, masks and scales."""

import math
import timeit
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from trainer_service.core.arrays import Array, Bools, Floats
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.export import barracuda
from trainer_service.policy.export.model_fit import check_fit, input_shapes
from trainer_service.policy.export.model_info import ModelInfo, find_unity_problems
from workers.rollout.inference import open_session, seed_sessions

_MAX_BYTES = 2 << 30  # protobuf's limit
_TIMED_DECISIONS = 200


class UnityModel:
    """An ONNX model from corral or from ML-Agents 1.x.

    Attributes:
        memory_size: M, the size of an agent's recurrent memory.
        input_shapes: By name, without the batch axis.
        engine: The only Unity inference engine that runs the model correctly, or None if both do.
        sensor_names: The sensors that the model was trained on, if it records them.
        problems: The reasons why Unity would not load the model.
        weights: The number of weights.
        sampled_choices: [R, D] If discrete actions are unsampled, what the last call of `run`
            would otherwise have chosen.
    """

    def __init__(
        self, path: Path, content: bytes | None, seed: int, *, unsampled: Collection[str] = ()
    ) -> None:
        """Load an ONNX file.

        Args:
            content: The model, if it is not the file's own content.
            seed: For sampling actions.
            unsampled: The kinds of action for which to use the outputs that Unity uses with
                Deterministic Inference.

        Raises:
            CorralError: The file is not a model for ML-Agents.
        """
        self.path = path
        try:
            if content is None and path.stat().st_size > _MAX_BYTES:
                raise ValueError("it is too large")
            content = content or path.read_bytes()
            seed_sessions(seed)
            self._session = open_session(content, {})
            model = onnx.load_from_string(content)
        except OSError as error:
            raise CorralError(f"Cannot read {path}: {error.strerror}.") from None
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise CorralError(f"{path} is not an ONNX model that can be run: {error}") from None
        graph = model.graph
        self.info = ModelInfo.read_from(model)
        self.nbytes = len(content)
        self.sensor_names = self.info.sensor_names
        self.problems = list(find_unity_problems(model))
        self.weights = sum(math.prod(tensor.dims) for tensor in graph.initializer)
        self.engine = barracuda.required_engine(graph)
        self._shuffled = barracuda.shuffled_inputs(graph)
        self.input_shapes = input_shapes(graph)
        inputs = [port for port in graph.input if port.name in self.input_shapes]
        self._ports = onnx.GraphProto(input=inputs, output=graph.output)  # without the weights
        outputs = {port.name for port in self._session.get_outputs()}
        self._action_names = [
            f"{'deterministic_' if kind in unsampled else ''}{kind}_actions"
            for kind in Actions._fields
        ]
        self._outputs = [name for name in (*self._action_names, "recurrent_out") if name in outputs]
        self.sampled_choices: Array | None = None
        if "deterministic_discrete_actions" in self._outputs and "discrete_actions" in outputs:
            self._outputs.append("discrete_actions")
        has_observations = any(name.startswith("obs_") for name in self.input_shapes)
        if not has_observations or outputs.isdisjoint(self._action_names):
            raise CorralError(
                f"{path} lacks the input obs_0 or the output {' or '.join(self._action_names)}. "
                "The model is not from corral or ML-Agents 1.x."
            )
        self.memory_size: int = self.input_shapes.get("recurrent_in", [0])[-1]

    def check(self, spec: BehaviorSpec) -> None:
        """Raise `CorralError` unless the model fits the behaviour's sensors and actions."""
        check_fit(self._ports, spec, self.path)
        spec.check_sensor_order(self.sensor_names, self.path)
        dummy = {
            name: np.ones((1, *shape), np.float32) for name, shape in self.input_shapes.items()
        }
        actions, _ = self.run(dummy, np.zeros((1, self.memory_size), np.float32))
        widths = [each.shape[1] for each in actions]
        if widths != [spec.actions.continuous_size, spec.actions.branches]:
            raise CorralError(
                f"{self.path} does not give the {spec.actions.describe()} of {spec.name!r}."
            )

    def act(
        self, observations: Sequence[Array], action_mask: Bools, memory: Floats
    ) -> tuple[Actions, Floats]:
        """Return actions and next memory, [R, M], for a behaviour that has passed `check`."""
        inputs = {f"obs_{i}": _scale_pixels(readings) for i, readings in enumerate(observations)}
        inputs["action_masks"] = action_mask.astype(np.float32)
        return self.run(inputs, memory)

    def time_decision(self) -> float:
        """Return the median seconds that one agent's decision takes on one core."""
        inputs = {
            name: np.ones((1, *shape), np.float32) for name, shape in self.input_shapes.items()
        }
        decide = partial(self.run, inputs, np.zeros((1, self.memory_size), np.float32))
        return median(timeit.repeat(decide, repeat=_TIMED_DECISIONS, number=1))

    def run(self, inputs: dict[str, Array], memory: Floats) -> tuple[Actions, Floats]:
        """Return actions and next memory, given the graph's inputs by name."""
        shuffled = {name: barracuda.shuffle(inputs[name]) for name in self._shuffled}
        inputs = inputs | shuffled | {"recurrent_in": memory[:, None]}
        feed = {name: inputs[name] for name in self.input_shapes}
        results = self._session.run(self._outputs, feed)
        outputs = dict(zip(self._outputs, results, strict=True))
        if "deterministic_discrete_actions" in outputs:
            self.sampled_choices = outputs.get("discrete_actions")
        empty = memory[:, :0]
        continuous, discrete = (outputs.get(name, empty) for name in self._action_names)
        next_memory = outputs.get("recurrent_out", empty).reshape(memory.shape)
        return Actions(continuous, discrete.astype(np.int32)), next_memory


def _scale_pixels(readings: Array) -> Array:
    """Unity gives a model its 8-bit images as values from 0 to 1."""
    return readings / np.float32(255) if readings.dtype == np.uint8 else readings
