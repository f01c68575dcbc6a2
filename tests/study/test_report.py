import shutil
from collections import Counter

import numpy as np
import pytest
from support.builders import make_segmentation, write_slide
from support.documents import read_html_images, read_report_text
from support.study import paint_slide

from napari_srma import InputError, Study, refresh_study
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.core.errors import ResultExistsError
from napari_srma.core.quality import Quality
from napari_srma.study import report
from napari_srma.workflows.cohort.study_report import export_study_report

TUM, STR = 1, 2
CELL_MM2 = 0.016**2


@pytest.fixture
def study(tmp_path):
    """Slides a to d with 8, 16, 24 and 32 columns of tumour, of which d is flagged, and e."""
    study = Study(tmp_path / "Jane Doe")
    paths = [
        write_slide(tmp_path / "John Doe" / f"{name}.tiff", 100 + index)
        for index, name in enumerate("abcde")
    ]
    for index, row in enumerate(study.add_slides(paths)[:4]):
        values = np.full((24, 32), STR)
        values[:, : 8 * (index + 1)] = TUM
        quality = Quality(status="review", reasons=("It is blurred.",)) if index == 3 else Quality()
        study.save_map(row.slide_id, make_segmentation(values, 1, slide=row.name, quality=quality))
    return study


def format_tumour_row(*column_counts):
    quantiles = np.quantile(column_counts, (0, 0.25, 0.5, 0.75, 1)) * 24 * CELL_MM2
    cells = " ".join(f"{value:.2f}" for value in quantiles)
    return f"Tumour epithelium, mm² {len(column_counts)} {cells}"


def test_exports_list_every_slide_and_count_only_usable_ones(study, tmp_path, run_cli):
    note = "肿瘤出芽 <b>#x</b> $y$"
    study.set_note(study.list_rows()[0].slide_id, note)
    paths = tmp_path / "study.html", tmp_path / "study.pdf"
    assert run_cli("report", study.directory, "--out", paths[0], "--out", paths[1]).status == 0
    categories = Counter(row.columns["stroma_result"] for row in study.list_rows()[:3])
    for text in map(read_report_text, paths):
        for expected in (
            "3 of 5 slides counted: ",
            *(f"{count} {name}" for name, count in categories.items()),
            format_tumour_row(8, 16, 24),
            "d.tiff Flagged by the quality check It is blurred.",
            "e.tiff Not yet analysed",
            "research use only",
            note,
        ):
            assert expected in text
        assert "Doe" not in text
    thumbnails = [rgb for *_, rgb in read_html_images(paths[0])]
    assert len(thumbnails) == 5
    colours = np.array([item.colour for item in COLORECTAL_CLASSES])
    distances = np.linalg.norm(thumbnails[0][48, 132::4, None] - colours, axis=2)
    assert list(distances.argmin(axis=1)[[1, 6, 9, 30]] + 1) == [TUM, TUM, STR, STR]
    assert not (study.directory / "cohort-report.html").exists()


def test_report_follows_edits_and_redraws_only_the_edited_slide(study, monkeypatch):
    path = export_study_report(study.directory)
    first, second, *_ = study.list_rows()
    thumbnail_url = f".study/report/{first.slide_id}.jpg"
    assert f'src="{thumbnail_url}"' in path.read_text("utf-8")
    thumbnail = (study.directory / thumbnail_url).read_bytes()
    drawn_names, write_thumbnail = [], report._write_thumbnail

    def record_call(study, row, index):
        drawn_names.append(row.name)
        write_thumbnail(study, row, index)

    monkeypatch.setattr(report, "_write_thumbnail", record_call)
    paint_slide(study, first.slide_id, np.s_[:], TUM)
    refresh_study(study)
    assert drawn_names == ["a.tiff"]
    assert (study.directory / thumbnail_url).read_bytes() != thumbnail
    assert format_tumour_row(32, 16, 24) in read_report_text(path)
    study.set_review_status(second.slide_id, "excluded")
    refresh_study(study)
    assert format_tumour_row(32, 24) in read_report_text(path)
    path.unlink()
    study.set_note(first.slide_id, "A note")
    refresh_study(study)
    assert not path.exists()


def test_missing_slides_and_deleted_thumbnails_are_tolerated(study, tmp_path):
    export_study_report(study)
    for path in study.directory.glob(".study/*/*.jpg"):
        path.unlink()
    shutil.rmtree(tmp_path / "John Doe")
    path = export_study_report(study, tmp_path / "study.html")
    assert len(read_html_images(path)) == 4


def test_bad_input_changes_nothing(tmp_path):
    study = Study(tmp_path / "empty")
    own_path = study.directory / "cohort-report.html"
    own_path.write_text("My own report")
    refresh_study(study)
    with pytest.raises(ResultExistsError):
        export_study_report(study)
    assert own_path.read_text() == "My own report"
    with pytest.raises(InputError, match=r"Use \.pdf or \.html"):
        export_study_report(study, tmp_path / "study.docx")
    with pytest.raises(InputError, match="holds no study"):
        export_study_report(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()
    assert "0 of 0 slides" in read_report_text(export_study_report(study, tmp_path / "study.pdf"))
