"""Playing the ONNX models that a user has named as opponents."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import OutsideModel
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, AgentSteps
from trainer_service.core.specs import BehaviorSpec
from workers.envs.player import Player
from workers.rollout.memories import AgentMemories
from workers.rollout.validation import first_allowed_actions

if TYPE_CHECKING:
    from workers.rollout.unity_model import UnityModel


class OutsideModels:
    """One behaviour's models, by number. Each has a network and a size of memory of its own."""

    def __init__(self, spec: BehaviorSpec, seed: int) -> None:
        self._spec = spec
        self._seed = seed
        self._models: dict[int, tuple[UnityModel, AgentMemories]] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._models

    def load(self, models: Mapping[int, OutsideModel]) -> None:
        """Raise `CorralError` now if a model cannot play the behaviour, not when it is drawn."""
        for number, (name, content) in models.items():
            from workers.rollout.unity_model import UnityModel  # Imports onnx, which is slow.

            model = UnityModel(Path(name), content, derive_seed(self._seed, "model", -number))
            model.check(self._spec)
            self._models[number] = model, AgentMemories(model.memory_size)

    def act(self, number: int, player: Player, entries: AgentSteps) -> Actions:
        """Choose actions as Unity would. An invalid row gets a neutral action."""
        model, memories = self._models[number]
        memory = memories.get(player.number, entries.agent)
        actions, next_memory = model.act(entries.observations, entries.action_mask, memory)
        if entries.kind.any():
            invalid = np.flatnonzero(entries.kind)
            masks = entries.action_mask[invalid]
            actions.continuous[invalid] = 0.0
            actions.discrete[invalid] = first_allowed_actions(masks, self._spec.actions)
            next_memory[invalid] = memory[invalid]
        if not np.isfinite(actions.continuous).all():
            raise CorralError(f"{model.path} gave {self._spec.name!r} an action that is NaN.")
        memories.put(player.number, entries.agent, next_memory)
        return actions

    @property
    def memories(self) -> list[AgentMemories]:
        return [memories for _, memories in self._models.values()]
