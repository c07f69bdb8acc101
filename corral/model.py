"""`corral.load_model`: asking a trained model for actions."""

import os
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from corral.envs.values import joined_mask, pack_actions, sensor_keys
from corral.evaluation.models import ModelLoader, find_model_files
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from workers.evaluation.unity_model import UnityModel


class Model:
    """A model that acts as it would in Unity. It takes and gives what `corral.envs` does."""

    def __init__(self, model: UnityModel) -> None:
        self._model = model
        self._memory = np.zeros((0, model.memory_size), np.float32)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Choose the action of one agent, or of a batch whose agents keep their rows.

        Args:
            observation: An array, or for several sensors a dict or a list of arrays.
            action_mask: 1 where a choice is allowed, with the branches joined, or an info's.

        Raises:
            CorralError: The observation does not fit the model.
        """
        inputs, is_batch = self._read(observation)
        rows = len(next(iter(inputs.values())))
        if choices := self._model.input_shapes.get("action_masks"):
            mask = joined_mask(1 if action_mask is None else action_mask)
            if mask.shape not in ((), tuple(choices), (rows, *choices)):
                raise CorralError(
                    f"An action mask has {choices[0]} entries, not the shape {mask.shape}."
                )
            inputs["action_masks"] = np.broadcast_to(mask, (rows, *choices)).copy()
        if len(self._memory) != rows:
            self._memory = np.zeros((rows, self._model.memory_size), np.float32)
        actions, self._memory = self._model.run(inputs, self._memory)
        packed = pack_actions(actions)
        if is_batch:
            return packed
        return {k: each[0] for k, each in packed.items()} if isinstance(packed, dict) else packed[0]

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Clear the memory of all agents, or of the batch's rows where `ended` is true."""
        if len(self._memory):
            self._memory[slice(None) if ended is None else np.asarray(ended, bool)] = 0

    def _read(self, observation: Any) -> tuple[dict[str, Array], bool]:
        shapes = {n: s for n, s in self._model.input_shapes.items() if n.startswith("obs_")}
        if isinstance(observation, Mapping):
            keys = sensor_keys(self._model.sensor_names) or list(observation)
            if set(keys) != set(observation):
                raise CorralError(f"{self._model.path} takes {keys}, not {list(observation)}.")
            observation = [observation[key] for key in keys]
        elif len(self._model.sensor_names or shapes) == 1:
            observation = [observation]
        given = {f"obs_{index}": np.asarray(each) for index, each in enumerate(observation)}
        given = {name: each for name, each in given.items() if each.size or name in shapes}
        name, first = next(iter(given.items()), ("", np.zeros(0)))
        batch = [*first.shape[:1]] if first.ndim > len(shapes.get(name, ())) else []
        found = {name: list(each.shape) for name, each in given.items()}
        if found != {name: batch + shape for name, shape in shapes.items()}:
            raise CorralError(
                f"{self._model.path} takes observations of {list(shapes.values())}, "
                f"not {list(found.values())}."
            )
        inputs = {name: _as_floats(each).reshape(-1, *shapes[name]) for name, each in given.items()}
        return inputs, bool(batch)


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
        raise CorralError(f"{path} has several models. Name one, such as {files[0].path}.")
    loader = ModelLoader(
        secrets.randbits(31) if seed is None else seed, deterministic=deterministic
    )
    return Model(*loader.load(files).models)
