"""An LSTM whose memory is one vector of size M per agent: the hidden state, then the cell state."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The weights are views of Adam's flat tensor, not cuDNN's, which costs one small copy per call.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class Sequences(NamedTuple):
    """How a batch's B steps form Q sequences, seen as a padded grid of [max_length, Q].

    Attributes:
        grid_indices: [B] Each step's index in the flattened grid. A step may be listed twice.
        steps: [max_length * Q] The step in each cell. Padding names any step.
    """

    grid_indices: Tensor
    steps: Tensor
    max_length: int


class Memory(nn.Module):
    """An LSTM that runs over one step, over a minibatch's sequences, or over packed episodes."""

    def __init__(self, inputs: int, size: int) -> None:
        """Build an LSTM of `size` / 2 units, with forget biases of 1."""
        super().__init__()
        self.width = size // 2
        self.lstm = nn.LSTM(inputs, self.width)
        with torch.no_grad():
            for name, parameter in self.lstm.named_parameters():
                gates = parameter.chunk(4)  # input, forget, cell, output
                if name.startswith("weight"):
                    for gate in gates:
                        nn.init.xavier_uniform_(gate)
                else:
                    parameter.zero_()
                    gates[1].fill_(1.0)

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Map features, [B, H], and memory, [B, M], to an output, [B, M/2], and the next memory."""
        output, state = self.lstm(
            features.reshape(1, -1, self.lstm.input_size), self._split(memory)
        )
        return output.reshape(-1, self.width), torch.cat(state, dim=2).reshape(-1, 2 * self.width)

    def unroll(self, features: Tensor, memory: Tensor, sequences: Sequences) -> Tensor:
        """Compute each step's output, [B, M/2]. Padding exists only inside this call.

        Args:
            features: [B, H].
            memory: [Q, M] before each sequence's first step.
        """
        grid = features.index_select(0, sequences.steps).view(sequences.max_length, len(memory), -1)
        outputs: Tensor = self.lstm(grid, self._split(memory))[0]
        return outputs.flatten(0, 1).index_select(0, sequences.grid_indices)

    def unroll_packed(
        self, features: Tensor, memory: Tensor, batch_sizes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return each row's output, [B, M/2], and the memory before each row, [B, M].

        torch's LSTM returns only its last cell state, so this steps an LSTM cell instead.

        Args:
            features: [B, H] Every episode's first row, then every second row, and so on.
            memory: [episodes, M] before each episode's first row, longest episode first.
            batch_sizes: How many episodes have a first row, a second row, and so on.
        """
        weights = list(self.lstm.parameters())
        output, cell = memory.chunk(2, dim=1)
        outputs = []
        prior_states = []
        for rows in features.split(list(batch_sizes)):
            prior_states.append((output[: len(rows)], cell[: len(rows)]))
            output, cell = torch.lstm_cell(rows, prior_states[-1], *weights)
            outputs.append(output)
        halves = [torch.cat(half) for half in zip(*prior_states, strict=True)]  # hidden, cell
        return torch.cat(outputs), torch.cat(halves, 1)

    def _split(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        state = memory.reshape(1, -1, 2 * self.width)
        return state[:, :, : self.width].contiguous(), state[:, :, self.width :].contiguous()


class NoMemory(nn.Module):
    """Replaces a `Memory` when M is 0, and passes the features through."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.width = inputs

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return features, memory

    def unroll(self, features: Tensor, *_: object) -> Tensor:
        return features

    def unroll_packed(self, features: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        return features, features[:, :0]


def make_memory(inputs: int, size: int) -> Memory | NoMemory:
    return Memory(inputs, size) if size else NoMemory(inputs)
