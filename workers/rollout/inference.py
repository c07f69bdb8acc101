"""Running a policy inside a worker."""

import os
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
from typing_extensions import override

from trainer_service.core.arrays import Array, Floats
from trainer_service.core.protocol import ActingGraph
from trainer_service.core.specs import ActionSpec

# Turn off ONNX Runtime's reports to Microsoft. The variable is read only on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

_RANDOM_CHOICE_SHARE = 0.3
_OVERWHELMING_NOISE = 1e3  # far above any logit, and far below that of a masked choice
_ERRORS_ONLY = 3
_EXTERNAL_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


def sample_noise(rng: np.random.Generator, actions: ActionSpec, rows: int) -> dict[str, Floats]:
    """Sample the noise inputs of `acting_graph.act` for `rows` agents."""
    noise: dict[str, Floats] = {}
    if actions.continuous_size:
        noise["continuous_noise"] = rng.standard_normal((rows, actions.continuous_size), np.float32)
    if actions.branches:
        noise["discrete_noise"] = rng.gumbel(size=(rows, actions.choices)).astype(np.float32)
    return noise


def randomize_some_choices(rng: np.random.Generator, inputs: Mapping[str, Array]) -> None:
    """Have some rows choose evenly among their allowed discrete actions, by changing the noise."""
    noise = inputs.get("discrete_noise")
    if noise is not None:
        noise[rng.random(len(noise)) < _RANDOM_CHOICE_SHARE] *= _OVERWHELMING_NOISE


def open_session(model: bytes, weights: Mapping[str, Any]) -> Any:
    """Load a serialised model into ONNX Runtime, with an `OrtValue` per external initializer."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Batches are small, and the players need the cores.
    options.log_severity_level = _ERRORS_ONLY
    # A graph may name external weight files, which would let its author read local files.
    options.add_session_config_entry(_EXTERNAL_DATA_FOLDER_KEY, os.devnull)
    if weights:
        options.add_external_initializers(list(weights), list(weights.values()))
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def seed_sessions(seed: int) -> None:
    """Seed the sampling inside all models that are opened from now on."""
    onnxruntime.set_seed(seed)


class Inference(Protocol):
    """Computes `acting_graph.act`."""

    def load(self, weights: bytes) -> None:
        """Switch to new weights, as serialised by `Policy.dump_weights`."""

    def act(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Choose a batch of actions. `acting_graph.act` names the inputs and the outputs."""


class GraphInference(Inference):
    """Runs the learner's traced graph in ONNX Runtime."""

    def __init__(self, graph: ActingGraph) -> None:
        self._graph = graph

    @override
    def load(self, weights: bytes) -> None:
        # A new session, since ONNX Runtime folds and repacks the weights as it makes one.
        arrays = safetensors.numpy.load(weights)
        model, names = self._graph
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(arrays[name]) for name in names]
        session = open_session(model, dict(zip(names, values, strict=True)))
        self._session = session
        self._weight_buffers = (arrays, values)
        self._input_names = [port.name for port in session.get_inputs()]
        self._output_names = [port.name for port in session.get_outputs()]

    @override
    def act(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        feed = {name: inputs[name] for name in self._input_names}
        outputs = self._session.run(self._output_names, feed)
        return dict(zip(self._output_names, outputs, strict=True))
