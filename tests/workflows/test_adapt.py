import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support.builders import (
    corrupt_tile,
    make_background,
    make_texture,
    save_images,
    write_localiser,
    write_tiff,
)

from napari_srma import Cancelled, InputError, Progress, adapt, keep_model, open_slide, segment
from napari_srma.core.classes import ClassSet
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.registry import find_model, read_registered_specs
from napari_srma.models.serialization import load_model, save_model
from napari_srma.models.spec import DenseSpec, read_spec
from napari_srma.training import loop
from napari_srma.training.sfda import method as adaptation_method
from napari_srma.training.sfda.settings import AdaptSettings
from napari_srma.workflows.adapt import AdaptOptions
from napari_srma.workflows.train.adaptation_tiles import sample_tiles

METHODS = ["guided", "shot", "cdcl", "sfda-de", "adadsa"]
QUICK_OPTIONS = {"steps": 2, "reviews": 2, "minutes": None, "select": "last", "device": "cpu"}


@pytest.fixture(autouse=True)
def limit_batch_size(monkeypatch):
    monkeypatch.setattr(adaptation_method, "_MAX_BATCH_SIZE", 6)


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    architectures = ("deepmil", "gradcampp", "tscam", "pixelcam", "unet")
    paths = {
        architecture: write_localiser(directory / f"{architecture}.safetensors", architecture)
        for architecture in architectures
    }
    spec = DenseSpec(
        classes=ClassSet.from_names(["TUM", "STR", "MUS"]), mpp=2, patch_px=64, blocks=(1, 1, 1)
    )
    save_model(spec, DenseNetwork(spec), directory / "tissue.safetensors")
    return paths | {"tissue": directory / "tissue.safetensors"}


@pytest.fixture
def patch_directory(tmp_path):
    for label, shade in (("benign", 0), ("malignant", 50)):
        images = [make_texture(64, 64, seed + shade) + np.uint8(shade) for seed in range(6)]
        save_images(tmp_path / "set/images" / label, images)
        save_images(tmp_path / "set/masks" / label, [rgb[..., 0] > 130 + shade for rgb in images])
    return tmp_path / "set"


@pytest.mark.parametrize("architecture", ["deepmil", "gradcampp", "tscam", "pixelcam", "tissue"])
@pytest.mark.parametrize("method", METHODS)
def test_method_changes_only_its_trainable_tensors(
    model_paths, patch_directory, tmp_path, architecture, method
):
    output_path, original = tmp_path / "new.safetensors", model_paths[architecture].read_bytes()
    if (method, architecture) == ("adadsa", "tscam"):
        with pytest.raises(InputError, match="batch norm, and TS-CAM has none"):
            adapt(model_paths[architecture], patch_directory, output_path, method=method)
        return
    result = adapt(
        model_paths[architecture],
        patch_directory,
        output_path,
        method=method,
        learning_rate=0.05,
        **QUICK_OPTIONS,
    )
    before, after = (
        load_model(model_paths[architecture]).network.state_dict(),
        result.model.network.state_dict(),
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    head = {name for name in before if name.startswith(("head.", "classifier."))}
    statistics = {name for name in before if "running_" in name}
    assert changed
    if method == "adadsa":
        assert changed == statistics
    elif method == "guided":
        assert not changed & statistics
        assert architecture != "tissue" or changed & head <= {"classifier.bias"}
    else:
        assert not changed & head
        assert changed > statistics
    assert model_paths[architecture].read_bytes() == original
    entry = result.model.spec.history[-1]
    assert (entry["method"], entry["adapted_from"]) == (
        method,
        load_model(model_paths[architecture]).sha256,
    )
    assert tmp_path.name not in json.dumps(entry)


@pytest.mark.parametrize("method", METHODS)
def test_no_label_or_mask_reaches_training(model_paths, patch_directory, tmp_path, method):
    """Neither the target's directory names nor the validation set may affect training."""
    unlabelled_directory = tmp_path / "bare"
    unlabelled_directory.mkdir()
    for index, path in enumerate(sorted(patch_directory.glob("images/*/*"), reverse=True)):
        shutil.copy(path, unlabelled_directory / f"x{index}.png")
    runs = [
        adapt(
            model_paths["deepmil"],
            directory,
            tmp_path / f"{index}.safetensors",
            method=method,
            valid=valid_directory,
            **QUICK_OPTIONS,
        )
        for index, (directory, valid_directory) in enumerate(
            [(patch_directory, patch_directory), (unlabelled_directory, None)]
        )
    ]
    assert runs[0].losses == runs[1].losses
    weights = [run.model.network.state_dict().values() for run in runs]
    assert all(map(torch.equal, *weights))
    assert ["accuracy" in run.selected_scores for run in runs] == [True, False]


@pytest.mark.parametrize("architecture", ["gradcampp", "tissue"])
def test_each_rule_selects_its_best_checkpoint(
    run_cli, model_paths, patch_directory, tmp_path, architecture
):
    paths = {rule: tmp_path / f"{rule}.safetensors" for rule in ("b-cl", "b-loc")}
    options = QUICK_OPTIONS | {
        "steps": 3,
        "reviews": 3,
        "learning_rate": 0.003,
        "valid": patch_directory,
    }
    result = adapt(
        model_paths[architecture],
        patch_directory,
        tmp_path / "m.safetensors",
        also=paths,
        **options,
    )
    assert [scores["step"] for scores in result.reviews] == [0, 1, 2, 3]
    for rule, metric in (("b-cl", "accuracy"), ("b-loc", "pxap")):
        best = max(reversed(result.reviews), key=lambda scores: scores[metric])
        assert read_spec(paths[rule]).history[-1]["kept"] == best
        measured = json.loads(run_cli("validate", paths[rule], patch_directory, "--json").out)[
            metric
        ]
        assert measured == pytest.approx(best[metric], abs=0.02)


@pytest.mark.parametrize(
    ("model", "method", "rate", "message"),
    [("tscam", "cdcl", 1e-9, "gained nothing"), ("colorectal", "shot", 0.003, "unsafe")],
)
def test_ineffective_or_unsafe_run_saves_original_weights(
    run_cli, model_paths, patch_directory, tmp_path, model, method, rate, message
):
    output_path, model = tmp_path / "m.safetensors", model_paths.get(model, model)
    options = "--method", method, "--steps", 2, "--learning-rate", rate
    run = run_cli("adapt", model, patch_directory, "--out", output_path, *options)
    assert message in run.out
    assert (run.status, "resized" in run.err) == (0, True)
    assert "The original weights were kept" in run.out
    weights = [load_model(path).network.state_dict().values() for path in (output_path, model)]
    assert all(map(torch.equal, *weights))


@pytest.mark.parametrize("method", ["guided", "sfda-de", "adadsa"])
def test_resumed_run_equals_uninterrupted_run(
    model_paths, patch_directory, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    options, output_path = (
        QUICK_OPTIONS | {"steps": 6, "method": method},
        tmp_path / "b.safetensors",
    )
    uninterrupted = adapt(
        model_paths["deepmil"], patch_directory, tmp_path / "a.safetensors", **options
    )

    def cancel_after_three_steps(progress):
        if (progress.stage, progress.completed) == ("Training", 3):
            progress.cancel()

    with pytest.raises(Cancelled):
        adapt(
            model_paths["deepmil"],
            patch_directory,
            output_path,
            progress=Progress(cancel_after_three_steps),
            **options,
        )
    with pytest.raises(InputError, match="this data"):
        adapt(model_paths["deepmil"], patch_directory / "images/benign", output_path, **options)
    totals_by_stage = {}
    resumed_progress = Progress(lambda update: totals_by_stage.update({update.stage: update.total}))
    resumed = adapt(
        model_paths["deepmil"], patch_directory, output_path, progress=resumed_progress, **options
    )
    assert resumed.model.sha256 == uninterrupted.model.sha256
    assert totals_by_stage["Training"] == 2
    assert not list(tmp_path.glob("*.checkpoint"))


def test_command_resumes_after_process_is_killed(
    run_cli, monkeypatch, model_paths, marker_slide_path, tmp_path
):
    output_path, checkpoint_path = tmp_path / "m.safetensors", tmp_path / "m.safetensors.checkpoint"
    script = (
        "from napari_srma.training import loop; from napari_srma.training.sfda import method;"
        "loop._CHECKPOINT_SECONDS = 0; method._MAX_BATCH_SIZE = 2; import napari_srma.__main__"
    )
    command = [sys.executable, "-c", script, "adapt", model_paths["tissue"], marker_slide_path]
    command += ["--out", output_path, "--steps", "10", "--json"]
    with subprocess.Popen(command) as process:
        while not checkpoint_path.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not output_path.exists()
    state = torch.load(checkpoint_path, weights_only=True)
    state["selector"]["curve"][0]["fault"] = "from before the kill"
    torch.save(state, checkpoint_path)
    monkeypatch.setattr(adaptation_method, "_MAX_BATCH_SIZE", 2)
    reviews = json.loads(run_cli(*command[3:]).out)["reviews"]
    assert (reviews[0]["fault"], reviews[-1]["step"]) == ("from before the kill", 10)
    assert segment(marker_slide_path, model=output_path).record.model == "m"


def test_expired_time_budget_still_scores_last_checkpoint(model_paths, patch_directory, tmp_path):
    result = adapt(model_paths["tissue"], patch_directory, tmp_path / "m.safetensors", minutes=1e-6)
    assert [scores["step"] for scores in result.reviews] == [0, 1]


def test_invalid_arguments_are_rejected_without_output(
    run_cli, model_paths, patch_directory, marker_slide_path, tmp_path
):
    output_path = tmp_path / "out/m.safetensors"
    (tmp_path / "empty").mkdir()
    save_images(tmp_path / "grey", [make_background(64, 64)])
    save_images(tmp_path / "plain/tumour", [make_texture(64, 64)])
    uncalibrated_slide = write_tiff(tmp_path / "unknown.tiff", make_texture(600, 600), mpp=None)
    blank_slide = write_tiff(tmp_path / "blank.tiff", make_background(600, 600))
    uncalibrated_model = write_localiser(tmp_path / "x.safetensors", "deepmil", mpp=None)
    (patch_directory / "images/benign/cut.png").write_bytes(
        (patch_directory / "images/benign/0.png").read_bytes()[:99]
    )
    for message, arguments in {
        "no classes": [model_paths["unet"], marker_slide_path],
        "TS-CAM has none": ["tscam", marker_slide_path, "--method", "adadsa"],
        "neither a directory of slides": ["colorectal", tmp_path / "empty"],
        "no colour": ["colorectal", tmp_path / "grey"],
        "resolution of unknown.tiff is unknown": ["colorectal", uncalibrated_slide],
        "No tissue": ["colorectal", blank_slide],
        "missing.svs": ["colorectal", tmp_path / "missing.svs"],
        "cut.png": ["colorectal", patch_directory],
        "cannot be scaled": [uncalibrated_model, marker_slide_path],
        "needs a labelled directory": ["colorectal", marker_slide_path, "--select", "b-cl"],
        "needs masks": [
            model_paths["tissue"],
            marker_slide_path,
            "--select",
            "b-loc",
            "--valid",
            tmp_path / "plain",
        ],
        "minutes": ["colorectal", marker_slide_path, "--minutes", 0],
    }.items():
        run = run_cli("adapt", *arguments, "--out", output_path)
        assert (run.status, message in run.err) == (2, True), run.err
    assert not list(output_path.parent.glob("*"))
    run = run_cli(
        "adapt", uncalibrated_model, marker_slide_path, "--out", uncalibrated_model, "--overwrite"
    )
    assert "original" in run.err
    run = run_cli("adapt", "colorectal", marker_slide_path, "--out", uncalibrated_model)
    assert "already exists" in run.err


def test_adapt_options_list_every_setting():
    assert AdaptOptions.__annotations__.keys() == AdaptSettings.model_fields.keys()


def sample_model_tiles(targets, model, **options):
    return sample_tiles(targets, read_spec(model), AdaptSettings(**options), Progress())


def test_tiles_are_sampled_from_tissue_at_model_resolution(model_paths, tmp_path):
    rgb = make_background(1024, 2048)
    rgb[:, :1024] = make_texture(1024, 1024)
    rgb[:, :1024][:, np.arange(1024) % 32 < 16] //= 2
    slide = write_tiff(tmp_path / "slide.tiff", rgb, mpp=0.5)
    tiles, _ = sample_model_tiles([slide], model_paths["deepmil"])
    striped = [tile for tile in tiles.images if tile.mean() < 150]
    assert [tile.shape for tile in striped] == [(64, 64, 3)] * 16
    assert len(tiles.images) <= 20, "Only the tissue's border may add glass tiles."
    # Stripes of 16 µm are 8 px at the model's 2 µm/px.
    assert {np.abs(np.fft.rfft(tile.mean(axis=(0, 2)))[1:]).argmax() + 1 for tile in striped} == {8}


def test_slides_directories_and_patches_can_be_mixed(model_paths, patch_directory, tmp_path):
    directory = tmp_path / "slides"
    directory.mkdir()
    for index in range(7):
        write_tiff(directory / f"{index}.tiff", make_texture(600, 600, index))
    Image.fromarray(make_texture(90, 90)).save(directory / "thumbnail.png")
    tiles, notes = sample_model_tiles(
        [directory, patch_directory, open_slide(make_texture(300, 300), 1)], model_paths["tissue"]
    )
    assert [group.is_slide for group in tiles.groups] == [True] * 7 + [False, True]
    assert {tile.shape for tile in tiles.images} == {(96, 96, 3)}
    tiles, notes = sample_model_tiles([directory], model_paths["tissue"], minutes=1)
    assert (len(tiles.groups), "5 of the 7" in notes[0]) == (5, True)
    write_tiff(directory / "blank.tiff", make_background(600, 600))
    tiles, [note] = sample_model_tiles([directory], model_paths["tissue"])
    assert (len(tiles.groups), "Left out" in note, "blank.tiff" in note) == (7, True, True)


def test_masks_and_corrupt_tiles_are_skipped(model_paths, tmp_path):
    save_images(tmp_path / "flat", [make_texture(64, 64), make_texture(64, 64)[..., 0] > 130])
    assert len(sample_model_tiles([tmp_path / "flat"], model_paths["deepmil"])[0].images) == 1
    slide = write_tiff(tmp_path / "slide.tiff", make_texture(1024, 1024), mpp=2)
    corrupt_tile(slide, 5)
    tiles, _ = sample_model_tiles([slide], model_paths["deepmil"])
    assert (len(tiles.images), max(tile.mean() for tile in tiles.images) < 150) == (240, True)


def test_registered_model_is_found_by_name_and_never_replaced(
    run_cli, model_paths, dark_model, models_directory
):
    keep_model(dark_model, "Labor Zürich 1.2")
    assert find_model("Labor Zürich 1.2").read_bytes() == dark_model.read_bytes()
    assert json.loads(run_cli("info", "Labor Zürich 1.2", "--json").out)["kind"] == "model"
    for name in ("labor zürich 1.2", "Colorectal"):
        with pytest.raises(InputError, match="already"):
            keep_model(model_paths["tissue"], name)
    for name in ("", "../up", "a/b", ".hidden", "x" * 99):
        with pytest.raises(InputError, match="cannot name"):
            keep_model(model_paths["tissue"], name)
    (models_directory / "broken.safetensors").write_text("not a model")
    shutil.copy(dark_model, models_directory / "colorectal.safetensors")
    assert list(read_registered_specs())[-1] == "Labor Zürich 1.2"
    assert "broken" not in read_registered_specs()
    assert find_model("colorectal").parent != models_directory
