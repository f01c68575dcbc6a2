import numpy as np
import pytest
import torch
from support.annotated_slides import TOP_REGIONS, make_fibres, write_slide
from support.builders import make_texture, save_images

from napari_srma import Cancelled, LocaliserSettings, Progress, Source, cam, train_localiser
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.models.serialization import load_model, save_model
from napari_srma.training import loop


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("slides"), "case", TOP_REGIONS).parent


def make_settings(method, sources, **options):
    defaults = {"image_px": 64, "view_px": 64, "batch": 4, "pool_tiles": 2, "model_mpp": 2}
    return LocaliserSettings.of(
        method, sources=sources, device="cpu", pretrained="", **defaults | options
    )


def test_model_from_slides_marks_unannotated_tumour(slide_directory, tmp_path):
    settings = make_settings("pixelcam", [Source(folder=slide_directory)], steps=30)
    train_localiser(settings, tmp_path / "m.safetensors")
    [heatmap] = cam(
        slide_directory / "case.tiff", models=[tmp_path / "m.safetensors"], allow_unsuitable=True
    )
    is_marked = heatmap.values[36:56] >= 128
    assert is_marked[:, 4:26].mean() > 0.9
    assert is_marked[:, 38:60].mean() < 0.01
    assert not list(tmp_path.glob("*tile-cache"))


def test_run_on_slides_and_patches_resumes_exactly_and_reads_no_mask(
    slide_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Patch, "read_mask", lambda _: pytest.fail("A mask was read."))
    save_images(tmp_path / "patches/TUM", [make_texture(64, 64)])
    save_images(tmp_path / "patches/STR", [make_fibres(64, 64)])
    sources = [Source(folder=slide_directory), Source(folder=tmp_path / "patches", mpp=2)]
    settings = make_settings("tscam", sources, steps=4, round_steps=2)
    expected = train_localiser(settings, tmp_path / "a.safetensors")

    def cancel_within_second_round(progress):
        if (progress.stage, progress.completed) == ("Training", 3):
            progress.cancel()

    with pytest.raises(Cancelled):
        train_localiser(
            settings, tmp_path / "b.safetensors", progress=Progress(cancel_within_second_round)
        )
    assert train_localiser(settings, tmp_path / "b.safetensors").sha256 == expected.sha256
    assert np.isfinite(expected.spec.history[-1]["final_loss"])


def test_continuing_bundled_model_keeps_its_head(slide_directory, tmp_path):
    settings = make_settings(
        "deepmil", [Source(folder=slide_directory)], steps=1, classes=["benign", "malignant"]
    ).with_options(pretrained="deepmil", learning_rate=1e-12)
    model = train_localiser(settings, tmp_path / "m.safetensors")
    expected = load_model("deepmil").network.head.classifier.weight
    assert torch.allclose(model.network.head.classifier.weight, expected, atol=1e-6)


def test_heat_midpoint_moves_default_threshold_and_keeps_probability(tmp_path):
    model, calibrated_path = load_model("gradcampp"), tmp_path / "m.safetensors"
    paths = [tmp_path / "raw.safetensors", calibrated_path]
    options = {"mpp": 1.4, "allow_unsuitable": True, "precision": "float"}
    model.network.head.classifier.weight.data.abs_()  # Equal logits give a probability of 0.5.
    model.network.head.classifier.weight.data[0] = model.network.head.classifier.weight[1]
    for path, midpoint in zip(paths, (0.5, 0.2), strict=True):
        save_model(model.spec.model_copy(update={"heat_midpoint": midpoint}), model.network, path)
    raw, calibrated = cam(make_texture(96, 96), models=paths, **options)
    heat = raw.values / 255
    assert 0.1 < heat.max() < 0.9
    assert np.allclose(calibrated.values / 255, 4 * heat / (1 + 3 * heat), atol=0.011)
    assert np.array_equal(calibrated.probability, raw.probability)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unet"], "holds slides"),
        (["deepmil", "--free-of", "TUM=colitis*"], "is named 'colitis*'"),
    ],
)
def test_command_rejects_unusable_slides(run_cli, slide_directory, tmp_path, arguments, message):
    run = run_cli("train", *arguments, slide_directory, "--out", tmp_path / "m.safetensors")
    assert (run.status, message in run.err) == (2, True), run.err
