"""An image encoder: `network_settings: {vis_encode_type: pooled}`."""

from torch import Tensor, nn

_FILTERS = 16


def build(shape: tuple[int, int, int], width: int) -> nn.Module:
    """Build a convolution and a pooling layer, using only operators that Unity imports.

    Args:
        shape: The image's channels, height and width.
        width: The number of output features.
    """
    channels, rows, columns = shape
    pooled = _FILTERS * (rows // 4) * (columns // 4)
    return nn.Sequential(
        nn.Conv2d(channels, _FILTERS, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(4),
        _Flatten(pooled),
        nn.Linear(pooled, width),
        nn.ReLU(),
    )


class _Flatten(nn.Module):
    """Replaces `nn.Flatten`, which exports an operator that no ML-Agents model uses."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps.reshape(-1, self._size)
