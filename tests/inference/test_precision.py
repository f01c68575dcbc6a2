import json

import numpy as np
import pytest
import shapely
import torch

from napari_srma import open_slide, segment
from napari_srma.core.grid import Grid
from napari_srma.inference import precision
from napari_srma.models.networks.cpu.convolution import has_onednn_kernels
from napari_srma.models.serialization import load_model, save_model
from napari_srma.sample import SAMPLE_PATH

pytestmark = pytest.mark.skipif(not has_onednn_kernels(), reason="needs x86 with AVX2")

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def tissue():
    with open_slide(SAMPLE_PATH) as slide:
        return slide.read(Grid(300, 500, 1, (1300, 1300)))


@pytest.fixture(scope="module")
def int8_result(tissue):
    return segment(tissue, mpp=1, device="cpu")


def test_default_is_int8_and_agrees_with_float(tissue, int8_result):
    expected = segment(tissue, mpp=1, device="cpu", precision="float")
    assert (int8_result.record.precision, expected.record.precision) == ("int8", "float32")
    is_equal = int8_result.labels.values == expected.labels.values
    assert is_equal[expected.labels.tissue_mask].mean() >= 0.99


def test_int8_scores_are_independent_of_region_tiles_and_threads(request, tissue, int8_result):
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(2)
    region = shapely.box(333, 410, 1100, 1010)
    result = segment(tissue, mpp=1, device="cpu", region=region, tile_px=300)
    differences = np.abs(result.scores.values.astype(int) - int8_result.scores.values)
    assert differences[:, result.region_mask].max() <= 1
    assert differences[:, result.region_mask].mean() < 0.001


def test_model_with_misleading_batch_norm_statistics_stays_in_float(tmp_path):
    model = load_model("colorectal")
    norm = model.network.bn1
    with torch.no_grad():  # The function is unchanged, but its range appears 10 times narrower.
        norm.weight /= 10
        norm.running_var /= 100
    save_model(model.spec, model.network, tmp_path / "m.safetensors", full_precision=True)
    model = load_model(tmp_path / "m.safetensors")
    assert precision.select_precision(model, CPU, allow_reduced=True) == "float32"


def test_processor_without_int8_kernels_uses_float(monkeypatch):
    monkeypatch.setattr(precision, "has_onednn_kernels", lambda: False)
    model = load_model("colorectal")
    assert precision.select_precision(model, CPU, allow_reduced=True) == "float32"


def test_command_does_not_reuse_an_int8_map_for_float(run_cli, tmp_path):
    arguments = "segment", SAMPLE_PATH, "--roi=0,0,200,200", "--device=cpu", "--out", tmp_path
    for setting, expected in [("auto", "int8"), ("float", "float32")]:
        run_cli(*arguments, "--overwrite", "--precision", setting)
        summary_path = tmp_path / SAMPLE_PATH.stem / "summary.json"
        assert json.loads(summary_path.read_bytes())["precision"] == expected
