import json

import numpy as np
import pytest
import torch
from support.annotated_slides import BOTTOM_REGIONS, TOP_REGIONS, write_annotations, write_slide
from support.builders import make_background, make_texture, save_images

from napari_srma import (
    Cancelled,
    InputError,
    Progress,
    Source,
    TrainSettings,
    train_supervised,
    validate,
)
from napari_srma.models.serialization import load_model
from napari_srma.training import loop
from napari_srma.training.losses import compute_label_set_loss
from napari_srma.training.supervised.method import compute_self_training_loss


@pytest.fixture
def patches(tmp_path):
    save_images(tmp_path / "patches/01_TUMOR", [make_texture(64, 64, seed) for seed in range(4)])
    save_images(tmp_path / "patches/empty", [make_background(64, 64)] * 4)
    (tmp_path / "patches/empty/._0.png").write_text("litter")
    return tmp_path / "patches"


def make_settings(directory, **options):
    small = {"blocks": (1, 1, 1), "mosaic_px": 64, "batch": 4, "pretrained": "", "device": "cpu"}
    return TrainSettings(sources=[Source(folder=directory, mpp=2)], **small | options)


def test_set_loss_matches_its_formula():
    logits = torch.tensor([[1.0, 0, 3], [2, 1, 0], [0.5, 4, 1]])
    allowed = torch.tensor([[True, False, True], [True, False, True], [False, True, True]])
    probabilities = logits.softmax(0).numpy()
    losses = -np.log([probabilities[0, 0] + probabilities[1, 0], probabilities[2, 1]])
    expected = np.mean(0.97 * losses - 0.03 * np.log(probabilities[:, :2]).mean(0))
    assert compute_label_set_loss(
        logits[None, :, None], allowed[None, :, None]
    ).item() == pytest.approx(expected)


def test_self_training_loss_holds_the_teacher_to_the_label_set():
    logits = torch.tensor([[1.0, 0, 3], [2, 1, 0], [0.5, 4, 1]])
    allowed = torch.tensor([[False, True, True], [True, False, True], [True, False, True]])
    targets = torch.tensor([[0.7, 0.1, 0], [0.2, 0.8, 0], [0.1, 0.1, 0]])
    log_probabilities = logits.log_softmax(0).numpy()[:, 0]
    expected = -0.97 * log_probabilities @ [0, 0.8, 0.2] - 0.03 * log_probabilities.mean()
    inputs = (planes[None, :, None] for planes in (logits, allowed, targets))
    assert compute_self_training_loss(*inputs).item() == pytest.approx(expected)


def test_two_annotated_slides_get_a_held_out_region_right(run_cli, tmp_path):
    for seed in range(2):
        write_slide(tmp_path / "slides", f"patient{seed}", TOP_REGIONS, seed=seed)
    write_slide(tmp_path / "test", "unseen", BOTTOM_REGIONS, seed=2)
    write_slide(tmp_path / "test", "wrongly declared", seed=3)
    path = tmp_path / "model/m.safetensors"
    model = train_supervised(make_settings(tmp_path / "slides", steps=60), path)
    assert sorted(model.spec.classes.codes) == ["STR", "TUM"]
    assert list(path.parent.iterdir()) == [path]
    result = run_cli("validate", path, tmp_path / "test", "--free-of", "TUM=wrong*", "--json")
    scores = json.loads(result.out)
    assert (scores["images"], scores["accuracy"] > 0.98) == (2, True)
    false_tumour = scores["slides"]["per_slide"]["wrongly declared.tiff"]["false_TUM"]
    assert false_tumour == pytest.approx(0.48, abs=0.05)


def test_command_trains_on_slides_with_patches_and_scores_held_out_slides(
    run_cli, patches, tmp_path
):
    for seed in range(3):
        write_slide(tmp_path / "slides", f"patient{seed}", TOP_REGIONS, seed=seed)
    write_slide(tmp_path / "slides", "patient-colitis", seed=3)
    write_slide(tmp_path / "slides", "patient-other", seed=4)
    path = tmp_path / "m.safetensors"
    options = ["--mpp", 2, "--steps", 1, "--pretrained", "", "--valid-fraction", 0.4]
    options += ["--free-of", "TUM=*colitis", "--out", path]
    result = run_cli("train", "supervised", tmp_path / "slides", patches, *options)
    assert (result.status, "held-out slides" in result.out) == (0, True)
    assert "patient-other.tiff has no annotation file" in result.err
    spec = load_model(path).spec
    assert sorted(spec.classes.codes) == ["BACK", "STR", "TUM"]
    assert spec.history[-1]["validation"]["slides"] == 1
    assert "patient" not in spec.model_dump_json()
    scores = validate([tmp_path / "slides", patches], model=path, mpp=2)
    assert (scores.images, scores.slides.slides) == (8, 3)


def test_training_learns_and_keeps_paths_private(patches, tmp_path):
    model = train_supervised(make_settings(patches, steps=50), tmp_path / "m.safetensors")
    assert model.spec.classes.codes == ["TUM", "BACK"]
    assert validate(patches, model=tmp_path / "m.safetensors", mpp=2).accuracy == 1
    assert str(tmp_path) not in model.spec.model_dump_json()


def test_classes_that_no_label_separates_are_merged_and_can_be_continued(patches, tmp_path):
    save_images(patches / "02_STROMA", [make_texture(64, 64, seed) for seed in range(4, 8)])
    first_path = tmp_path / "first.safetensors"
    first = train_supervised(make_settings(patches, steps=1), first_path)
    assert first.spec.classes.codes == ["TUM", "STR+MUS", "BACK"]
    settings = make_settings(patches, steps=1, pretrained=str(first_path))
    continued = train_supervised(settings, tmp_path / "second.safetensors")
    assert continued.spec.classes == first.spec.classes


def test_a_model_can_be_continued_at_another_resolution(patches, tmp_path):
    first = train_supervised(make_settings(patches, steps=2), tmp_path / "a.safetensors")
    continued = make_settings(patches, steps=1, model_mpp=1.0, learning_rate=1e-9, seed=1)
    continued = continued.with_options(pretrained=str(tmp_path / "a.safetensors"))
    second = train_supervised(continued, tmp_path / "b.safetensors")
    assert torch.allclose(second.network.conv1.weight, first.network.conv1.weight, atol=1e-6)
    assert (len(second.spec.history), second.spec.patch_px) == (2, 112)
    with pytest.raises(InputError, match="its classes"):
        train_supervised(
            continued.with_options(classes=("BACK", "TUM")), tmp_path / "c.safetensors"
        )


@pytest.mark.parametrize(
    ("stop_step", "remaining_steps"), [(1, 4), (3, 3)], ids=["within_round", "between_rounds"]
)
def test_resumed_run_equals_an_uninterrupted_one(
    patches, tmp_path, monkeypatch, stop_step, remaining_steps
):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    write_slide(patches, "patient", TOP_REGIONS)
    settings = make_settings(patches, steps=6, round_steps=3, pool_tiles=8, self_training=1)
    output_path = tmp_path / "b.safetensors"
    uninterrupted = train_supervised(settings, tmp_path / "a.safetensors")

    def cancel_at_stop_step(progress):
        if progress.stage == "Training" and progress.completed == stop_step:
            progress.cancel()

    with pytest.raises(Cancelled):
        train_supervised(settings, output_path, progress=Progress(cancel_at_stop_step))
    with pytest.raises(InputError, match="these settings"):
        train_supervised(settings.with_options(seed=1), output_path)
    write_annotations(patches / "patient.geojson", TOP_REGIONS[::-1])
    with pytest.raises(InputError, match="this data"):
        train_supervised(settings, output_path)
    write_annotations(patches / "patient.geojson", TOP_REGIONS)
    totals = {}
    resuming = Progress(lambda progress: totals.setdefault(progress.stage, progress.total))
    assert train_supervised(settings, output_path, progress=resuming).sha256 == uninterrupted.sha256
    assert totals["Training"] == remaining_steps


def test_training_from_the_command_line_never_replaces_a_model(run_cli, patches, tmp_path):
    command = ["train", "supervised", patches, "--out", tmp_path / "m.safetensors"]
    first = run_cli(*command, "--steps", 1, "--pretrained", "")
    assert (first.status, "resized" in first.err) == (0, True)
    assert run_cli(*command).status == 2


def test_validate_accepts_any_member_of_a_set(run_cli, tmp_path, dark_model):
    save_images(tmp_path / "set/malignant", [make_texture(64, 64)] * 2 + [make_background(64, 64)])
    save_images(tmp_path / "set/benign", [make_background(64, 64)])
    scores = json.loads(run_cli("validate", dark_model, tmp_path / "set", "--json").out)
    assert scores["confusion"] == {"benign": {"BACK": 1}, "malignant": {"TUM": 2, "BACK": 1}}
    assert (scores["accuracy"], scores["balanced_accuracy"]) == pytest.approx((3 / 4, 5 / 6))
    assert scores["weighted_f1"] == pytest.approx(0.75 * 0.8 + 0.25 * 2 / 3)
    assert "resized" in scores["notes"][0]
