"""Straight lines that the user draws to measure a distance."""

import math

from pydantic import BaseModel, FiniteFloat


class Ruler(BaseModel, frozen=True):
    """A named line. `start` and `end` are (x, y) in full-resolution slide pixels."""

    name: str
    start: tuple[FiniteFloat, FiniteFloat]
    end: tuple[FiniteFloat, FiniteFloat]

    @property
    def length_px(self) -> float:
        return math.dist(self.start, self.end)


class MeasuredRuler(Ruler, frozen=True):
    length_um: float


def measure_ruler(ruler: Ruler, mpp: float) -> MeasuredRuler:
    return MeasuredRuler(
        name=ruler.name, start=ruler.start, end=ruler.end, length_um=ruler.length_px * mpp
    )
