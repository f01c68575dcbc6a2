import pytest

from napari_srma import measure, open_slide, segment
from napari_srma.sample import SAMPLE_PATH


def test_sample_shows_carcinoma_stroma_mucosa_and_a_valid_field():
    with open_slide(SAMPLE_PATH) as slide:
        assert (slide.size, slide.mpp) == ((3072, 2304), pytest.approx(1))
        result = segment(slide)
    fractions = result.labels.compute_tissue_fractions()
    assert min(fractions[code] for code in ("TUM", "STR", "NORM")) > 0.08
    assert result.record.quality.status == "ok"
    assert measure(result).figures.stroma_category == "stroma-high"


def test_sample_is_small_and_has_its_licence():
    assert SAMPLE_PATH.stat().st_size <= 1_500_000
    licence = SAMPLE_PATH.with_name("LICENSE.txt").read_text("utf-8")
    assert SAMPLE_PATH.name in licence
    assert "Copyright (c) 2022 Pathology Atlas" in licence
