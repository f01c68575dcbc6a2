import json
import shutil

import numpy as np
import pytest
import torch
from support.builders import make_background, make_texture, save_images

from napari_srma import (
    Cancelled,
    InputError,
    LocaliserSettings,
    Progress,
    Source,
    train_localiser,
    validate,
)
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.models.serialization import load_model
from napari_srma.training import loop

LEFT_HALF_MASK = np.indices((64, 64))[1] < 32


@pytest.fixture
def train_directory(tmp_path):
    """Malignant images are textured on the left, and benign images are uniform."""
    root = tmp_path / "set/train"
    textured = [
        np.where(LEFT_HALF_MASK[..., None], make_texture(64, 64, seed), make_background(64, 64))
        for seed in range(3)
    ]
    save_images(root / "images/malignant", textured)
    save_images(root / "masks/malignant", [LEFT_HALF_MASK] * 3)
    save_images(
        root / "images/benign", [make_background(64, 64) - 20 * index for index in range(3)]
    )
    save_images(root / "masks/benign", [LEFT_HALF_MASK & False] * 3)
    return root


def make_settings(method, train_directory, preset="quick", **options):
    defaults = {"image_px": 64, "view_px": 64, "batch": 4, "steps": 2, "pretrained": ""}
    sources = [Source(folder=train_directory)]
    return LocaliserSettings.of(method, preset, sources=sources, device="cpu", **defaults | options)


@pytest.mark.parametrize("method", ["gradcampp", "pixelcam", "unet"])
def test_trained_model_localises_structure(method, train_directory, tmp_path):
    output_path = tmp_path / "m.safetensors"
    valid_directory = shutil.copytree(train_directory, tmp_path / "valid")
    shutil.rmtree(
        valid_directory / "masks/benign"
    )  # The protocol would normalise their empty CAMs.
    model = train_localiser(
        make_settings(method, train_directory, steps=40, valid=valid_directory), output_path
    )
    scores = validate(valid_directory, model=output_path)
    assert scores.pxap > 0.75
    assert scores.accuracy == (None if method == "unet" else 1)
    assert scores.pxap == pytest.approx(model.spec.history[-1]["kept"]["pxap"], abs=0.01)
    assert "paper's protocol" in scores.notes[1]
    assert str(tmp_path) not in model.spec.model_dump_json()
    assert {path.name for path in tmp_path.glob("m.*")} == {
        "m.safetensors",
        "m.safetensors.curve.png",
    }


@pytest.mark.parametrize("method", ["deepmil", "gradcampp", "tscam", "pixelcam"])
@pytest.mark.parametrize("views", ["crops", "mosaics", "paper"])
def test_weak_training_reads_no_mask(method, views, train_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(Patch, "read_mask", lambda _: pytest.fail("A mask was read."))
    model = train_localiser(
        make_settings(method, train_directory, views=views), tmp_path / "m.safetensors"
    )
    assert np.isfinite(model.spec.history[-1]["final_loss"])


def test_benign_remains_a_class_with_three_labels(train_directory, tmp_path):
    save_images(train_directory / "images/adenoma", [make_texture(64, 64)])
    output_path = tmp_path / "m.safetensors"
    train_localiser(make_settings("gradcampp", train_directory), output_path)
    expected = {"adenoma": ["adenoma"], "benign": ["benign"], "malignant": ["TUM"]}
    assert validate(train_directory, model=output_path).accepted == expected


def test_paper_preset_counts_epochs_and_boosts_last_stage(train_directory, tmp_path, monkeypatch):
    rates = []
    monkeypatch.setattr(
        torch.optim.SGD,
        "step",
        lambda self: rates.append([group["lr"] for group in self.param_groups]),
    )
    settings = make_settings(
        "deepmil", train_directory, "paper", backbone="resnet18", steps=None, epochs=4
    )
    train_localiser(settings, tmp_path / "m.safetensors")
    expected = [[rate, 10 * rate] for rate in (1e-3, 1e-4, 1e-5, 1e-6) for _ in range(2)]
    assert np.allclose(rates, expected)


def test_resumed_run_equals_uninterrupted_run(train_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    settings, output_path = (
        make_settings("pixelcam", train_directory, steps=5, valid=train_directory),
        tmp_path / "b.safetensors",
    )
    uninterrupted = train_localiser(settings, tmp_path / "a.safetensors")

    def cancel_main_stage(progress):
        has_teacher = any(tmp_path.glob("*.first.safetensors"))
        if has_teacher and (progress.stage, progress.completed) == ("Training", 3):
            progress.cancel()

    def record_step(progress):
        if progress.stage == "Training" and progress.completed > 0:
            steps.append(progress.completed)

    with pytest.raises(Cancelled):
        train_localiser(settings, output_path, progress=Progress(cancel_main_stage))
    steps = []
    assert (
        train_localiser(settings, output_path, progress=Progress(record_step)).sha256
        == uninterrupted.sha256
    )
    assert len(steps) == 1  # It stopped after step 4, and the teacher was not trained again.


def test_run_writes_one_model_per_selection_rule(train_directory, tmp_path):
    extra_paths = {rule: tmp_path / f"{rule}.safetensors" for rule in ("b-cl", "last")}
    settings = make_settings(
        "deepmil", train_directory, valid=train_directory, select="b-loc", steps=3
    )
    train_localiser(settings, tmp_path / "m.safetensors", also=extra_paths)
    entries = [load_model(path).spec.history[-1] for path in extra_paths.values()]
    assert [entry["settings"]["select"] for entry in entries] == ["b-cl", "last"]
    assert entries[1]["kept"]["step"] == 3


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("unet", {}, "has none"),
        ("deepmil", {"select": "b-cl"}, "needs a labelled directory"),
        ("deepmil", {"select": "b-loc", "valid": True}, "needs masks"),
        ("tscam", {"backbone": "resnet18"}, "takes a DeiT"),
        ("deepmil", {"pretrained": "colorectal"}, "no resnet18-short backbone"),
        ("gradcampp", {"learning_rate": 1e30, "steps": 9}, "diverged"),
    ],
)
def test_invalid_settings_are_rejected(method, options, message, train_directory, tmp_path):
    shutil.rmtree(train_directory / "masks")
    options = options | {"valid": train_directory if "valid" in options else None}
    with pytest.raises(InputError, match=message):
        train_localiser(
            make_settings(method, train_directory, **options), tmp_path / "m.safetensors"
        )
    assert not any(tmp_path.glob("*.safetensors"))


def test_command_finds_splits_and_records_resolution(run_cli, train_directory, tmp_path):
    shutil.copytree(train_directory, train_directory.parent / "valid")
    output_path = tmp_path / "m.safetensors"
    command = [
        "train",
        "deepmil",
        train_directory.parent,
        "--out",
        output_path,
        "--gated",
        "--pretrained",
        "",
    ]
    assert "pxap" in run_cli(*command, "--steps", 1, "--mpp", 7).out
    description = json.loads(run_cli("info", output_path, "--json").out)
    assert (description["gated"], description["mpp"], description["classes"]) == (
        True,
        2,
        ["TUM", "benign"],
    )
    assert run_cli(*command).status == 2


def test_command_names_valid_option_when_selection_needs_it(run_cli, train_directory, tmp_path):
    run = run_cli(
        "train",
        "deepmil",
        train_directory,
        "--out",
        tmp_path / "m.safetensors",
        "--select",
        "b-cl",
        "--pretrained",
        "",
    )
    assert (run.status, "--valid" in run.err) == (2, True)
