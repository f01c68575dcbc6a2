import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import shapely
import torch
from support.builders import (
    make_background,
    make_stripes,
    make_texture,
    save_images,
    write_darkness_model,
    write_tiff,
)
from support.settings import TINY_SRMA_OPTIONS

from napari_srma import (
    Cancelled,
    InputError,
    Progress,
    Source,
    SrmaSettings,
    TrainSettings,
    segment,
    train_srma,
    train_supervised,
    validate,
)
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.datasets import image_dataset
from napari_srma.models.networks.patch_classifiers import normalise_macenko
from napari_srma.models.serialization import load_model
from napari_srma.models.spec import DenseSpec
from napari_srma.training import loop
from napari_srma.training.srma import retention
from napari_srma.training.supervised.method import compute_self_training_loss
from napari_srma.workflows.train.srma_sources import SourceDomains


def write_patches(directory, labels=("tumour", "glass"), tint=0):
    textures = [make_texture(40, 40, seed) + np.uint8(tint) for seed in range(8)]
    save_images(directory / labels[0], textures)
    backgrounds = [make_background(40, 40) - np.uint8(shade) for shade in range(8)]
    save_images(directory / labels[1], backgrounds)
    return directory


def write_annotated_slide(directory, boxes_by_name):
    """Write a slide at 0.8 µm/px with texture left of x = 512, and stripes right of it."""
    directory.mkdir()
    rgb = np.hstack([make_texture(768, 512), make_stripes(768, 512)])
    write_tiff(directory / "case.tiff", rgb, mpp=0.8)
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.box(*box)),
            "properties": {"classification": {"name": name}},
        }
        for name, box in boxes_by_name.items()
    ]
    collection = {"type": "FeatureCollection", "features": features}
    (directory / "case.geojson").write_text(json.dumps(collection))
    return directory


def write_recipe(directory, **options):
    values = TINY_SRMA_OPTIONS | options
    lines = [f"{name} = {json.dumps(value)}" for name, value in values.items() if value is not None]
    path = directory / "recipe.toml"
    path.write_text("\n".join([*lines, "[[sources]]", 'folder = "source"', "mpp = 1.6"]))
    return path


@pytest.fixture
def settings(tmp_path):
    source = Source(folder=write_patches(tmp_path / "source"), mpp=1.6)
    return SrmaSettings.of(sources=[source], **TINY_SRMA_OPTIONS, dense_steps=0)


@pytest.fixture
def target(tmp_path):
    return write_patches(tmp_path / "target", tint=20)


@pytest.fixture
def slide_directory(tmp_path):
    boxes = {
        "Tumor": (0, 0, 512, 512),
        "Stroma": (512, 0, 1024, 512),
        "Ignore*": (0, 600, 999, 768),
    }
    return write_annotated_slide(tmp_path / "slides", boxes)


def test_ratios_and_label_counts_apply_per_source(settings):
    settings = settings.with_options(sources=settings.sources * 2)
    assert settings.domain_probabilities == [0.25, 0.25, 0.5]
    assert settings.with_options(ratios=(6, 1, 3)).domain_probabilities == [0.6, 0.1, 0.3]
    settings = settings.with_options(labels=(0.1, 30))
    assert [settings.get_label_count(index, 200) for index in (0, 1)] == [20, 30]


@pytest.mark.parametrize(("dense_steps", "stop_step"), [(0, 5), (3, 9)])
def test_resumed_run_equals_uninterrupted_run(
    settings, target, tmp_path, monkeypatch, dense_steps, stop_step
):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    settings = settings.with_options(
        optimiser="sgd", epochs=4, learning_rate=0.01, dense_steps=dense_steps
    )
    expected = train_srma(settings, target, tmp_path / "uninterrupted.safetensors").model
    monkeypatch.setattr(image_dataset, "_MAX_BYTES", 20_000)  # Most images are now read on access.
    output_path, progress, steps = tmp_path / "resumed.safetensors", Progress(), []

    def record_step(losses, _):
        steps.append(len(losses))
        if len(steps) == stop_step:
            progress.cancel()

    with pytest.raises(Cancelled):
        train_srma(settings, target, output_path, progress=progress, watch=record_step)
    assert all(path.suffix == ".checkpoint" for path in tmp_path.glob("resumed.*"))
    with pytest.raises(InputError, match="not from a run with these settings, this data"):
        train_srma(settings, tmp_path / "source", output_path)
    resumed = train_srma(settings, target, output_path, watch=record_step).model
    assert steps == [*range(1, 9), *range(1, dense_steps + 1)]
    assert resumed.sha256 == expected.sha256
    assert not list(tmp_path.glob("*.safetensors.*"))


def test_target_labels_do_not_affect_model(settings, target, tmp_path):
    for path in (target / "glass").iterdir():
        path.rename(path.with_stem(f"g{path.stem}"))
    first = train_srma(settings, target, tmp_path / "first.safetensors").model
    (target / "glass").rename(target / "unknown")
    second = train_srma(settings, target, tmp_path / "second.safetensors").model
    assert second.sha256 == first.sha256
    assert str(tmp_path) not in first.spec.model_dump_json()


@pytest.mark.parametrize("method", ["moco", "source-only", "macenko"])
def test_baseline_learns_and_saved_model_matches_probe_scores(settings, target, tmp_path, method):
    settings = settings.with_options(method=method, runs=1, steps=25, stain_jitter=False)
    save_images(target / "adipose", [make_background(40, 40)])
    output_path, test_source = tmp_path / "m.safetensors", Source(folder=target, mpp=1.6)
    targets = [] if settings.is_supervised else target
    result = train_srma(settings, targets, output_path, tests=[test_source])
    assert result.scores[0].summarise_f1()["weighted_f1"] == (1, 0)
    assert "adipose" in result.notes[0]
    assert validate(tmp_path / "source", model=output_path, mpp=1.6).accuracy == 1
    assert result.model.spec.macenko == (method == "macenko")
    assert result.model.spec.history[-1]["settings"]["method"] == method


def test_macenko_equalises_stain_strength_and_preserves_glass():
    concentrations = np.random.default_rng(0).gamma(2, 0.3, (40, 40, 2))
    density = concentrations @ [[0.65, 0.7, 0.29], [0.2, 0.9, 0.4]]
    pale, dark = ((240 * np.exp(-strength * density)).astype(np.uint8) for strength in (0.7, 1.3))
    assert np.abs(normalise_macenko(pale) - normalise_macenko(dark).astype(int)).mean() < 5
    assert np.array_equal(normalise_macenko(make_background(9, 9)), make_background(9, 9))


def test_command_trains_dense_model_from_two_sources(
    run_cli, settings, target, marker_slide_path, tmp_path
):
    second_source = write_patches(tmp_path / "other", ("Lymphocytes", "EMPTY"))
    output_path = tmp_path / "m.safetensors"
    arguments = ["--source", tmp_path / "source", second_source, "--mpp", 1.6]
    arguments += ["--target", marker_slide_path, target, "--test", target]
    arguments += ["--pretrained", "colorectal", "--steps", 2, "--dense-steps", 1, "--runs", 2]
    run = run_cli("train", "srma", *arguments, "--out", output_path, "--keep-anyway", "--json")
    assert run.status == 0, run.err
    assert "taken to have the sources' 1.6 µm/px" in run.err
    report = json.loads(run.out)
    assert report["classes"] == COLORECTAL_CLASSES.codes
    assert report["review"]["held_back_path"] is None
    assert set(report["f1_mean_and_sd"][str(target)]) == {"weighted_f1", "BACK", "TUM"}
    trained, bundled = load_model(output_path), load_model("colorectal")
    assert isinstance(trained.spec, DenseSpec)
    assert (trained.spec.mpp, trained.spec.blocks) == (1.6, (2, 2, 2))
    trained_row, bundled_row = (
        model.network.classifier.weight[model.spec.classes.codes.index("LYM")]
        for model in (trained, bundled)
    )
    torch.testing.assert_close(trained_row, bundled_row, atol=2e-3, rtol=0)
    result = segment(make_texture(96, 96), mpp=1.6, model=output_path)
    assert result.labels.grid.cell_um == pytest.approx(12.8)


@pytest.fixture
def continued_settings(settings, tmp_path):
    """Continue a model that calls dark tissue mucin, on a source with no label for mucin alone."""
    write_darkness_model(tmp_path / "original.safetensors", names=("MUC", "BACK"))
    return settings.with_options(pretrained=str(tmp_path / "original.safetensors"), dense_steps=1)


@pytest.mark.parametrize(
    ("label", "expected_codes"),
    [("05_DEBRIS", ["MUC", "BACK", "DEB"]), ("tumour", ["MUC", "BACK", "TUM"])],
)
def test_class_that_source_merges_or_lacks_is_taught_by_original(
    continued_settings, target, tmp_path, monkeypatch, label, expected_codes
):
    (tmp_path / "source/tumour").rename(tmp_path / "source" / label)
    gradients = []

    def record_gradient(logits, allowed, targets):
        probe = torch.zeros_like(logits, requires_grad=True)
        [gradient] = torch.autograd.grad(compute_self_training_loss(probe, allowed, targets), probe)
        is_target_mucin = allowed.all(dim=1) & (targets[:, 0] > 0.9)
        gradients.append(gradient.movedim(1, -1)[is_target_mucin])
        return compute_self_training_loss(logits, allowed, targets)

    monkeypatch.setattr(retention, "compute_self_training_loss", record_gradient)
    output_path = tmp_path / "m.safetensors"
    model = train_srma(continued_settings, target, output_path, keep_anyway=True).model
    assert (model.spec.classes.codes, model.spec.mpp) == (expected_codes, 2)
    [gradient] = gradients
    assert gradient.argmin(dim=1).unique().tolist() == [0]


def test_model_that_loses_a_class_is_held_back(continued_settings, target, tmp_path):
    settings = continued_settings.with_options(merge={"MUC": "TUM"})
    result = train_srma(settings, target, tmp_path / "m.safetensors")
    assert result.model.sha256 == load_model(settings.pretrained).sha256
    merged_class = load_model(result.review.held_back_path).spec.classes.find_class("mucin")
    assert (merged_class.code, merged_class.name) == ("TUM+MUC", "Tumour epithelium or mucin")


def test_patches_from_slides_lie_in_their_annotated_regions(settings, slide_directory, tmp_path):
    settings = settings.with_options(sources=[Source(folder=slide_directory)])
    sources = SourceDomains(settings, tmp_path / "cache", Progress())
    [(_, patches)] = sources.source_patches
    assert sources.has_known_resolution
    assert {patch.label for patch in patches} == {"TUM", "STR"}
    assert len(patches) >= 2 * 8 * 8  # Each region is 410 µm wide, and each patch 51.2 µm.
    for patch in patches:
        rgb = patch.read_rgb()
        assert np.multiply(rgb.shape[:2], patch.mpp) == pytest.approx([51.2, 51.2])
        assert (rgb[..., 0].mean() < 165) == (patch.label == "TUM")


def test_command_trains_from_annotated_slides(run_cli, slide_directory, target, tmp_path):
    save_images(tmp_path / "test/tumour", [make_texture(96, 96, seed) for seed in range(1, 4)])
    save_images(tmp_path / "test/stroma", [make_stripes(96, 96)])
    arguments = ["--source", slide_directory, "--target", target, "--target-mpp", 0.8]
    arguments += ["--pretrained", "colorectal", "--steps", 2, "--dense-steps", 1, "--runs", 1]
    arguments += ["--test", tmp_path / "test", "--out", tmp_path / "m.safetensors", "--json"]
    run = run_cli("train", "srma", *arguments, "--keep-anyway")
    assert run.status == 0, run.err
    assert "No resolution was given" not in run.err
    report = json.loads(run.out)
    assert report["classes"] == COLORECTAL_CLASSES.codes
    assert report["f1_mean_and_sd"][str(tmp_path / "test")]["weighted_f1"] == [1, 0]
    assert [path.name for path in tmp_path.glob("m.*")] == ["m.safetensors"]


def test_slides_with_only_small_regions_are_rejected(settings, target, tmp_path):
    boxes = {"Tumor": (0, 0, 40, 40), "Stroma": (600, 0, 640, 40)}
    source = Source(folder=write_annotated_slide(tmp_path / "slides", boxes))
    with pytest.raises(InputError, match="fills a square of 51 µm"):
        train_srma(settings.with_options(sources=[source]), target, tmp_path / "m.safetensors")
    assert not list(tmp_path.glob("m.*"))


def test_supervised_training_starts_from_srma_encoder(settings, target, tmp_path):
    encoder_path = tmp_path / "encoder.safetensors"
    encoder = train_srma(settings, target, encoder_path).model
    options = {"blocks": (1, 1, 1), "steps": 1, "batch": 1, "mosaic_px": 64, "learning_rate": 1e-9}
    dense_settings = TrainSettings(
        sources=settings.sources, pretrained=str(encoder_path), **options
    )
    model = train_supervised(dense_settings, tmp_path / "dense.safetensors")
    assert torch.equal(model.network.layer3[0].conv2.weight, encoder.network.layer3[0].conv2.weight)
    assert [entry["method"] for entry in model.spec.history] == ["srma", "supervised"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "needs a target"),
        (["--target", "nowhere"], "nowhere"),
        (["--target", "{target}", "--labels", 0.1], "at least 4"),
        (["--target", "{target}", "--ratios", 1, 2, 3], "Give 2 ratios"),
        (["--target", "{target}", "--merge", "tumour=glass"], "only one class"),
        (["--target", "{target}", "--target-mpp", 1, 2], "once for each"),
        (["--target", "{target}", "--pretrained", "pixelcam"], "heatmap model"),
    ],
)
def test_invalid_arguments_are_rejected(run_cli, settings, target, tmp_path, options, message):
    arguments = ["--source", tmp_path, "--recipe", write_recipe(tmp_path)]
    arguments += [str(option).format(target=target) for option in options]
    run = run_cli("train", "srma", *arguments, "--out", tmp_path / "m.safetensors")
    assert (run.status, message in run.err) == (2, True), run.err
    assert not list(tmp_path.glob("m.*"))


WORKER_SCRIPT = """
import os, sys, torch
from napari_srma.cli.main import main
from napari_srma.training.srma.contrastive import ContrastiveMethod

sample_batch = ContrastiveMethod.sample_batch
def record_first_batch(self, rng):
    batch = sample_batch(self, rng)
    self.__dict__.setdefault("first_tiles", batch[0])
    return batch
def save_state(self):
    torch.save((self.first_tiles, self.network.state_dict()), f"rank{os.environ['RANK']}.pt")
ContrastiveMethod.sample_batch, ContrastiveMethod.after_step = record_first_batch, save_state
main(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Gloo's loopback device is named for Linux")
def test_two_processes_share_gradients_and_queue(settings, target, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-c", WORKER_SCRIPT, "train", "srma", "--source", "."]
    command += ["--recipe", write_recipe(tmp_path, steps=4, dense_steps=1), "--target", target]
    workers = [
        subprocess.Popen(
            [*command, "--out", "m.safetensors", "--device", "cpu"],
            cwd=tmp_path,
            env=environment | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert ["Wrote" in output for output in outputs] == [True, False]
    (tiles, weights), (other_tiles, other_weights) = (
        torch.load(tmp_path / f"rank{rank}.pt") for rank in "01"
    )
    assert (len(tiles), torch.equal(tiles, other_tiles)) == (6, False)
    shared_names = (
        "query.conv1.weight",
        "query.fc.2.weight",
        "key.conv1.weight",
        "vectors",
        "domains",
    )
    for name in shared_names:
        assert torch.equal(weights[name], other_weights[name]), name
    assert not torch.equal(weights["query.conv1.weight"], weights["key.conv1.weight"])
    assert isinstance(load_model(tmp_path / "m.safetensors").spec, DenseSpec)
    assert [path.name for path in tmp_path.glob("m.*")] == ["m.safetensors"]
