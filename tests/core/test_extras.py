import sys

import pytest
import torch
from support.builders import make_texture, write_slide

from napari_srma import InputError, cohort
from napari_srma.models.networks.patch_classifiers import normalise_macenko
from napari_srma.training.distributed import create_distributed_context


@pytest.fixture(autouse=True)
def block_extras(monkeypatch):
    for package in ("accelerate", "cryptography", "distributed", "torchstain"):
        monkeypatch.setitem(sys.modules, package, None)


@pytest.fixture
def slides(tmp_path):
    return [write_slide(tmp_path / f"{width}.tiff", width) for width in (128, 256)]


@pytest.mark.parametrize("options", [{"workers": 2}, {"scheduler": "nonsense://x"}])
def test_requested_workers_name_the_cluster_extra(slides, tmp_path, dark_model, options):
    with pytest.raises(InputError, match=r'distributed and cryptography.*"\.\[cluster\]"'):
        cohort(slides, tmp_path / "out", model=dark_model, **options)


def test_several_gpus_do_not_require_the_cluster_extra(
    slides, tmp_path, dark_model, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert cohort(slides, tmp_path / "out", model=dark_model).failed == []
    assert ".[cluster]" in caplog.text


def test_training_in_several_processes_names_the_multi_gpu_extra(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=r"\.\[multi-gpu\]"):
        create_distributed_context(torch.device("cpu"))


def test_stain_normalisation_names_the_macenko_extra():
    with pytest.raises(InputError, match=r"\.\[macenko\]"):
        normalise_macenko(make_texture(32, 32))
