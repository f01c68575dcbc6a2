import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub.errors import EntryNotFoundError
from support.builders import (
    corrupt_tile,
    make_background,
    make_tinted_texture,
    save_images,
)
from support.external_models import (
    KATHER_CLASS_CODES,
    calibrate_network,
    normalise_tiles,
    write_timm_directory,
)
from torch import nn

from napari_srma import InputError, add_model, cam, open_slide, segment, validate
from napari_srma.models.networks.backbones import create_timm_model
from napari_srma.models.serialization import load_model
from napari_srma.slides.slide import Slide

PUBLISHED_CLASS_CODES = ["ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM", "CSTR"]
IMAGENET_NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def published_checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    network = create_timm_model("resnet18", num_classes=10)
    network.fc = nn.Sequential(
        nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 128), nn.Linear(128, 10)
    )
    calibrate_network(network, network.fc[3], 224, *IMAGENET_NORMALISATION)
    path = tmp_path_factory.mktemp("published") / "best_model_srma_cls_k19crctp.pth"
    weights = {f"encoder_q.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"epoch": 99, "model_state_dict": weights}, path)
    return path, network


def run_reference_loop(rgb, side, stride, network, mean, std):
    """Return 255 × the class probabilities of the patch centred on each cell."""
    padded = np.pad(rgb, [((side - stride) // 2, side)] * 2 + [(0, 0)], "symmetric")
    tops, lefts = (range(0, length, stride) for length in rgb.shape[:2])
    with torch.no_grad():
        rows = [
            network(
                normalise_tiles(
                    [padded[top : top + side, left : left + side] for left in lefts], mean, std
                )
            )
            for top in tops
        ]
    return 255 * torch.stack(rows).softmax(2).permute(2, 0, 1).numpy()


def assert_scores_match(result, expected):
    assert len(np.unique(expected.argmax(0))) > 2
    np.testing.assert_allclose(result.scores.values[: len(expected)], expected, atol=0.55)


def test_published_checkpoint_matches_reference_loop(published_checkpoint):
    (path, network), rgb = published_checkpoint, make_tinted_texture(336, 448)
    result = segment(rgb, mpp=0.5, model=path, smooth=False)
    assert (result.labels.classes.codes, result.labels.grid.cell_um) == (PUBLISHED_CLASS_CODES, 56)
    assert_scores_match(result, run_reference_loop(rgb, 224, 112, network, *IMAGENET_NORMALISATION))


@pytest.mark.parametrize(
    ("architecture", "stride"),
    [("test_resnet", 64), ("test_resnet", 21), ("test_efficientnet", 32)],
)
def test_timm_directory_matches_reference_loop(tmp_path, architecture, stride):
    reference = write_timm_directory(tmp_path / "m", architecture)
    rgb = make_tinted_texture(5 * stride, 9 * stride)
    result = segment(rgb, mpp=1.75, model=tmp_path / "m", stride=stride, tile_px=100)
    assert (result.labels.classes.codes, result.record.model) == (KATHER_CLASS_CODES, "m")
    assert_scores_match(result, run_reference_loop(rgb, 64, stride, *reference))


def test_each_pixel_is_read_once_and_glass_is_skipped(tmp_path, monkeypatch):
    write_timm_directory(tmp_path / "m")
    rgb = make_background(1280, 2048)
    rgb[:, :800] = make_tinted_texture(1280, 800)
    read_counts, original_read = np.zeros(rgb.shape[:2], int), Slide.read

    def read_and_count(self, grid, *args, **kwargs):
        if grid.step == 1:
            read_counts[round(grid.y) :, round(grid.x) :][grid.window.slices] += 1
        return original_read(self, grid, *args, **kwargs)

    monkeypatch.setattr(Slide, "read", read_and_count)
    segment(open_slide(rgb, 1.75), model=tmp_path / "m", tile_px=200)
    assert (read_counts[:, :800].min(), read_counts.max(), read_counts[:, 1100:].max()) == (1, 1, 0)


def test_corrupt_tile_is_excluded_from_analysis(tmp_path, marker_slide_path):
    write_timm_directory(tmp_path / "m")
    corrupt_tile(marker_slide_path, 8)
    result = segment(marker_slide_path, model=tmp_path / "m", model_mpp=1, tile_px=64)
    assert result.record.unreadable_tiles == ((256, 256, 512, 512),)
    assert not result.labels.values[8:16, 8:16].any()
    assert result.scores.values[:, 20, 12].sum() == pytest.approx(255, abs=5)


def test_commands_accept_a_timm_directory(run_cli, tmp_path, marker_slide_path):
    model = tmp_path / "kather.v1"
    write_timm_directory(model, label_names=dict(reversed([*enumerate(KATHER_CLASS_CODES)])))
    assert json.loads(run_cli("info", model, "--json").out)["classes"] == KATHER_CLASS_CODES
    segment_command = "segment", marker_slide_path, "--out", tmp_path
    assert run_cli(*segment_command, "--model", model, "--stride", 64).status == 0
    summary = json.loads((tmp_path / "marker/summary.json").read_text())
    assert (summary["model"], summary["grid"]["step"]) == ("kather.v1", 112)
    [heatmap] = cam(marker_slide_path, models=[model / "model.safetensors"])
    tumour = segment(marker_slide_path, model=model).scores.get_channel("TUM")
    assert (heatmap.method, heatmap.tissue_mask.any()) == ("probability", True)
    np.testing.assert_array_equal(heatmap.values[heatmap.tissue_mask], tumour[heatmap.tissue_mask])
    save_images(tmp_path / "set/TUM", [make_tinted_texture(90, 90)])
    assert validate(tmp_path / "set", model=model).images == 1
    adapt_run = run_cli("adapt", model, marker_slide_path, "--out", tmp_path / "x")
    assert "cannot be adapted" in adapt_run.err
    assert "skip tissue" in run_cli(*segment_command, "--model", model, "--stride", 65).err
    assert "Only a patch" in run_cli(*segment_command, "--stride", 8).err


def test_unknown_resolution_is_required_and_then_stored(run_cli, marker_slide_path, tmp_path):
    reference = write_timm_directory(tmp_path / "m", label_names=list("abcdefghi"))
    rgb = make_tinted_texture(128, 192)
    with pytest.raises(InputError, match="what resolution"):
        segment(rgb, mpp=1, model=tmp_path / "m")
    run = run_cli("segment", marker_slide_path, "--model", tmp_path / "m", "--out", tmp_path)
    assert "--model-mpp" in run.err
    with pytest.raises(InputError, match="what resolution"):
        add_model(tmp_path / "m")
    assert [add_model(tmp_path / "m", mpp=1).stem for _ in range(2)] == ["m", "m-2"]
    shutil.rmtree(tmp_path / "m")
    assert_scores_match(segment(rgb, mpp=1, model="m"), run_reference_loop(rgb, 64, 32, *reference))


def test_hub_download_fetches_only_config_and_weights(tmp_path, monkeypatch):
    directory = tmp_path / "models--lab--kather/snapshots/0123"
    write_timm_directory(directory)
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    torch.save(weights, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    requested_files = []

    def download_file(repository, file, revision):
        requested_files.append(file)
        if repository != "lab/kather":
            raise OSError("404 Not Found")
        if not (directory / file).exists():
            raise EntryNotFoundError(file)
        return str(directory / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert load_model("hf-hub:lab/kather").name == "kather"
    with pytest.raises(InputError, match="There is no model 'lab/kather'"):
        load_model("lab/kather")
    assert requested_files == ["config.json", "model.safetensors", "pytorch_model.bin"]
    with pytest.raises(InputError, match=r"hf-hub:lab/other \(404 Not Found\)"):
        load_model("hf-hub:lab/other")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"label_names": []}, "must name each output"),
        ({"label_names": {"0": "a", "2": "b"}}, "must name each output"),
        ({"label_names": KATHER_CLASS_CODES[:8]}, "do not fit its network and classes"),
        ({"label_names": ["tumour", "cancer", *"abcdefg"]}, "'cancer' means the same"),
        ({"architecture": "hf-hub:someone/else"}, "does not describe a timm classifier"),
        ({"architecture": "no_such_network"}, "timm cannot build"),
        ({"model_args": {"checkpoint_path": "other.pth"}}, "load other files"),
        ({"pretrained_cfg": {"mean": [0, 0, float("nan")]}}, "finite number"),
        ({"pretrained_cfg": {"input_size": [1, 64, 64]}}, "square RGB"),
    ],
)
def test_invalid_timm_directory_is_rejected(tmp_path, config, cause):
    write_timm_directory(tmp_path / "m")
    file = tmp_path / "m/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path / "m")


def test_checkpoint_with_code_or_without_classifier_is_rejected(tmp_path):
    class PickledCode:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for checkpoint, cause in [
        ({"model_state_dict": PickledCode()}, "Code is never loaded"),
        ({"model_state_dict": {"encoder_q.fc.2.weight": torch.zeros(1)}}, "no classifier"),
        ({"model_state_dict": {"encoder_q.fc.3.weight": torch.zeros(8, 128)}}, "has 8 classes"),
        ({"conv1.weight": torch.zeros(1)}, "not an SRMA or SRA checkpoint"),
    ]:
        torch.save(checkpoint, tmp_path / "m.pth")
        with pytest.raises(InputError, match=cause):
            load_model(tmp_path / "m.pth")
    assert not (tmp_path / "ran").exists()
