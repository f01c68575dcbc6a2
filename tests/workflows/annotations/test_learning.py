"""The wand and training, with the bundled model's features."""

from dataclasses import replace

import numpy as np
import pytest
from shapely import box
from support.annotated_slides import write_slide
from support.builders import make_marker_image

from napari_srma import Cancelled, InputError, Progress, Study, open_slide
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.io.annotations.drawn import Annotations
from napari_srma.io.annotations.outlines import Region
from napari_srma.models.review import Finding
from napari_srma.models.serialization import load_model
from napari_srma.study.ground_truth import save_annotation_change
from napari_srma.training.refit import classify_features, get_classifier_parameters
from napari_srma.workflows.annotations import fitting
from napari_srma.workflows.annotations.fitting import compute_label_dice
from napari_srma.workflows.annotations.train import train_on_annotations
from napari_srma.workflows.annotations.wand import grow_mask, grow_region

REGIONS = Region("Tumor", box(0, 0, 256, 480)), Region("Nerve", box(256, 0, 512, 480))


def make_study(directory, regions_by_slide):
    study = Study(directory / "study")
    for seed, regions in enumerate(regions_by_slide):
        [row] = study.add_slides([write_slide(directory, f"slide-{seed}", seed=seed)])
        with study.edit_slide(row.slide_id) as store:
            save_annotation_change(store.directory, Annotations(), Annotations(regions))
    return study


def test_wand_mask_stops_at_other_features_and_skips_disconnected_cells():
    features = np.eye(2)[np.tile([0, 0, 0, 1, 1, 1, 0], (4, 1))].transpose(2, 0, 1)
    assert grow_mask(features, (1, 1), 0.3).tolist() == [[True] * 6 + [False] * 8] * 8


def test_wand_needs_no_map(dark_model):
    slide = open_slide(make_marker_image(), 2)
    region = grow_region(slide, (400, 400), model=dark_model, radius_um=600)
    assert region.bounds == pytest.approx((320, 160, 480, 700), abs=24)
    with pytest.raises(InputError, match="outside the slide"):
        grow_region(slide, (-5, 0), model=dark_model, radius_um=700)


def test_label_dice_accepts_any_member_of_a_class_set():
    labels = np.array(["TUM", "TUM", "not TUM", "not TUM", ""])
    dice = compute_label_dice(
        labels, np.array([3, 1, 2, 1, 9]), np.array([0, 1, 5, 0, 0]), COLORECTAL_CLASSES
    )
    assert dice == pytest.approx({"TUM": 6 / 8, "not TUM": 4 / 6})
    labels[-1] = "STR"
    dice = compute_label_dice(labels, np.ones(5), np.array([0, 0, 0, 1, 1]), COLORECTAL_CLASSES)
    assert dice == pytest.approx({"TUM": 4 / 5, "STR": 1})


def test_training_scores_held_out_slides_and_keeps_other_classes(tmp_path, monkeypatch):
    study = make_study(tmp_path, [REGIONS] * 4)
    rows = study.list_rows()
    study.set_review_status(rows[2].slide_id, "excluded")
    rows[3].path.unlink()
    fitted_ids, fit_classifier = [], fitting._fit_classifier

    def record_fit(model, slides, classes):
        fitted_ids.append([slide.slide_id for slide in slides])
        return fit_classifier(model, slides, classes)

    monkeypatch.setattr(fitting, "_fit_classifier", record_fit)
    training = train_on_annotations(study.directory)
    first_id, second_id = (row.slide_id for row in rows[:2])
    assert fitted_ids == [[second_id], [first_id], [first_id, second_id]]
    assert training.notes[0].startswith("slide-3.tiff was left out")
    nerve_scores = training.scores["Nerve"]
    assert (nerve_scores.slide_count, nerve_scores.old_dice) == (2, 0)
    assert nerve_scores.new_dice > 0.8

    assert training.review.checked_tissue == ["held-out slides", "reference tissue"]
    assert "your nerve (Dice) rises from 0.00" in training.review.summary
    harmful = replace(training, review=training.review.with_harms(Finding(location="", text="Bad")))
    with pytest.raises(InputError, match=r"Do not keep the new model\. Bad"):
        harmful.save_model(tmp_path / "new.safetensors")
    assert [path.name for path in tmp_path.glob("new*")] == ["new.held-back.safetensors"]
    training.save_model(tmp_path / "new.safetensors")
    old, new = load_model("colorectal"), load_model(tmp_path / "new.safetensors")
    assert new.spec.classes.codes == [*COLORECTAL_CLASSES.codes, "Nerve"]
    features = old.atlas.vectors[:, -128:].astype(np.float32)
    features *= 12 / np.linalg.norm(features, axis=1, keepdims=True)
    old_classes, new_classes = (
        classify_features(get_classifier_parameters(model.network, 11), features)
        for model in (old, new)
    )
    assert np.mean(old_classes == new_classes) > 0.85
    assert new.spec.history[:-1] == old.spec.history
    assert "slide-0" not in new.spec.model_dump_json()
    retrained = train_on_annotations(study, model=tmp_path / "new.safetensors")
    assert retrained.scores == {}
    assert "trained on 2 of the slides" in retrained.notes[-1]


def test_invalid_or_cancelled_training_raises(tmp_path, dark_model):
    with pytest.raises(InputError, match="not a study"):
        train_on_annotations(tmp_path)
    study = make_study(tmp_path, [REGIONS[:1]])
    with pytest.raises(InputError, match="at least two classes; found 1"):
        train_on_annotations(study, model=dark_model)
    progress = Progress(lambda update: update.stage.endswith("tissue") and update.cancel())
    with pytest.raises(Cancelled):
        train_on_annotations(study, model=dark_model, progress=progress)
