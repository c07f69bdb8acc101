"""Adam, which trains every learned part."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from trainer_service.compute.capture.fused_adam import fused_adam_step


class Adam:
    """torch's Adam with its default settings, over one flat tensor of parameters.

    Small networks spend their time in dispatch, so one fused call for all parameters is faster than
    one for each. Making a `torch.optim.Adam` would also import the compiler, which takes seconds.
    """

    def __init__(
        self, named_parameters: Iterable[tuple[str, nn.Parameter]], *, allows_unused: bool = False
    ) -> None:
        """Turn the parameters, already on their final device, into views of one flat tensor.

        Parameters that are contiguous in another Adam's flat tensor stay there, so that two Adams
        can train one network. Unless `allows_unused`, each loss must depend on every parameter.
        """
        self._parameters = dict(named_parameters)
        self._allows_unused = allows_unused
        self._flat = flatten_parameters(self._parameters.values())
        self._exp_avg = torch.zeros_like(self._flat)
        self._exp_avg_sq = torch.zeros_like(self._flat)
        self._step = self._flat.new_zeros(())

    def minimize(self, loss: Tensor, learning_rate: Tensor) -> Tensor:
        """Take one step, and return a flat vector whose length is the gradient's."""
        gradients = torch.autograd.grad(
            loss, list(self._parameters.values()), materialize_grads=self._allows_unused
        )
        self._step.add_(1)
        return self._apply(dict(zip(self._parameters, gradients, strict=True)), learning_rate)

    def begin_update(self) -> None:
        """Do the work that cannot be part of a captured step. Plain Adam has none."""

    def state(self) -> Mapping[str, Tensor]:
        """Return views of the moments by parameter name, and of the step count."""
        moments = {"exp_avg": self._exp_avg, "exp_avg_sq": self._exp_avg_sq}
        return {"step": self._step} | {
            f"{moment}.{name}": view
            for moment, flat in moments.items()
            for name, view in self._split(flat).items()
        }

    def _apply(self, gradients: Mapping[str, Tensor], learning_rate: Tensor) -> Tensor:
        gradient = torch.cat([gradient.flatten() for gradient in gradients.values()])
        fused_adam_step(
            self._flat, gradient, self._exp_avg, self._exp_avg_sq, self._step, learning_rate
        )
        return gradient

    def _split(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([parameter.numel() for parameter in self._parameters.values()])
        return {
            name: piece.view(parameter.shape)
            for (name, parameter), piece in zip(self._parameters.items(), pieces, strict=True)
        }


def flatten_parameters(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Return a flat tensor of which the parameters are views, moving them only if necessary."""
    listed = list(parameters)
    tensors = [each.detach() for each in listed]
    sizes = [each.numel() for each in listed]
    if all(
        first.untyped_storage() is second.untyped_storage()
        and first.storage_offset() + first.numel() == second.storage_offset()
        for first, second in pairwise(tensors)
    ):
        return tensors[0].as_strided([sum(sizes)], [1])
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    for parameter, piece in zip(listed, flat.split(sizes), strict=True):
        parameter.data = piece.view(parameter.shape)
    return flat
