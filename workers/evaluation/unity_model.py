"""Running an exported model as Unity would: it does its own sampling, masking and scaling."""

from pathlib import Path

import numpy as np
import onnx
from pydantic import TypeAdapter

from trainer_service.core.arrays import Array, Floats
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Actions, Entries
from trainer_service.core.specs import SENSOR_NAMES_KEY, BehaviorSpec
from trainer_service.policy.export import barracuda
from workers.rollout.inference import open_session

_MAX_BYTES = 2 << 30  # protobuf's limit


class UnityModel:
    """One of ours, or of ML-Agents 1.x.

    Attributes:
        memory_size: M.
        engine: The only one that runs it correctly, or None if both do.
        sensor_names: Those that it was trained on, if it says.
    """

    def __init__(self, path: Path, *, deterministic: bool) -> None:
        """Load it.

        Args:
            path: An ONNX file.
            deterministic: Read the outputs that Unity does with Deterministic Inference.

        Raises:
            CorralError: It is not a model for ML-Agents.
        """
        self.path, self._prefix = path, "deterministic_" * deterministic
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError("it is too large")
            content = path.read_bytes()
            self._session, graph = open_session(content, {}), onnx.load_from_string(content).graph
            names = self._session.get_modelmeta().custom_metadata_map.get(SENSOR_NAMES_KEY, "[]")
            self.sensor_names = TypeAdapter(list[str]).validate_json(names)
        except OSError as error:
            raise CorralError(f"Cannot read {path}: {error.strerror}.") from None
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise CorralError(f"{path} is not an ONNX model that can be run: {error}") from None
        self.engine, self._shuffled = (
            barracuda.required_engine(graph),
            barracuda.shuffled_inputs(graph),
        )
        self._inputs = {port.name: port.shape[1:] for port in self._session.get_inputs()}
        outputs = {port.name for port in self._session.get_outputs()}
        wanted = (*(f"{self._prefix}{kind}_actions" for kind in Actions._fields), "recurrent_out")
        self._outputs = [name for name in wanted if name in outputs]
        if not any(name.startswith("obs_") for name in self._inputs) or outputs.isdisjoint(
            wanted[:2]
        ):
            raise CorralError(
                f"{path} lacks the input obs_0 or the output {wanted[0]} or {wanted[1]}. "
                "It is not from corral or ML-Agents 1.x."
            )
        self.memory_size: int = self._inputs.get("recurrent_in", [0])[-1]

    def check(self, spec: BehaviorSpec) -> None:
        """Make sure that it can play a behaviour.

        Args:
            spec: As a player describes it.

        Raises:
            CorralError: It is for other sensors or actions.
        """
        inputs = {
            f"obs_{i}": list(sensor.shape)
            for i, sensor in enumerate(spec.observations)
            if sensor.size
            or f"obs_{i}" in self._inputs  # A model for Barracuda has no empty input.
        }
        if spec.actions.branches:
            inputs["action_masks"] = [spec.actions.choices]
        own = {name: shape for name, shape in self._inputs.items() if name != "recurrent_in"}
        if own != inputs:
            raise CorralError(f"{self.path} takes {own}, and {spec.name!r} gives {inputs}.")
        spec.check_sensor_order(self.sensor_names, self.path)
        blank = {name: np.ones((1, *shape), np.float32) for name, shape in inputs.items()}
        actions, _ = self._run(blank, np.zeros((1, self.memory_size), np.float32))
        if [each.shape[1] for each in actions] != [
            spec.actions.continuous_size,
            spec.actions.branches,
        ]:
            raise CorralError(
                f"{self.path} does not give the {spec.actions.describe()} of {spec.name!r}."
            )

    def act(self, entries: Entries, memory: Floats) -> tuple[Actions, Floats]:
        """Return some agents' actions and their next memory.

        Args:
            entries: Of a behaviour that has passed `check`.
            memory: [R, M].
        """
        inputs = {
            f"obs_{i}": readings / np.float32(255) if readings.dtype == np.uint8 else readings
            for i, readings in enumerate(entries.observations)
        }
        return self._run(inputs | {"action_masks": entries.action_mask.astype(np.float32)}, memory)

    def _run(self, inputs: dict[str, Array], memory: Floats) -> tuple[Actions, Floats]:
        shuffled = {name: barracuda.shuffle(inputs[name]) for name in self._shuffled}
        inputs = inputs | shuffled | {"recurrent_in": memory[:, None]}
        results = self._session.run(self._outputs, {name: inputs[name] for name in self._inputs})
        outputs, absent = dict(zip(self._outputs, results, strict=True)), memory[:, :0]
        continuous, discrete = (
            outputs.get(f"{self._prefix}{kind}_actions", absent) for kind in Actions._fields
        )
        after = outputs.get("recurrent_out", absent).reshape(memory.shape)
        return Actions(continuous, discrete.astype(np.int32)), after
