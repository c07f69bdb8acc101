"""The version of com.unity.ml-agents that a player was built with, and what depends on it."""

import re
from dataclasses import dataclass
from typing import Literal

ImageOrder = Literal["hwc", "chw"]
"""The memory layout of an uncompressed image in Unity's message, whatever its declared shape."""

InferenceEngine = Literal["barracuda", "sentis"]
"""The library that runs a model in Unity. Inference Engine is Sentis under a newer name."""

ENGINE_NAMES: dict[InferenceEngine, str] = {
    "barracuda": "Barracuda (com.unity.ml-agents 2.0 to 2.3)",
    "sentis": "Sentis or Inference Engine (com.unity.ml-agents 3.0 and later)",
}


@dataclass(frozen=True)
class UnityPackage:
    """A player's package version, and the image layout and inference engine that it implies.

    Attributes:
        version: As the player reports it, such as `3.0.0-exp.1`. Empty if the version is unknown or
            the environment is not Unity.
        image_order_override: The `uncompressed_image_order` setting.
    """

    version: str = ""
    image_order_override: ImageOrder | None = None

    @property
    def native_image_order(self) -> ImageOrder:
        """The order in which the package's own sensors write an uncompressed image."""
        return "chw" if self._version_tuple >= (4, 0, 1) else "hwc"

    @property
    def image_order(self) -> ImageOrder:
        """The order in which uncompressed images are read."""
        return self.image_order_override or self.native_image_order

    @property
    def has_channels_first(self) -> bool:
        """Whether an image's shape is channels first when the sensor does not specify."""
        return self._version_tuple >= (3,)

    @property
    def engine(self) -> InferenceEngine:
        """The engine that comes with the package, or the newest if the version is not known."""
        return "barracuda" if self._is_known_to_be_before(3) else "sentis"

    @property
    def supports_model_format(self) -> bool:
        """Whether the package accepts version 3 of the model format, as 2.0 and later do."""
        return not self._is_known_to_be_before(2)

    def reorders_images_of(self, earlier: "UnityPackage") -> bool:
        """Return whether a policy trained with the package `earlier` now gets reordered pixels.

        If the version of `earlier` is unknown, it is assumed to be this package's version.
        """
        was_upgraded = (
            bool(earlier.version) and earlier.native_image_order != self.native_image_order
        )
        return earlier.image_order != self.image_order and not was_upgraded

    def _is_known_to_be_before(self, major: int) -> bool:
        version = self._version_tuple
        return len(version) > 0 and version[0] < major

    @property
    def _version_tuple(self) -> tuple[int, ...]:
        """The version's numbers, without a suffix such as `-exp.1`. Empty if it is unknown."""
        release = self.version.partition("-")[0]
        return tuple(int(number) for number in re.findall(r"\d{1,9}", release))
