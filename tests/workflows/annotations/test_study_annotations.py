import json

import numpy as np
import pytest
from PIL import Image
from shapely import box
from support.builders import make_segmentation, make_texture, write_tiff
from support.study import read_table_rows

from napari_srma import InputError, Study, evaluate, open_slide, refresh_study
from napari_srma.io.annotations.drawn import Annotations, AnnotationScoring
from napari_srma.io.annotations.outlines import Region
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.study.ground_truth import load_annotations, save_annotation_change
from napari_srma.workflows.annotations.importing import (
    convert_to_regions,
    is_mask_of_slide,
    load_slide_annotations,
)
from napari_srma.workflows.cohort.ground_truth import SlideTruth
from napari_srma.workflows.settings import EvaluateSettings

TUMOUR, WALL = Region("Tumor", box(0, 0, 320, 320)), Region("Wall", box(320, 0, 640, 320))
EMPTY = Annotations()


@pytest.fixture
def slide(tmp_path):
    return open_slide(write_tiff(tmp_path / "slide.tiff", make_texture(320, 640), 0.5))


@pytest.fixture
def result(slide):
    return make_segmentation(np.tile([1] * 8 + [2] * 12, (10, 1)), slide_id=slide.fingerprint)


@pytest.fixture
def study(tmp_path, slide, result):
    study = Study(tmp_path / "study")
    study.add_slides([tmp_path / "slide.tiff"])
    with study.edit_slide(slide.fingerprint) as store:
        store.save_map(result, slide)
    return study


def save_change(study, before, after):
    with study.edit_slide(study.list_slide_ids()[0]) as store:
        save_annotation_change(store.directory, before, after)


def test_pooled_scores_follow_the_annotations(study, tmp_path, run_cli):
    annotations = Annotations((TUMOUR, WALL), AnnotationScoring(matches={"Wall": "STR"}))
    save_change(study, EMPTY, annotations)
    assert refresh_study(study)["accuracy"] == pytest.approx(0.9)
    [row], path = study.list_rows(), tmp_path / "drawn.geojson"
    assert not run_cli("export", row.directory, "--annotations", "--out", path).status
    assert read_ground_truth(path).names == ["Tumor", "Wall"]

    save_change(study, annotations, EMPTY)
    assert refresh_study(study) is None
    assert not read_table_rows(study.directory)["slide"].get("not_scored")
    study.restore_history(row.slide_id, study.list_history(row.slide_id)[0].entry_id)
    assert refresh_study(study)["accuracy"] == pytest.approx(0.9)


def test_two_editors_keep_each_others_changes(study):
    base, mucin = Annotations((TUMOUR,)), Region("Mucin", box(1.01, 2.03, 9.07, 9.09))
    save_change(study, EMPTY, base)
    save_change(study, base, Annotations((WALL,)))
    save_change(study, base, Annotations((TUMOUR, mucin)))
    assert set(load_annotations(study.list_rows()[0].directory).regions) == {WALL, mucin}


def test_damaged_annotations_are_reported_and_not_replaced(study):
    path = study.list_rows()[0].directory / "drawn-truth.json"
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="damaged"):
        save_change(study, EMPTY, Annotations((TUMOUR,)))
    refresh_study(study)
    assert "damaged" in study.list_rows()[0].columns["not_scored"]
    assert json.loads(path.read_text()) == {"format_version": 2}


@pytest.mark.parametrize("shape", [(10, 20), (70, 140), (320, 640)])
def test_imported_mask_gives_the_scores_of_its_file(study, slide, result, tmp_path, shape):
    path = tmp_path / "mask.png"
    values = np.random.default_rng(0).random((7, 9)) < 0.5
    Image.fromarray(values).resize(shape[::-1]).convert("L").save(path)
    assert is_mask_of_slide(path, slide)
    assert not is_mask_of_slide(tmp_path / "slide.tiff", slide)
    imported = convert_to_regions(read_ground_truth(path), slide, map_grid=result.labels.grid)
    actual, expected = (
        evaluate(result, truth).pooled_scores.confusion.as_dict()
        for truth in (Annotations(imported.regions).to_outlines(), path)
    )
    assert actual == expected


def test_cohort_truth_file_applies_until_annotations_are_saved(study, slide, tmp_path):
    path = tmp_path / "slide.geojson"
    path.write_text(json.dumps({"geometry": TUMOUR.geometry.__geo_interface__}))
    settings = EvaluateSettings(matches={"Unclassified": "TUM"})
    study.set_truth_sources({slide.fingerprint: SlideTruth((path,), False, settings).to_json()})
    saved, effective = load_slide_annotations(study, slide.fingerprint, slide)
    assert (saved, effective.names) == (EMPTY, ["Unclassified"])
    assert refresh_study(study)["accuracy"] == pytest.approx(0.8)
    stroma = Region("Stroma", WALL.geometry)
    save_change(study, saved, Annotations((*effective.regions, stroma), effective.scoring))
    assert refresh_study(study)["accuracy"] == pytest.approx(0.9)
    assert "slide.geojson is not used" in study.list_rows()[0].columns["truth_notes"]
