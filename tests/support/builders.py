"""Small slides, models and results with known answers."""

from dataclasses import replace

import numpy as np
import tifffile
import torch
from PIL import Image

from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.core.grid import Grid
from napari_srma.core.maps import LabelMap, RunRecord, ScoreMap, Segmentation
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.serialization import save_model
from napari_srma.models.spec import DenseSpec, LocaliserSpec

BACKGROUND_RGB, TISSUE_RGB = (243, 243, 243), (130, 60, 150)


def make_background(height, width):
    return np.full((height, width, 3), BACKGROUND_RGB, np.uint8)


def make_texture(height, width, seed=0):
    """Make an RGB image of purple 6 px blocks of random brightness."""
    brightness = np.random.default_rng(seed).integers(-40, 40, (height // 6 + 1, width // 6 + 1, 1))
    return (brightness.repeat(6, 0).repeat(6, 1)[:height, :width] + TISSUE_RGB).astype(np.uint8)


def make_marker_image():
    """Make an L of tissue on glass. At 1 µm/px it spans x 320..800 and y 160..960."""
    rgb = make_background(1203, 1607)
    rgb[160:960, 320:480] = rgb[800:960, 320:800] = TISSUE_RGB
    return rgb


def write_tiff(path, rgb, mpp=1.0, levels=(1,), **options):
    options = {"tile": (256, 256), "compression": "jpeg", "metadata": None, **options}
    with tifffile.TiffWriter(path) as tiff:
        for step in levels:
            tags = (
                {"resolution": (1e4 / mpp / step,) * 2, "resolutionunit": "centimeter"}
                if mpp
                else {}
            )
            pixels = rgb[step // 2 :: step, step // 2 :: step]
            tiff.write(pixels, subfiletype=int(step > 1), **{**tags, **options})
    return path


def write_slide(path, width):
    """Write a slide with tissue from x 64 to 64 + `width`, and y 64 to 320."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rgb = make_background(384, 512)
    rgb[64:320, 64 : 64 + width] = TISSUE_RGB
    return write_tiff(path, rgb)


def corrupt_tile(path, tile_index, intact_byte_count=0):
    """Zero a tile of the first page, after its first `intact_byte_count` bytes."""
    with tifffile.TiffFile(path) as tiff:
        offset, byte_count = (
            tiff.pages[0].dataoffsets[tile_index],
            tiff.pages[0].databytecounts[tile_index],
        )
    with path.open("rb+") as file:
        file.seek(offset + intact_byte_count)
        file.write(bytes(byte_count - intact_byte_count))


def write_darkness_model(path, names=("TUM", "BACK")):
    """Save a dense network that predicts `names[0]` for dark cells and `names[1]` for the rest."""
    spec = DenseSpec(classes=ClassSet.from_names(names), mpp=2, patch_px=56, blocks=(1, 1, 1))
    network = DenseNetwork(spec)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.weight.zero_()
        network.conv1.weight[0, 1, 6, 6] = -1
        network.layer2[0].downsample[0].weight[0, 0] = network.detail[0].weight[:8, 0] = 1
        network.classifier.weight[0, :8] = 5
        network.classifier.bias[:] = torch.tensor([-6, 0])
    save_model(spec, network, path)
    return path


def make_random_localiser(method, **fields):
    """Make an untrained localiser whose heatmaps vary with position."""
    torch.manual_seed(0)
    backbone = "deit-tiny-short" if method == "tscam" else "resnet18-short"
    classes = ClassSet.from_names(
        ["Masked structure"] if method == "unet" else ["benign", "malignant"]
    )
    fields = {"mpp": 2, "patch_px": 64, "classes": classes, "backbone": backbone} | fields
    spec = LocaliserSpec(architecture=method, **fields)
    network = Localiser.from_spec(spec)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.fill_(1)  # timm starts each block as the identity.
                module.momentum = 1
        if method == "deepmil":
            network.head.attend.reset_parameters()
        network(torch.from_numpy(make_texture(64, 64))[None])
    return spec, network.eval()


def write_localiser(path, method, **fields):
    save_model(*make_random_localiser(method, **fields), path)
    return path


def save_images(directory, images):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index}.png")


def make_segmentation(values, mpp=0.5, classes=COLORECTAL_CLASSES, scores=None, **record):
    """Make a result with the labels `values`, on a grid of 16 µm cells."""
    values, step = np.array(values, np.uint8), 16 / mpp
    grid = Grid(0, 0, step, values.shape, mpp)
    if scores is None:
        scores = np.array(
            [(values == label_value) * 255 for label_value in classes.get_classes_by_value()],
            np.uint8,
        )
    fields = {
        "slide": "slide.tiff",
        "slide_size": tuple(round(side * step) for side in values.shape[::-1]),
        "mpp_source": "set by you",
        "model": "test",
        "model_sha256": "0",
        "smoothed": False,
        "device": "cpu",
    }
    labels = LabelMap(grid, classes, values)
    run_record = RunRecord(mpp=mpp, **fields | record)
    return Segmentation(labels, values.copy(), ScoreMap(grid, classes, scores), run_record)


def paint_labels(result, selection, value):
    values = result.labels.values.copy()
    values[selection] = value
    return replace(result, labels=replace(result.labels, values=values))


def make_stripes(height, width):
    rgb = np.full((height, width, 3), (225, 130, 190), np.uint8)
    rgb[np.arange(height) % 12 < 5] = 170, 70, 150
    return rgb


def make_tinted_texture(height, width):
    """Make a tissue texture whose tint changes every 50 px."""
    tints = np.random.default_rng(1).integers(-20, 60, (height // 50 + 1, width // 50 + 1, 3))
    return (
        make_texture(height, width) + tints.repeat(50, 0).repeat(50, 1)[:height, :width]
    ).astype("u1")
