"""The base class of every workflow's settings."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from napari_srma.core.errors import InputError

DEFAULT_THRESHOLD = 0.5
"""The heatmap value, from 0 to 1, at or above which tissue is marked."""
PrecisionSetting = Literal["auto", "float"]


class Settings(BaseModel):
    """Frozen options with defaults, bounds and help texts. Invalid values raise `InputError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True
    )

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = ".".join(map(str, first_error["loc"]))
            raise InputError(f"The setting '{name}' is not valid: {first_error['msg']}.") from error

    def with_options(self, **options: Any) -> Self:
        return type(self)(**{**dict(self), **options})

    @classmethod
    def get_help(cls, name: str) -> str:
        return cls.model_fields[name].description or ""
