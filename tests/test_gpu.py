"""Every method once on a CUDA GPU. Imports no Qt, since GPU machines may lack it.

Set NAPARI_SRMA_TEST_DEVICE=cpu to check the assertions without a GPU.
"""

import os
from typing import get_args

import numpy as np
import pytest
import torch
from support.builders import (
    make_background,
    make_stripes,
    make_texture,
    make_tinted_texture,
    paint_labels,
    save_images,
    write_tiff,
)
from support.external_models import write_timm_directory
from support.settings import TINY_SRMA_OPTIONS

import napari_srma
from napari_srma import LocaliserSettings, Source, SrmaSettings, TrainSettings, cam, segment
from napari_srma.datasets.augmentation.stain import apply_stain_matrix
from napari_srma.models.spec import LocalisationMethod
from napari_srma.training import run
from napari_srma.training.sfda.method import AdaptationMethod
from napari_srma.training.sfda.settings import AdaptMethod
from napari_srma.training.srma import contrastive
from napari_srma.training.srma.settings import SrmaMethod
from napari_srma.training.supervised.method import SupervisedMethod

DEVICE = os.environ.get("NAPARI_SRMA_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA GPU"
)


@pytest.fixture
def source(tmp_path):
    """Malignant patches have texture below the diagonal, and benign patches only stripes."""
    mask, stripes = np.tri(64, dtype=bool), make_stripes(64, 64)
    images = [np.where(mask[..., None], make_texture(64, 64, seed), stripes) for seed in range(8)]
    save_images(tmp_path / "set/images/malignant", images)
    save_images(tmp_path / "set/masks/malignant", [mask] * 8)
    save_images(tmp_path / "set/images/benign", [stripes + np.uint8(shade) for shade in range(8)])
    save_images(tmp_path / "set/masks/benign", [np.zeros_like(mask)] * 8)
    return Source(folder=tmp_path / "set", mpp=1.6)


@pytest.fixture
def stage_losses(monkeypatch):
    """The losses of each training stage that the test runs."""
    stages, run_training_loop = [], run.run_training_loop

    def record_losses(*args, **kwargs):
        stages.append(run_training_loop(*args, **kwargs))
        return stages[-1]

    monkeypatch.setattr(run, "run_training_loop", record_losses)
    return stages


def repeat_first_batch(monkeypatch, method_class):
    """Train on one batch, for losses that vary more between batches than a short run gains."""
    sample_batch, batches = method_class.sample_batch, []

    def get_first_batch(self, rng):
        if not batches:
            batches.append(sample_batch(self, rng))
        return batches[0]

    monkeypatch.setattr(method_class, "sample_batch", get_first_batch)


def assert_loss_decreases(losses, min_relative_decrease=0.1):
    """Compare the means of the first and the last quarter of `losses`."""
    quarter = len(losses) // 4
    initial, final = np.mean(losses[:quarter]), np.mean(losses[-quarter:])
    assert np.isfinite(losses).all()
    assert final < initial - min_relative_decrease * abs(initial), losses


@pytest.mark.skipif(DEVICE != "cuda", reason="limits CUDA memory")
def test_real_slide_matches_cpu_within_four_gigabytes(data_directory):
    slide_path = data_directory / "slides/mucinous_adenocarcinoma_20x.tiff"
    torch.cuda.empty_cache()
    # The driver takes the other 0.5 GB.
    torch.cuda.set_per_process_memory_fraction(min(3.5e9 / torch.cuda.mem_get_info()[1], 1.0))
    try:
        actual = segment(slide_path, device=DEVICE).labels
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    expected = segment(slide_path, device="cpu", precision="float").labels
    assert (actual.values == expected.values)[expected.tissue_mask].mean() >= 0.995


@pytest.mark.parametrize("model", ["deepmil", "gradcampp", "tscam", "pixelcam", "colorectal"])
def test_heatmap_matches_cpu(model):
    [actual], [expected] = (
        cam(
            make_tinted_texture(500, 700), mpp=1.6, models=[model], device=device, precision="float"
        )
        for device in (DEVICE, "cpu")
    )
    assert np.abs(actual.values.astype(int) - expected.values).mean() < 1


def test_refitting_patch_classifier_and_embedding_match_cpu(tmp_path):
    write_timm_directory(tmp_path / "m")
    rgb = make_tinted_texture(400, 400)

    def compute_outputs(device):
        result = segment(rgb, mpp=1.6, device=device, precision="float", keep_features=True)
        refitted = napari_srma.teach(paint_labels(result, np.s_[5:9], 4), device=device).result
        patch_wise = segment(rgb, mpp=1.6, device=device, model=tmp_path / "m")
        novelty = napari_srma.embed(rgb, mpp=1.6, device=device, points=5).novelty
        return refitted.scores.values / 255, patch_wise.scores.values / 255, novelty

    for actual, expected in zip(compute_outputs(DEVICE), compute_outputs("cpu"), strict=True):
        assert np.abs(actual - expected).mean() < 0.01


@pytest.mark.parametrize("method", get_args(LocalisationMethod))
def test_localiser_loss_decreases(source, stage_losses, tmp_path, method):
    options = {"steps": 40, "batch": 8, "view_px": 64, "image_px": 64, "pretrained": ""}
    # In a mosaic of 64 px, most regions are too small to be labelled.
    if method == "gradcampp":
        options |= {"view_px": 128, "batch": 4, "learning_rate": 2e-4}
    elif method == "tscam":
        options |= {"views": "crops", "learning_rate": 1e-4}
    settings = LocaliserSettings.of(method, sources=[source], device=DEVICE, **options)
    napari_srma.train_localiser(settings, tmp_path / "m.safetensors")
    assert_loss_decreases(stage_losses[-1])


def test_tissue_model_loss_decreases(source, stage_losses, tmp_path):
    options = {"steps": 40, "mosaic_px": 64, "blocks": (1, 1, 1), "pretrained": ""}
    settings = TrainSettings(sources=[source], device=DEVICE, **options)
    napari_srma.train_supervised(settings, tmp_path / "m.safetensors")
    [losses] = stage_losses
    assert_loss_decreases(losses)


@pytest.mark.parametrize("method", get_args(SrmaMethod))
def test_srma_loss_decreases_in_each_stage(source, stage_losses, tmp_path, monkeypatch, method):
    # Invariance to the augmentations takes thousands of steps. The other methods still run them.
    monkeypatch.setattr(contrastive, "augment_batch", lambda rgb, _: rgb.float())
    # The easy-to-hard schedule would add loss terms during the run.
    options = TINY_SRMA_OPTIONS | {"steps": 32, "easy_to_hard": False, "batch": 24, "queue": 24}
    if method in {"source-only", "macenko"}:
        options["steps"] = 60
    repeat_first_batch(monkeypatch, SupervisedMethod)
    dense_steps = 8 if method == "srma" else 0
    settings = SrmaSettings.of(
        sources=[source], method=method, device=DEVICE, dense_steps=dense_steps, **options
    )
    napari_srma.train_srma(settings, source.folder, tmp_path / "m.safetensors")
    assert len(stage_losses) == (2 if dense_steps else 1)
    for losses in stage_losses:
        assert_loss_decreases(losses, min_relative_decrease=0.03)


@pytest.mark.parametrize("model", ["colorectal", "deepmil"])
@pytest.mark.parametrize("method", get_args(AdaptMethod))
def test_adaptation_loss_decreases(source, tmp_path, monkeypatch, method, model):
    repeat_first_batch(monkeypatch, AdaptationMethod)
    rgb = make_background(600, 600)
    rgb[:450] = np.hstack([make_tinted_texture(450, 300), make_stripes(450, 300)])
    faded = apply_stain_matrix(rgb, np.diag([0.3, 0.5, 0.7]))
    target = write_tiff(tmp_path / "slide.tiff", faded, 1.6)
    if (method, model) == ("sfda-de", "deepmil"):
        # It needs 5 samples in each of two clusters, and the slide has only 9 tiles.
        target = source.folder
    options = {"method": method, "steps": 8, "reviews": 1, "minutes": None, "device": DEVICE}
    result = napari_srma.adapt(model, target, tmp_path / "m.safetensors", mpp=1.6, **options)
    assert len(result.losses) == 8
    assert_loss_decreases(result.losses, min_relative_decrease=0)
