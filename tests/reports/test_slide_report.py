import re
from dataclasses import replace
from datetime import date

import numpy as np
import pypdfium2
import pytest
from support.builders import TISSUE_RGB, make_segmentation, write_tiff
from support.documents import measure_scale_bar_px, read_html_images, read_report_text

from napari_srma import InputError, Study, export_measurement, measure, open_slide, save_result
from napari_srma.analysis.measurement.rulers import Ruler
from napari_srma.analysis.measurement.settings import MeasureSettings
from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.core.quality import Quality

TUM, STR, MUS = 1, 2, 7
MPP, PIXELS_PER_MM = 4, 300 / 25.4
MARKUP = '<script>"#panic() $x$ *b* @c \\ ]'


@pytest.fixture
def slide_path(tmp_path):
    """4.8 × 3.2 mm of one colour."""
    (tmp_path / "Jane Doe").mkdir()
    rgb = np.full((800, 1200, 3), TISSUE_RGB, np.uint8)
    return write_tiff(tmp_path / "Jane Doe/结肠.tiff", rgb, MPP)


@pytest.fixture
def result(slide_path):
    """Stripes of one part tumour to three parts stroma, beside muscle."""
    values = np.full((200, 300), MUS)
    values[:, :200] = np.where(np.arange(200) % 20 < 5, TUM, STR)
    classes = ClassSet((*COLORECTAL_CLASSES, *ClassSet.from_names(["<i>神经</i>"])))
    with open_slide(slide_path) as slide:
        record = {"slide": slide.name, "slide_id": slide.fingerprint, "quality": Quality()}
    return make_segmentation(values, MPP, classes, **record)


@pytest.mark.parametrize("suffix", [".html", ".pdf"])
def test_report_states_the_findings_and_keeps_users_text(result, slide_path, tmp_path, suffix):
    result.labels.values[0, 299] = len(result.labels.classes)
    ruler = Ruler(name="Profondeur d'invasion", start=(100, 100), end=(400, 500))
    measurement = measure(
        result, rulers=[ruler], reviewer="Рецензент 王", comment=f"肿瘤出芽\n{MARKUP}", gap_um=750
    )
    path = tmp_path / f"report{suffix}"
    with open_slide(slide_path) as slide:
        export_measurement(measurement, path, slide)
        export_measurement(measurement, path, slide)  # An equal file needs no `overwrite`.
    text = read_report_text(path)
    for expected in (
        "结肠.tiff",
        date.today().isoformat(),
        "Reviewer: Рецензент 王",
        f"Comment: 肿瘤出芽 {MARKUP}",
        "<i>神经</i>",
        "research use only",
        "Quality check: passed. Edited by hand: the map.",
        f"Stroma-high. Hotspot 1: {measurement.figures.stroma_share:.1%} stroma.",
        "R1: Profondeur d'invasion 2.00 mm",
        "less than 750 µm apart",
    ):
        assert expected in text
    assert not any(word in text for word in ("Doe", *MeasureSettings.model_fields))
    if suffix == ".html":
        assert not re.search('<script|<i>|src="(?!data:)', path.read_text("utf-8"))
    else:
        with pypdfium2.PdfDocument(path) as pdf:
            assert "Hotspot 1, 2 mm across" in pdf[0].get_textpage().get_text_range()
            widths_pt = [
                item.get_bounds()[2] - item.get_bounds()[0]
                for item in pdf[1].get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
            ]
        assert widths_pt[-1] / 72 * 25.4 == pytest.approx(42.5, abs=0.1)


def test_field_is_shown_plain_beside_its_map_and_scales_are_true(result, slide_path, tmp_path):
    with open_slide(slide_path) as slide:
        export_measurement(measure(result, field=(400, 400)), tmp_path / "report.html", slide)
    images = read_html_images(tmp_path / "report.html")
    (caption, _, plain), (_, _, mapped) = images[2:4]
    assert caption.startswith("Your field")
    centre = np.s_[300:600, 400:700]
    assert np.abs(plain[centre] - np.array(TISSUE_RGB)).max() <= 4
    assert np.abs(mapped[centre] - np.array(TISSUE_RGB)).max(axis=2).min() > 20
    line = np.flatnonzero(
        np.abs(plain[len(plain) // 2 - 24] - np.array(TISSUE_RGB)).max(axis=1) > 50
    )
    assert measure_scale_bar_px(plain) == pytest.approx(np.ptp(line) / 4, abs=3)  # 500 µm of 2 mm.
    caption, width_mm, dissection = images[-1]
    assert caption.startswith("True scale")
    assert dissection.shape[1] / width_mm == pytest.approx(PIXELS_PER_MM, rel=0.001)
    assert measure_scale_bar_px(dissection) == pytest.approx(10 * PIXELS_PER_MM, abs=1)


def test_flagged_slide_has_a_warning_and_no_category_or_dissection(result, tmp_path):
    quality = Quality(status="review", reasons=("It is blurred.",))
    result = replace(result, record=result.record.model_copy(update={"quality": quality}))
    export_measurement(measure(result), tmp_path / "flagged.html")
    text = read_report_text(tmp_path / "flagged.html")
    assert "NEEDS REVIEW. It is blurred." in text
    assert "Stroma-high." not in text
    assert "True scale" not in text
    export_measurement(measure(result.with_acceptance(True)), tmp_path / "accepted.html")
    text = read_report_text(tmp_path / "accepted.html")
    assert "accepted by the user. It is blurred." in text
    assert "Stroma-high." in text


@pytest.mark.parametrize(
    "values", [np.zeros((4, 4)), np.full((1, 400), TUM), np.full((400, 1), 10)]
)
def test_empty_and_thin_maps_have_reports(values, tmp_path):
    measurement = measure(make_segmentation(values, slide="x" * 250), comment="word " * 3000)
    export_measurement(measurement, tmp_path / "report.pdf")
    assert read_report_text(tmp_path / "report.pdf").count("word") == 3000


def test_another_slide_is_refused(result, marker_slide_path, run_cli, tmp_path):
    with open_slide(marker_slide_path) as slide, pytest.raises(InputError, match="another slide"):
        export_measurement(measure(result), tmp_path / "report.pdf", slide)
    assert not (tmp_path / "report.pdf").exists()
    save_result(result, tmp_path / "r")
    assert "another slide" in run_cli("measure", tmp_path / "r", "--slide", marker_slide_path).err
    assert "not X,Y" in run_cli("measure", tmp_path / "r", "--field", "3").err


def test_command_saves_remarks_and_finds_the_studys_slide(result, slide_path, run_cli, tmp_path):
    study = Study(tmp_path / "study")
    [row] = study.add_slides([slide_path])
    study.save_map(row.slide_id, result)
    run = run_cli(
        "measure", row.directory, "--reviewer", "Reviewer A", "--comment", "Deepest block"
    )
    assert run.out.splitlines()[0] in read_report_text(row.directory / "report.html")
    assert run_cli("measure", row.directory, "--reset").status == 0
    assert run_cli("measure", row.directory, "--out", tmp_path / "report.pdf").status == 0
    for path in row.directory / "report.html", tmp_path / "report.pdf":
        text = read_report_text(path)
        for expected in "Reviewer A", "Deepest block", "The same, with the tissue map":
            assert expected in text
