"""`corral.load_model`: asking a trained model for actions."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from corral.envs.values import joined_mask, pack_actions, sensor_keys
from corral.evaluation.models import ModelLoader, find_model_files
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from workers.rollout.unity_model import UnityModel


class Model:
    """A model that acts as it would in Unity. It takes and gives what `corral.envs` does."""

    def __init__(self, model: UnityModel) -> None:
        self._model = model
        self._memory = np.zeros((0, model.memory_size), np.float32)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Choose the action of one agent, or of a batch whose agents keep their rows.

        Args:
            observation: An array, or for several sensors a dict or a list of arrays.
            action_mask: An array with 1 where a choice is allowed and the branches joined, or the
                mask from the info of an environment of `corral.envs`.

        Raises:
            CorralError: The observation does not fit the model.
        """
        inputs, is_batch = self._observation_inputs(observation)
        rows = len(next(iter(inputs.values())))
        if mask_shape := self._model.input_shapes.get("action_masks"):
            inputs["action_masks"] = _mask_input(action_mask, rows, mask_shape)
        if len(self._memory) != rows:
            self._memory = np.zeros((rows, self._model.memory_size), np.float32)
        actions, self._memory = self._model.run(inputs, self._memory)
        packed = pack_actions(actions)
        if is_batch:
            return packed
        if isinstance(packed, dict):
            return {kind: batch[0] for kind, batch in packed.items()}
        return packed[0]

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Clear the memory of all agents, or of the batch's rows where `ended` is true."""
        if ended is None:
            self._memory[:] = 0
        elif len(self._memory):
            self._memory[np.asarray(ended, bool)] = 0

    def _observation_inputs(self, observation: Any) -> tuple[dict[str, Array], bool]:
        """Return the model's inputs, each with a batch axis, and whether a batch was given."""
        input_shapes = self._model.input_shapes
        shapes = {name: shape for name, shape in input_shapes.items() if name.startswith("obs_")}
        given: dict[str, Array] = {}
        for index, sensor in enumerate(self._list_sensors(observation, len(shapes))):
            name = f"obs_{index}"
            readings = np.asarray(sensor)
            if readings.size or name in shapes:  # A model may have no input for an empty sensor.
                given[name] = readings

        batch_shape: list[int] = []  # [B] for a batch, and empty for one agent
        if given:
            first_name, first = next(iter(given.items()))
            if first.ndim > len(shapes.get(first_name, ())):
                batch_shape = [len(first)]
        found = {name: list(readings.shape) for name, readings in given.items()}
        expected = {name: batch_shape + shape for name, shape in shapes.items()}
        if found != expected:
            raise CorralError(
                f"{self._model.path} takes observations of {list(shapes.values())}, "
                f"not {list(found.values())}."
            )
        inputs = {name: _as_floats(each).reshape(-1, *shapes[name]) for name, each in given.items()}
        return inputs, bool(batch_shape)

    def _list_sensors(self, observation: Any, input_count: int) -> Iterable[ArrayLike]:
        """Split an observation into each sensor's readings, in the order of the model's inputs."""
        if isinstance(observation, Mapping):
            keys = sensor_keys(self._model.sensor_names) or list(observation)
            if set(keys) != set(observation):
                raise CorralError(f"{self._model.path} takes {keys}, not {list(observation)}.")
            return [observation[key] for key in keys]
        names = self._model.sensor_names
        sensor_count = len(names) if names else input_count
        return [observation] if sensor_count == 1 else observation


def _mask_input(action_mask: Any, rows: int, shape: Sequence[int]) -> Array:
    """Return an action mask for each row. Without a mask, every choice is allowed."""
    mask = joined_mask(1 if action_mask is None else action_mask)
    if mask.shape not in ((), tuple(shape), (rows, *shape)):
        raise CorralError(f"An action mask has {shape[0]} entries, not the shape {mask.shape}.")
    return np.broadcast_to(mask, (rows, *shape)).copy()


def _as_floats(readings: Array) -> Array:
    return readings / np.float32(255) if readings.dtype == np.uint8 else readings.astype(np.float32)


def load_model(
    path: str | os.PathLike[str], *, deterministic: bool = False, seed: int | None = None
) -> Model:
    """Load an ONNX file of corral or ML-Agents, a checkpoint, or a run that has one behaviour.

    Args:
        deterministic: Take the likeliest action, never sampling.

    Raises:
        CorralError: There is no such model.
    """
    files = find_model_files(os.fspath(path), best=False)
    if len(files) > 1:
        raise CorralError(f"{path} has several models. Name one model, such as {files[0].path}.")
    if seed is None:
        seed = secrets.randbits(31)
    (model,) = ModelLoader(seed, deterministic=deterministic).load(files).models
    return Model(model)
