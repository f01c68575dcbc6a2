"""Write release_0_4_0.tar.xz. It imports 0.4.0's modules, so run it against that release:

    git worktree add ../release e210a81
    PYTHONPATH=../release/src python tests/compatibility/write_release_archive.py

The models are whole files with constant or periodic weights, which compress to a few kB each.
`expected.json` and `expected.npz` hold the values that the release had in memory.
"""

import json
import os
import tarfile
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
import tifffile
import torch
from napari_srma.formats.class_table import write_class_table
from napari_srma.formats.corrections_file import read_corrections, store_change
from napari_srma.models.localiser import Localiser
from napari_srma.models.model import save_model
from napari_srma.models.network import DenseNetwork
from napari_srma.models.patch_networks import PatchNetwork
from napari_srma.workflows.drawing import Drawing

import napari_srma
from napari_srma.core.classes import ClassSet
from napari_srma.core.corrections import Corrections
from napari_srma.models.atlas import Atlas
from napari_srma.models.spec import ModelSpec, read_spec

ARCHIVE_PATH = Path(__file__).resolve().with_name("release_0_4_0.tar.xz")
SLIDE_PATH = Path("slides/first.tiff")
TISSUE_MODEL_PATH = Path("models/tissue.safetensors")
MPP = 2
WEIGHT_PERIOD = 211
MATCHES = {"Layer 1": "TUM", "Wall": "STR+MUS", "Fold": "ignore"}
SPEC_FIELDS = {
    "deepmil": {"backbone": "resnet18-short", "gated": True},
    "gradcampp": {"backbone": "resnet18-short"},
    "pixelcam": {"backbone": "resnet18-short"},
    "tscam": {"backbone": "deit-tiny-short"},
    "unet": {"backbone": "resnet18-short", "classes": ClassSet.named(["Masked structure"])},
    "srma": {"blocks": (1, 1, 1), "patch_stride_px": 64},
    "timm": {"timm": {"name": "test_resnet"}},
}


def write_slide(path, tumour_width):
    """Write a dark tumour in pale stroma on glass, and its annotations."""
    rgb = np.full((256, 320, 3), 243, np.uint8)
    rgb[32:224, 32:288] = 235, 170, 205
    rgb[64:192, 64 : 64 + tumour_width] = 130, 60, 150
    rgb[32:224:8, 32:288] -= 30
    resolution = {"resolution": (1e4 / MPP,) * 2, "resolutionunit": "centimeter"}
    tifffile.imwrite(path, rgb, tile=(256, 256), compression="zlib", metadata=None, **resolution)
    regions = {"Layer 1": shapely.box(64, 64, 176, 192), "Wall": shapely.box(176, 40, 280, 216)}
    features = [
        {"geometry": region.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, region in regions.items()
    ]
    Path("truth", f"{path.stem}.geojson").write_text(json.dumps({"features": features}))
    return rgb


def write_tissue_model():
    """Write a dense model that calls dark pixels tumour, with an atlas and a history."""
    history = read_spec(Path(napari_srma.__file__).parent / "weights/pixelcam.safetensors").history
    spec = ModelSpec(
        classes=ClassSet.named(["TUM", "STR", "MUS"]),
        mpp=MPP,
        patch_px=56,
        blocks=(1, 1, 1),
        history=history,
    )
    network = DenseNetwork(spec)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.weight.zero_()
        network.conv1.weight[0, 1, 6, 6] = -1
        network.layer2[0].downsample[0].weight[0, 0] = network.detail[0].weight[:8, 0] = 1
        network.classifier.weight[0, :8] = 5
        network.classifier.bias[:] = torch.tensor([-6, 0, -2])
    atlas = Atlas(np.eye(3, 256, dtype="f4"), np.arange(3, dtype="u1"), np.array([0.25], "f4"))
    save_model(spec, network, TISSUE_MODEL_PATH, atlas)


@torch.no_grad()
def write_periodic_model(architecture, rgb):
    """Write a model whose weights repeat, with batch-norm statistics from `rgb`."""
    torch.manual_seed(0)
    fields = {"classes": ClassSet.named(["benign", "malignant"])} | SPEC_FIELDS[architecture]
    spec = ModelSpec(architecture=architecture, mpp=MPP, patch_px=64, **fields)
    network = Localiser.build(spec) if spec.is_localiser else PatchNetwork.build(spec)
    for parameter in network.parameters():
        if parameter.ndim > 1:
            pattern = torch.randn(WEIGHT_PERIOD) / parameter[0].numel() ** 0.5
            indices = torch.arange(parameter.numel()) % WEIGHT_PERIOD
            parameter.copy_(pattern[indices].view(parameter.shape))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(1)
            module.momentum = 1
    patches = [rgb[y : y + 64, x : x + 64] for y in (0, 96) for x in (0, 96, 192)]
    network.train()(torch.from_numpy(np.stack(patches)))
    path = Path(f"models/{architecture}.safetensors")
    save_model(spec, network.eval(), path, is_exact=spec.is_patch_wise)


def write_corrected_result():
    """Write the first slide's result with corrections, and the store of its saved work."""
    result = napari_srma.segment(SLIDE_PATH, model=TISSUE_MODEL_PATH, device="cpu")
    values = result.labels.values.copy()
    values[10:13, 10:14] = result.labels.classes.codes.index("MUS") + 1
    values[20:22, 28:31] = 0
    result = replace(result, labels=replace(result.labels, values=values))
    with napari_srma.open_slide(SLIDE_PATH) as slide:
        napari_srma.save_result(result, "cohort/first", slide)
    corrections, slide_id = read_corrections(Path("cohort/first/corrections.tif"))
    store_change(slide_id, Corrections.none(corrections.grid, corrections.classes), corrections)
    Drawing(
        zones={"tumour_bed": shapely.box(64, 64, 160, 192)},
        regions=[shapely.box(40, 40, 100, 100)],
        field=(120, 130),
    ).store(slide_id)
    return result, corrections


def write_release_files():
    for name in ("slides", "truth", "models"):
        Path(name).mkdir()
    rgb = write_slide(SLIDE_PATH, tumour_width=128)
    write_slide(Path("slides/second.tiff"), tumour_width=96)
    write_tissue_model()
    for architecture in SPEC_FIELDS:
        write_periodic_model(architecture, rgb)

    result, corrections = write_corrected_result()
    # The second slide is left for the test to run.
    napari_srma.cohort(
        SLIDE_PATH,
        "cohort",
        model=TISSUE_MODEL_PATH,
        measure=True,
        heatmaps=["models/pixelcam.safetensors"],
        truth="truth",
        scoring={"matches": MATCHES},
        device="cpu",
    )
    write_class_table(Path("classes.json"), MATCHES)
    evaluation = napari_srma.evaluate("cohort/first", "truth/first.geojson", matches=MATCHES)
    for suffix in (".json", ".csv"):
        napari_srma.export_scores([evaluation], f"scores{suffix}")
    models = ["models/deepmil.safetensors", "models/tscam.safetensors"]
    heatmaps = napari_srma.cam(SLIDE_PATH, models=models, device="cpu")
    napari_srma.save_heatmaps(heatmaps, "heatmaps", threshold=0.25)
    Path("heatmaps/comparison.png").unlink()  # It is large, and nothing reads it.

    arrays = {
        "labels": result.labels.values,
        "predicted": result.predicted,
        "scores": result.scores.values,
        "corrections": corrections.values,
    }
    specs = {}
    for path in Path("models").iterdir():
        arrays[path.stem] = napari_srma.cam(SLIDE_PATH, models=[path], device="cpu")[0].values
        specs[path.stem] = read_spec(path).model_dump(mode="json")
    np.savez("expected.npz", **arrays)
    expected = {"area_mm2": result.labels.area_mm2(), "specs": specs}
    Path("expected.json").write_text(json.dumps(expected))


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    os.environ["NAPARI_SRMA_CORRECTIONS"] = "store"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_release_files()
        with tarfile.open(ARCHIVE_PATH, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=remove_owner)
