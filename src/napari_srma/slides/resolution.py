"""A slide's pixel size and the source of that value. It is never estimated."""

import math
from dataclasses import dataclass

from napari_srma.core.errors import InputError

MIN_MPP = 0.01
MAX_MPP = 100.0
# Print settings are stored in the same tags: 72 dpi reads as 353 µm/px, and 2400 dpi as 10.6.
_MAX_MPP_FROM_DENSITY = 10.0
_ASPECT_TOLERANCE = 0.02
_MAX_ASPECT_RATIO = 8

MICRONS_PER_UNIT = {
    "nm": 1e-3, "nanometer": 1e-3,
    "µm": 1.0, "μm": 1.0, "um": 1.0, "\\u00B5m": 1.0, "micron": 1.0, "micrometer": 1.0,
    "mm": 1e3, "millimeter": 1e3,
    "cm": 1e4, "centimeter": 1e4,
    "m": 1e6, "meter": 1e6,
    "inch": 25400.0,
}  # fmt: skip


@dataclass(frozen=True)
class Objective:
    """The objective that a file names, which is independent evidence of its resolution."""

    power: float
    mpp_range: tuple[float, float]
    """The lowest and highest µm/px that such a scanner gives at `power`."""

    @classmethod
    def from_metadata(cls, power: object, *, is_nominal: bool) -> "Objective | None":
        """Parse `power`. `is_nominal` says that the vendor's 20× always means about 0.5 µm/px.

        Elsewhere the camera decides: Zeiss and 3DHISTECH scanners give 0.22 to 0.25 at 20×.
        """
        try:
            value = float(str(power).replace(",", "."))
        except ValueError:
            return None
        if not 1 <= value <= 200:
            return None
        return cls(value, (10 / value, 10 / value) if is_nominal else (4.4 / value, 11 / value))


@dataclass(frozen=True)
class Resolution:
    """`mpp` is µm per full-resolution pixel, or None if unknown."""

    mpp: float | None = None
    source: str = "the file gives none"
    """The source of `mpp`, or the reason why it is None."""
    pixel_scale: tuple[float, float] = (1.0, 1.0)
    """A stored pixel's (width, height) in units of `mpp`, which is its shorter side."""

    @property
    def is_rejected(self) -> bool:
        """Whether the file states a value that is not plausible."""
        return self.mpp is None and self != Resolution()

    @classmethod
    def from_metadata(
        cls, x: float | str | None, y: float | str | None, source: str, max_mpp: float = MAX_MPP
    ) -> "Resolution":
        """Parse a pixel's width `x` and height `y` in µm. Implausible values give `mpp=None`."""
        try:
            x, y = float(x or "nan"), float(y or x or "nan")
        except ValueError:
            return cls(None, f"the value in the {source} is not a number")
        if math.isnan(x):
            return cls()
        if not MIN_MPP <= x <= max_mpp:
            return cls(None, f"{x:.4g} µm/px from the {source} is not plausible")
        if math.isclose(x, y, rel_tol=_ASPECT_TOLERANCE):
            return cls(x if x == y else math.sqrt(x * y), source)
        if not 1 / _MAX_ASPECT_RATIO <= y / x <= _MAX_ASPECT_RATIO:
            return cls(None, f"pixels of {x:.4g} × {y:.4g} µm in the {source} are not plausible")
        mpp = min(x, y)
        return cls(mpp, source, (x / mpp, y / mpp))

    @classmethod
    def from_density(cls, x: float, y: float, unit: str, source: str) -> "Resolution":
        """Convert densities `x` and `y` in pixels per `unit`."""
        if not (x and y and unit in MICRONS_PER_UNIT):
            return cls()
        return cls.from_metadata(
            MICRONS_PER_UNIT[unit] / x, MICRONS_PER_UNIT[unit] / y, source, _MAX_MPP_FROM_DENSITY
        )

    @classmethod
    def from_override(cls, mpp: float) -> "Resolution":
        """Use the user's `mpp`. Raises `InputError` outside `MIN_MPP` to `MAX_MPP`."""
        if not MIN_MPP <= mpp <= MAX_MPP:
            raise InputError(
                f"{mpp:g} µm/px is not a plausible resolution. "
                "A 20× scan has about 0.5 µm/px and a 40× scan about 0.25."
            )
        return cls(mpp, "set by you")
