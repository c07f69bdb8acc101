"""An LSTM whose state is one flat vector for each agent: its output, and then its cell."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The weights lie in Adam's block instead of cuDNN's, which costs one small copy for each call.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class Sequences(NamedTuple):
    """How a batch's steps form Q sequences, seen as a grid of `longest` times by Q.

    Attributes:
        cells: [B] Each step's place in the flattened grid.
        longest: The most steps in one sequence.
    """

    cells: Tensor
    longest: int


class Memory(nn.Module):
    """Runs over one step, over a minibatch's sequences, or over whole stretches of episodes."""

    def __init__(self, inputs: int, size: int) -> None:
        """Start out inclined to remember.

        Args:
            inputs: H.
            size: M, of which half is the width of the output.
        """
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
        """Take one step, and return the output, [B, M/2], and the next memory, [B, M].

        Args:
            features: [B, H].
            memory: [B, M].
        """
        output, state = self.lstm(
            features.reshape(1, -1, self.lstm.input_size), self._split(memory)
        )
        return output.reshape(-1, self.width), torch.cat(state, dim=2).reshape(-1, 2 * self.width)

    def unroll(self, features: Tensor, memory: Tensor, sequences: Sequences) -> Tensor:
        """Compute each step's output, [B, M/2]. Padding exists only inside this call.

        Args:
            features: [B, H].
            memory: [Q, M] before each sequence's first step.
            sequences: Where the steps belong.
        """
        grid = features.new_zeros(sequences.longest * len(memory), features.shape[1])
        grid = grid.index_copy(0, sequences.cells, features)
        grid = grid.view(sequences.longest, len(memory), -1)
        outputs: Tensor = self.lstm(grid, self._split(memory))[0]
        return outputs.flatten(0, 1).index_select(0, sequences.cells)

    def replay(
        self, features: Tensor, memory: Tensor, going_on: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return each row's output, [B, M/2], and the memory before it, [B, M].

        torch's LSTM shows only its last cell state, so this steps the cell instead.

        Args:
            features: [B, H] Every timeline's first row, then every second row, and so on.
            memory: [timelines, M] before their first rows. The longest timeline comes first.
            going_on: How many timelines have a first row, a second row, and so on.
        """
        weights = list(self.lstm.parameters())
        output, cell = memory.chunk(2, dim=1)
        outputs, before = [], []
        for rows in features.split(list(going_on)):
            before.append((output[: len(rows)], cell[: len(rows)]))
            output, cell = torch.lstm_cell(rows, before[-1], *weights)
            outputs.append(output)
        return torch.cat(outputs), torch.cat([torch.cat(h) for h in zip(*before, strict=True)], 1)

    def _split(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        state = memory.reshape(1, -1, 2 * self.width)
        return state[:, :, : self.width].contiguous(), state[:, :, self.width :].contiguous()


class NoMemory(nn.Module):
    """Stands in for a `Memory` where M is 0, and passes the features through."""

    def __init__(self, inputs: int) -> None:
        """Keep the width.

        Args:
            inputs: H.
        """
        super().__init__()
        self.width = inputs

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Do as `Memory` does.

        Args:
            features: [B, H].
            memory: [B, 0].
        """
        return features, memory

    def unroll(self, features: Tensor, *_: object) -> Tensor:
        """Do as `Memory` does.

        Args:
            features: [B, H].
        """
        return features

    def replay(self, features: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        """Do as `Memory` does.

        Args:
            features: [B, H].
        """
        return features, features[:, :0]


def make_memory(inputs: int, size: int) -> Memory | NoMemory:
    """Build the one that the settings ask for.

    Args:
        inputs: H.
        size: M.
    """
    return Memory(inputs, size) if size else NoMemory(inputs)
