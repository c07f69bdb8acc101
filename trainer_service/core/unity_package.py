"""The version of com.unity.ml-agents that a player was built with, and what depends on it."""

import re
from dataclasses import dataclass
from typing import Literal

ImageOrder = Literal["hwc", "chw"]
"""How the floats of an uncompressed image lie in Unity's message, whatever its shape says."""

InferenceEngine = Literal["barracuda", "sentis"]
"""What runs a model in Unity. Inference Engine is Sentis under a newer name."""

ENGINE_NAMES: dict[InferenceEngine, str] = {
    "barracuda": "Barracuda (com.unity.ml-agents 2.0 to 2.3)",
    "sentis": "Sentis or Inference Engine (com.unity.ml-agents 3.0 and later)",
}


@dataclass(frozen=True)
class UnityPackage:
    """A player's package, and how its images are read.

    Attributes:
        version: As the player reports it, such as `3.0.0-exp.1`. Empty if it is not known, or if
            the environment is not Unity.
        image_order_override: The `uncompressed_image_order` setting.
    """

    version: str = ""
    image_order_override: ImageOrder | None = None

    @property
    def native_image_order(self) -> ImageOrder:
        """The order in which the package's own sensors write an uncompressed image."""
        return "chw" if self._release >= (4, 0, 1) else "hwc"

    @property
    def image_order(self) -> ImageOrder:
        """The order in which uncompressed images are read."""
        return self.image_order_override or self.native_image_order

    @property
    def has_channels_first(self) -> bool:
        """Whether an image's shape starts with its channels, if its sensor does not say."""
        return self._release >= (3,)

    @property
    def engine(self) -> InferenceEngine:
        """The engine that comes with the package, or the newest if the version is not known."""
        return "barracuda" if () < self._release < (3,) else "sentis"

    @property
    def loads_our_models(self) -> bool:
        """Whether it accepts version 3 of the model format, which came with package 2.0."""
        return not () < self._release < (2,)

    def reorders_images_of(self, earlier: "UnityPackage") -> bool:
        """Say whether a policy that was trained with another now sees its pixels in a new order.

        Args:
            earlier: From a checkpoint. If its version is unknown, it is taken to be this one.
        """
        was_upgraded = (
            bool(earlier.version) and earlier.native_image_order != self.native_image_order
        )
        return earlier.image_order != self.image_order and not was_upgraded

    @property
    def _release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,9}", self.version.partition("-")[0])))
