"""An image encoder: `network_settings: {vis_encode_type: pooled}`."""

from torch import Tensor, nn

_FILTERS = 16


def build(shape: tuple[int, int, int], width: int) -> nn.Module:
    """Make one convolution and a pooling, of operators that Unity imports.

    Args:
        shape: The image's channels, height and width.
        width: How many features to give.
    """
    channels, rows, columns = shape
    pooled = _FILTERS * (rows // 4) * (columns // 4)
    return nn.Sequential(
        nn.Conv2d(channels, _FILTERS, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(4),
        _Rows(pooled),
        nn.Linear(pooled, width),
        nn.ReLU(),
    )


class _Rows(nn.Module):
    """`nn.Flatten` would become an operator that no model of ML-Agents has."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def forward(self, maps: Tensor) -> Tensor:
        return maps.reshape(-1, self._size)
