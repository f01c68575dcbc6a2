"""The parameters of the measurement protocol. The defaults are the customary values."""

from pydantic import Field

from napari_srma.core.settings import Settings


class MeasureSettings(Settings):
    field_mm: float = Field(2, ge=0.2, le=10, description="The diameter of a field.")
    margin_um: float = Field(
        500, gt=0, le=5000, description="How far the margin reaches to each side of the front."
    )
    gap_um: float = Field(
        1000, ge=0, le=10_000, description="Tumour closer together than this shares one bed."
    )
    stroma_high: float = Field(0.5, gt=0, lt=1, description="Stroma-high is above this fraction.")
    least_counted: float = Field(
        0.5, gt=0, le=1, description="How much of a valid field must be tumour or stroma."
    )
    lymphocytes_are_stroma: bool = Field(
        False, description="Count lymphocyte-rich area as stroma. Otherwise it is left out."
    )
