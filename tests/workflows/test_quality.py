import csv
import json
from dataclasses import replace
from importlib import import_module

import cv2
import numpy as np
import pytest
import shapely
from support.builders import corrupt_tile, write_darkness_model, write_localiser, write_tiff
from support.tissue import DAB, HAEMATOXYLIN, apply_filter, make_section

from napari_srma import InputError, cam, load_result, open_slide, save_result, segment, teach
from napari_srma.core.classes import NOT_ANALYSED, ClassSet
from napari_srma.core.errors import UnsuitableSlideError
from napari_srma.core.progress import Progress
from napari_srma.core.quality import ArtefactKind
from napari_srma.inference.pipeline import prepare_slide
from napari_srma.inference.quality_check import screen_slide
from napari_srma.models.atlas import Atlas
from napari_srma.models.networks.patch_classifiers import SrmaNetwork
from napari_srma.models.serialization import load_model, save_model
from napari_srma.models.spec import SrmaSpec
from napari_srma.slides.resolution import Objective
from napari_srma.slides.slide import Slide
from napari_srma.workflows.accept import accept_result

MPP = 2
SECTION = make_section(768)
TISSUE_MM2 = (384 * MPP / 1000) ** 2
BLURRED = cv2.GaussianBlur(SECTION, (0, 0), 5 / MPP)
IMMUNOSTAIN = make_section(768, stains=(DAB, HAEMATOXYLIN))


@pytest.fixture(scope="module")
def stain_model(dark_model, tmp_path_factory):
    """Return a model that calls everything darker than glass tumour."""
    model, path = load_model(dark_model), tmp_path_factory.mktemp("model") / "stain.safetensors"
    save_model(model.spec.model_copy(update={"mean": (0.9, 0.9, 0.9)}), model.network, path)
    return path


def make_inked_section(section=SECTION):
    stroke = np.zeros((768, 768), bool)
    stroke[:, 320:400] = True
    return apply_filter(section, stroke, (230, 60, 70))


def write_model_with_atlas(path, stain_model, **fields):
    model = load_model(stain_model)
    atlas = Atlas(np.eye(256)[-2:], np.zeros(2, np.uint8), np.array([2.0]))
    save_model(model.spec, model.network, path, replace(atlas, **fields))
    return path


def test_clean_slide_is_ok(stain_model, tmp_path):
    result = segment(SECTION, tmp_path, mpp=MPP, model=stain_model)
    quality = json.loads((tmp_path / "summary.json").read_text("utf-8"))["quality"]
    assert (quality["status"], quality["reasons"], quality["artefact_mm2"]) == ("ok", [], {})
    assert result.artefacts is None
    assert not result.needs_acceptance


def test_stain_check_and_tissue_detection_share_one_read(monkeypatch):
    cell_sizes, read = [], Slide.read

    def record_read(slide, grid, *arguments):
        cell_sizes.append(grid.cell_um)
        return read(slide, grid, *arguments)

    monkeypatch.setattr(Slide, "read", record_read)
    with open_slide(SECTION, MPP) as slide:
        prepare_slide(screen_slide(slide, None, False).slide, slide.grid(12.8), None, Progress())
    assert cell_sizes == [6.4]


def test_cast_does_not_change_the_map(stain_model):
    expected = segment(SECTION, mpp=MPP, model=stain_model).labels.values
    result = segment((SECTION * (0.95, 0.7, 0.55)).astype("u1"), mpp=MPP, model=stain_model)
    assert (result.labels.values == expected).mean() > 0.99
    assert result.record.quality.status == "ok"
    assert "corrected" in result.record.quality.notes[0]


def test_immunostain_is_refused_unless_allowed(stain_model, run_cli, tmp_path):
    with pytest.raises(UnsuitableSlideError, match="immunostain"):
        cam(IMMUNOSTAIN, mpp=MPP, models=[stain_model])
    path = write_tiff(tmp_path / "a.tiff", IMMUNOSTAIN, MPP)
    arguments = "segment", path, "--out", tmp_path / "out", "--model", stain_model
    refused = run_cli(*arguments)
    assert refused.status == 2
    assert "immunostain" in refused.err
    assert "--allow-unsuitable" in refused.err
    allowed = run_cli(*arguments, "--allow-unsuitable")
    assert allowed.status == 0
    assert "needs review" in allowed.err
    assert load_result(tmp_path / "out/a").needs_acceptance


def test_faded_stain_needs_review(stain_model):
    rgb = make_section(768, stains=(HAEMATOXYLIN, HAEMATOXYLIN))
    [reason] = segment(rgb, mpp=MPP, model=stain_model).record.quality.reasons
    assert "almost no eosin" in reason


def test_dirt_on_glass_is_neither_tissue_nor_artefact(stain_model):
    rgb = SECTION.copy()
    rgb[:40] = np.linspace(60, 220, 40)[:, None, None]
    rgb[680:730, 60:110] = 50
    cv2.circle(rgb, (680, 680), 55, (120,) * 3, 10)
    result = segment(rgb, mpp=MPP, model=stain_model)
    assert result.artefacts is None
    assert result.labels.compute_tissue_mm2() == pytest.approx(TISSUE_MM2, rel=0.02)


def test_model_is_judged_by_its_own_training_data(stain_model, tmp_path):
    model = write_model_with_atlas(tmp_path / "a.safetensors", stain_model, he_fraction=np.zeros(1))
    assert segment(IMMUNOSTAIN, mpp=MPP, model=model).record.quality.status == "ok"
    model = write_model_with_atlas(tmp_path / "b.safetensors", stain_model, limit=np.array([0.1]))
    [reason] = segment(SECTION, mpp=MPP, model=model).record.quality.reasons
    assert "unlike the model's training data" in reason


def test_blurred_part_is_left_out_whatever_the_tiling(stain_model):
    rgb = np.vstack([SECTION[:448], BLURRED[448:]])
    result, tiled = (segment(rgb, mpp=MPP, model=stain_model, tile_px=px) for px in (3072, 128))
    assert result.record.quality.status == "ok"
    assert result.compute_artefact_mm2() == {"out_of_focus": pytest.approx(TISSUE_MM2 / 3, rel=0.3)}
    assert not result.artefacts[:54].any()
    assert np.array_equal(result.artefacts, tiled.artefacts)


def test_ink_is_left_out_until_it_is_painted_back_in(stain_model, tmp_path):
    result = segment(make_inked_section(), tmp_path, mpp=MPP, model=stain_model, keep_features=True)
    assert (result.artefacts[:, 40:50] == ArtefactKind.INK).all()
    assert not result.labels.values[:, 40:50].any()
    assert not result.is_edited
    mask = np.zeros(result.artefacts.shape, bool)
    mask[24:48] = True
    restored = result.restore_artefacts(mask)
    assert restored.labels.values[mask].all()
    assert restored.compute_artefact_mm2()["ink"] == pytest.approx(
        0.75 * result.compute_artefact_mm2()["ink"], rel=0.02
    )
    save_result(restored, tmp_path, overwrite=True)
    assert load_result(tmp_path).record.quality.artefact_mm2 == restored.compute_artefact_mm2()
    rerun = segment(make_inked_section(), tmp_path, mpp=MPP, model=stain_model, overwrite=True)
    for other in (load_result(tmp_path), rerun, teach(restored).result):
        assert np.array_equal(other.get_excluded_artefacts(), restored.get_excluded_artefacts())
    (tmp_path / "artefacts.ome.tif").unlink()
    with pytest.raises(InputError, match=r"artefacts\.ome\.tif"):
        load_result(tmp_path)


@pytest.mark.parametrize(
    ("file_mpp", "objective_mpp", "mpp", "expected"),
    [
        (2, None, 1.4, None),
        (2, None, 1, "the file gives 2"),
        (2, 1, None, "objective gives about 1"),
        (2, 1, 1, None),
    ],
)
def test_resolution_is_compared_with_metadata(
    stain_model, tmp_path, file_mpp, objective_mpp, mpp, expected
):
    with open_slide(write_tiff(tmp_path / "a.tiff", make_section(256), file_mpp)) as slide:
        if objective_mpp:
            slide.backend.objective = Objective(10, (objective_mpp, objective_mpp))
        reasons = segment(slide, mpp=mpp, model=stain_model).record.quality.reasons
    assert [expected in reason for reason in reasons] == ([True] if expected else [])


def test_unreadable_tile_needs_review(stain_model, tmp_path):
    path = write_tiff(tmp_path / "a.tiff", SECTION, MPP)
    corrupt_tile(path, 1)
    [reason] = segment(path, model=stain_model).record.quality.reasons
    assert "1 corrupt tile" in reason


def test_acceptance_reaches_the_table_and_survives_a_rerun(stain_model, run_cli, tmp_path):
    (tmp_path / "slides").mkdir()
    write_tiff(tmp_path / "slides/blurred.tiff", BLURRED, MPP)
    write_tiff(tmp_path / "slides/sharp.tiff", SECTION, MPP)
    out = tmp_path / "out"
    arguments = "segment", tmp_path / "slides", "--out", out, "--model", stain_model

    def read_column(name):
        with (out / "cohort.csv").open(encoding="utf-8-sig") as file:
            return [row[name].lower() for row in csv.DictReader(file)]

    assert run_cli(*arguments, "--measure").status == 0
    assert read_column("quality") == ["review", "ok"]
    assert "out of focus" in read_column("quality_reasons")[0]
    accept_result(out / "blurred")
    assert read_column("quality_accepted") == ["true", "false"]
    assert "needs review" not in run_cli(*arguments).err
    assert not load_result(out / "blurred").needs_acceptance
    accept_result(out / "blurred", accepted=False)
    assert load_result(out / "blurred").needs_acceptance


def make_section_with_gaps():
    """Return an inked section with 80 µm gaps, which tissue detection closes."""
    rgb = SECTION.copy()
    rgb[256:296] = rgb[448:488] = SECTION[0, 0]
    return make_inked_section(rgb)


@pytest.fixture(scope="module")
def localiser(tmp_path_factory):
    return write_localiser(tmp_path_factory.mktemp("model") / "p.safetensors", "pixelcam", mpp=3.2)


@pytest.fixture
def stain_model_as_default(stain_model, monkeypatch):
    for module in ("workflows.cam", "inference.glass"):
        monkeypatch.setattr(import_module(f"napari_srma.{module}"), "DEFAULT_MODEL", stain_model)


@pytest.mark.usefixtures("stain_model_as_default")
@pytest.mark.parametrize(("max_segmented_mm2", "tolerance"), [(30, 0), (0, 0.06)])
def test_heatmap_has_the_tissue_of_segment(
    stain_model, tmp_path, monkeypatch, max_segmented_mm2, tolerance
):
    cam_module = import_module("napari_srma.workflows.cam")
    monkeypatch.setattr(cam_module, "_MAX_SEGMENTED_MM2", max_segmented_mm2)
    rgb = make_section_with_gaps()
    [heatmap] = cam(rgb, mpp=MPP, models=[write_localiser(tmp_path / "p.safetensors", "pixelcam")])
    expected = segment(rgb, mpp=MPP, model=stain_model)
    assert heatmap.tissue_mm2 == pytest.approx(expected.labels.compute_tissue_mm2(), rel=tolerance)
    assert heatmap.record.quality.artefact_mm2 == expected.record.quality.artefact_mm2


def test_heatmap_follows_a_corrected_tissue_map(stain_model, localiser):
    rgb = make_inked_section()
    tissue_map = segment(rgb, mpp=MPP, model=stain_model).restore_artefacts()
    tissue_map.labels.values[:32] = NOT_ANALYSED
    [heatmap] = cam(rgb, mpp=MPP, models=[localiser], tissue_map=tissue_map)
    assert heatmap.tissue_mm2 == pytest.approx(tissue_map.labels.compute_tissue_mm2(), rel=0.02)
    assert not heatmap.region_mask[:20].any()
    with pytest.raises(InputError, match="another slide"):
        cam(SECTION, mpp=MPP, models=[localiser], tissue_map=tissue_map)


@pytest.mark.usefixtures("stain_model_as_default")
def test_partial_tissue_map_does_not_crop_a_heatmap(stain_model, localiser):
    tissue_map = segment(SECTION, mpp=MPP, model=stain_model, region=shapely.box(0, 0, 768, 384))
    [heatmap] = cam(SECTION, mpp=MPP, models=[localiser], tissue_map=tissue_map)
    assert heatmap.tissue_mm2 == pytest.approx(TISSUE_MM2, rel=0.02)


def test_cam_command_uses_the_saved_tissue_map(stain_model, localiser, run_cli, tmp_path):
    path = write_tiff(tmp_path / "a.tiff", SECTION, MPP)
    tissue_map = segment(path, model=stain_model)
    tissue_map.labels.values[:48] = tissue_map.labels.classes.get_label_value("BACK")
    save_result(tissue_map, tmp_path / "out/a")
    assert run_cli("cam", path, "--out", tmp_path / "out", "--model", localiser).status == 0
    labels = load_result(tmp_path / "out/a/heatmaps").labels
    assert labels.compute_tissue_mm2() == pytest.approx(TISSUE_MM2 / 2, rel=0.05)


@pytest.mark.usefixtures("stain_model_as_default")
def test_model_without_background_class_counts_no_glass(tmp_path):
    model = write_darkness_model(tmp_path / "a.safetensors", ("TUM", "STR"))
    labels = segment(SECTION, mpp=MPP, model=model).labels
    assert labels.compute_tissue_mm2() == pytest.approx(TISSUE_MM2, rel=0.02)


@pytest.mark.parametrize(("limit", "status"), [(2.0, "ok"), (1e-3, "review")])
def test_patch_classifier_is_judged_by_its_atlas(tmp_path, limit, status):
    classes = ClassSet.from_names(["TUM", "STR"])
    spec = SrmaSpec(classes=classes, mpp=MPP, patch_px=32, blocks=(1, 1, 1))
    network, path = SrmaNetwork(spec), tmp_path / "a.safetensors"
    vectors = np.eye(network.classifier.in_features)[:2]
    save_model(spec, network, path, Atlas(vectors, np.zeros(2, np.uint8), np.array([limit])))
    assert segment(SECTION, mpp=MPP, model=path, smooth=False).record.quality.status == status
