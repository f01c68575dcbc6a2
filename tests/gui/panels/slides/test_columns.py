from types import SimpleNamespace

import pytest

from napari_srma.gui.panels.slides.columns import SLIDE, TUMOUR, ListedSlide, sort_slides


@pytest.mark.parametrize(
    ("column", "is_descending", "expected"),
    [
        (SLIDE, False, ["Case 1", "case 2", "case 10"]),
        (TUMOUR, False, ["case 10", "case 2", "Case 1"]),
        (TUMOUR, True, ["case 2", "case 10", "Case 1"]),
    ],
)
def test_numbers_sort_by_value_and_empty_cells_last(column, is_descending, expected):
    areas = {"case 10": 0.0, "Case 1": None, "case 2": 11.0}
    slides = [
        ListedSlide(SimpleNamespace(name=name, tumour_mm2=area), is_missing=False)
        for name, area in areas.items()
    ]
    ordered = sort_slides(slides, column, is_descending=is_descending)
    assert [slide.row.name for slide in ordered] == expected
