"""Self-attention over the entities of buffer sensors.

It is spelled out, with a fixed number E of entities, because Unity imports no fused attention.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer_service.core.specs import ObservationSpec
from trainer_service.policy.layers import layer_norm, linear

WIDTH = 128
_HEADS = 4
_HEAD_WIDTH = WIDTH // _HEADS
_EMPTY_BELOW = 0.01  # Unity sends no count, and fills the unused rows with zeros.
_ABSENT_SCORE = -1e6


def _projection(inputs: int) -> nn.Linear:
    """Start small, as in T-Fixup (Huang et al., 2020), whatever the input's width."""
    return linear(inputs, WIDTH, gain=math.sqrt(0.125 / WIDTH * inputs))


class _Embedding(nn.Module):
    """One layer over an entity joined with the agent's own state, whose share is computed once."""

    def __init__(self, features: int, *, has_context: bool) -> None:
        super().__init__()
        self.entity = _projection(features)
        self.context = _projection(WIDTH) if has_context else None

    def forward(self, entities: Tensor, context: Tensor | None) -> Tensor:
        embedded = self.entity(entities)
        if self.context is not None:
            embedded = embedded + self.context(context).reshape(-1, 1, WIDTH)
        return nn.functional.silu(embedded)


class EntityAttention(nn.Module):
    """Sums up any number of entities, in any order, as one vector."""

    def __init__(self, sensors: Sequence[ObservationSpec], own_size: int) -> None:
        """Build the layers.

        Args:
            sensors: The buffer sensors, whose entities all attend to each other.
            own_size: The width of what the other sensors give, which may be 0.
        """
        super().__init__()
        self._entities = sum(sensor.shape[0] for sensor in sensors)
        self.own = nn.Sequential(_projection(own_size), nn.SiLU()) if own_size else None
        self.embeddings = nn.ModuleList(
            _Embedding(sensor.shape[1], has_context=own_size > 0) for sensor in sensors
        )
        self.query, self.key, self.value, self.output = (_projection(WIDTH) for _ in range(4))

    def forward(self, buffers: Sequence[Tensor], own: Sequence[Tensor]) -> Tensor:
        """Compute the mean over the entities that are present, [B, WIDTH].

        Args:
            buffers: [B, entities, features] for each sensor.
            own: The other sensors' encodings, each [B, any].
        """
        context = None if self.own is None else self.own(torch.cat(list(own), dim=1))
        pairs = zip(self.embeddings, buffers, strict=True)
        embedded = layer_norm(torch.cat([embed(each, context) for embed, each in pairs], dim=1))
        sizes = torch.cat([each.square().sum(dim=2) for each in buffers], dim=1)  # [B, E]
        is_absent = (sizes < _EMPTY_BELOW).to(embedded.dtype)

        mixed = layer_norm(embedded + self.output(self._attend(embedded, is_absent)))
        # Unity's importer may swap the operands of `1 - is_absent`.
        is_present = (is_absent * -1.0 + 1.0).reshape(-1, self._entities, 1)
        return (mixed * is_present).sum(dim=1) / (is_present.sum(dim=1) + 1e-7)

    def _attend(self, embedded: Tensor, is_absent: Tensor) -> Tensor:
        """Mix the entities, [B, E, WIDTH]."""
        count = self._entities
        by_head = (-1, count, _HEADS, _HEAD_WIDTH)
        queries = self.query(embedded).reshape(by_head).transpose(1, 2)
        values = self.value(embedded).reshape(by_head).transpose(1, 2)
        # Transposed before the heads are split: Barracuda mishandles the order 0, 2, 3, 1.
        keys = self.key(embedded).transpose(1, 2).reshape(-1, _HEADS, _HEAD_WIDTH, count)
        scores = queries @ keys / math.sqrt(_HEAD_WIDTH)  # [B, heads, E, E]
        scores = scores + is_absent.reshape(-1, 1, 1, count) * _ABSENT_SCORE
        attended: Tensor = scores.softmax(dim=3) @ values
        return attended.transpose(1, 2).reshape(-1, count, WIDTH)
