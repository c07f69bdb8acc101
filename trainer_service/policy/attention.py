"""Self-attention over the entities of buffer sensors, or over the members of a group.

Unity imports no fused attention, so this uses basic operators and a fixed number E of entities.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer_service.core.specs import ObservationSpec
from trainer_service.policy.layers import can_skip_work, layer_norm, linear

WIDTH = 128
_HEADS = 4
_EMPTY_BELOW = 0.01  # Unity sends no count, and fills the unused rows with zeros.
_ABSENT_SCORE = -1e6


def projection(inputs: int, outputs: int = WIDTH) -> nn.Linear:
    """Make a layer with small weights, whatever `inputs` is, as in T-Fixup (Huang et al., 2020)."""
    return linear(inputs, outputs, gain=math.sqrt(0.125 / outputs * inputs))


class SelfAttention(nn.Module):
    """Pools any number of embedded entities of width W, in any order, into one vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._head_width = math.ceil(width / _HEADS)
        inner = _HEADS * self._head_width
        self.query = projection(width, inner)
        self.key = projection(width, inner)
        self.value = projection(width, inner)
        self.output = projection(inner, width)

    def pool(self, embedded: Tensor, is_absent: Tensor) -> Tensor:
        """Let the entities that are present attend to each other, and take their mean, [B, W].

        Args:
            embedded: [B, E, W].
            is_absent: [B, E] floats.
        """
        embedded = layer_norm(embedded)
        count = int(embedded.shape[1])
        queries, keys, values = (layer(embedded) for layer in self._projections)
        attended = self._attend(queries, keys, values, is_absent)
        mixed = layer_norm(embedded + self.output(attended))
        # Unity's importer may swap the operands of `1 - is_absent`.
        is_present = (is_absent * -1.0 + 1.0).reshape(-1, count, 1)
        return (mixed * is_present).sum(dim=1) / (is_present.sum(dim=1) + 1e-7)

    def pool_present(self, embedded: Tensor, owners: Tensor, counts: Tensor) -> Tensor:
        """Compute `pool` from only the P entities that are present.

        Args:
            embedded: [P, W] in the order of `owners`.
            owners: [P] Each entity's row of the batch, in rising order.
            counts: [B] How many entities each row has.
        """
        embedded = layer_norm(embedded)
        # Each row's entities move to its front, in a grid that is as wide as the fullest row.
        is_absent = torch.arange(int(counts.max())) >= counts[:, None]
        cells = (~is_absent).flatten().nonzero()[:, 0]
        padding = embedded.new_zeros(is_absent.numel(), self.query.out_features)
        queries, keys, values = (
            padding.index_copy(0, cells, layer(embedded)).unflatten(0, is_absent.shape)
            for layer in self._projections
        )
        attended = self._attend(queries, keys, values, is_absent).flatten(0, 1)
        mixed = layer_norm(embedded + self.output(attended.index_select(0, cells)))
        sums = mixed.new_zeros(len(counts), mixed.shape[1]).index_add(0, owners, mixed)
        return sums / counts.clamp(min=1)[:, None]

    @property
    def _projections(self) -> tuple[nn.Linear, ...]:
        return self.query, self.key, self.value

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, is_absent: Tensor) -> Tensor:
        width = self._head_width
        count = int(queries.shape[1])
        queries = queries.reshape(-1, count, _HEADS, width).transpose(1, 2)
        values = values.reshape(-1, count, _HEADS, width).transpose(1, 2)
        # Transposed before the heads are split: Barracuda mishandles the order 0, 2, 3, 1.
        keys = keys.transpose(1, 2).reshape(-1, _HEADS, width, count)
        scores = queries @ keys / math.sqrt(width)  # [B, heads, E, E]
        scores = scores + is_absent.reshape(-1, 1, 1, count) * _ABSENT_SCORE
        attended: Tensor = scores.softmax(dim=3) @ values
        return attended.transpose(1, 2).reshape(-1, count, _HEADS * width)


class _Embedding(nn.Module):
    """A linear layer over an entity and the agent's context, whose part is computed only once."""

    def __init__(self, features: int, *, has_context: bool) -> None:
        super().__init__()
        self.entity = projection(features)
        self.context = projection(WIDTH) if has_context else None

    def forward(self, entities: Tensor, context: Tensor | None) -> Tensor:
        """Map entities, [B, E, features], to [B, E, WIDTH]. The caller applies the activation."""
        embedded: Tensor = self.entity(entities)
        if self.context is not None:
            embedded = embedded + self.context(context).reshape(-1, 1, WIDTH)
        return embedded


class EntityAttention(SelfAttention):
    """Embeds the entities of all buffer sensors, and pools them together."""

    def __init__(self, sensors: Sequence[ObservationSpec], context_size: int) -> None:
        """Build the layers. `context_size` is the width of the other sensors' encodings, or 0."""
        super().__init__(WIDTH)
        self.own = nn.Sequential(projection(context_size), nn.SiLU()) if context_size else None
        self.embeddings = nn.ModuleList(
            _Embedding(sensor.shape[1], has_context=context_size > 0) for sensor in sensors
        )

    def forward(self, buffers: Sequence[Tensor], encodings: Sequence[Tensor]) -> Tensor:
        """Compute the mean over the entities that are present, [B, WIDTH].

        Args:
            buffers: [B, entities, features] for each sensor.
            encodings: The other sensors' encodings, each [B, any].
        """
        context = None if self.own is None else self.own(torch.cat(list(encodings), dim=1))
        pairs = zip(self.embeddings, buffers, strict=True)
        embedded = torch.cat([embed(each, context) for embed, each in pairs], dim=1)
        sizes = torch.cat([each.square().sum(dim=2) for each in buffers], dim=1)  # [B, E]
        is_absent = sizes < _EMPTY_BELOW
        if can_skip_work(sizes) and not is_absent.all():
            cells = (~is_absent).flatten().nonzero()[:, 0]
            present = nn.functional.silu(embedded.flatten(0, 1).index_select(0, cells))
            return self.pool_present(
                present, cells // sizes.shape[1], counts=(~is_absent).sum(dim=1)
            )
        return self.pool(nn.functional.silu(embedded), is_absent.to(embedded.dtype))
