"""The `limits` of a behaviour. `docs/how-to/shaping.md` explains them."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from trainer_service.config.base import SettingError, Settings
from trainer_service.config.parameters import check_parameter
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.limits import Limit


class LimitSettings(Settings):
    """The bounds of one of the scene's stats, and the parameter that is steered to meet them."""

    min: float | None = None
    max: float | None = None
    by: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_bare_number(cls, data: Any) -> Any:
        if isinstance(data, int | float):
            raise ValueError(f"write {{max: {data}}} or {{min: {data}}}")
        return data

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.by is not None:
            try:
                check_parameter(self.by, 0)
            except CorralError as error:
                raise SettingError(str(error).rstrip("."), "by") from None
        if self.min is None and self.max is None:
            raise ValueError("a limit needs `min` or `max`")
        if self.min is not None and self.max is not None:
            if self.min > self.max:
                raise SettingError(f"it is above the max of {self.max:g}", "min")
            if self.by:
                raise SettingError("a parameter pushes one way, so give `min` or `max`", "by")
        return self


def read_limits(section: Mapping[str, Any]) -> list[Limit]:
    """Convert a `limits` section, as settings or as the plain data that a checkpoint stores."""
    return [Limit(stat, **dict(bounds)) for stat, bounds in section.items()]
