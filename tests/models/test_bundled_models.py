"""The bundled model on real data. benchmarks.accuracy.tissue_model gives the figures themselves."""

import json

import numpy as np
import pytest
from PIL import Image
from shapely.geometry import shape
from support.builders import make_background

from napari_srma import cam, evaluate, segment, validate
from napari_srma.core.classes import COLORECTAL_CLASSES
from napari_srma.models.registry import list_bundled_models
from napari_srma.models.spec import DenseSpec, read_spec

TISSUE_MODELS = ["colorectal", "colorectal-srma"]


def test_bundled_models_are_small_and_have_the_documented_classes():
    assert sum(path.stat().st_size for path in list_bundled_models().values()) < 30e6
    plain, srma = (read_spec(list_bundled_models()[name]) for name in TISSUE_MODELS)
    assert plain.classes.codes == srma.classes.codes == COLORECTAL_CLASSES.codes
    assert (isinstance(srma, DenseSpec), srma.mpp, srma.blocks) == (True, plain.mpp, plain.blocks)
    assert srma.history[0]["method"] == "srma"


@pytest.mark.parametrize("model", TISSUE_MODELS)
def test_most_frequent_prediction_matches_each_crc_val_label(unpack_dataset, model):
    scores = validate(unpack_dataset("crc7k_sample"), model=model, mpp=0.5)
    for label, counts in scores.confusion.items():
        assert max(counts, key=counts.get) in scores.accepted[label]


def test_benign_lipoma_has_no_false_tumour(data_directory):
    fractions = segment(
        data_directory / "slides/benign_lipoma_40x.svs"
    ).labels.compute_tissue_fractions()
    assert fractions["TUM"] <= 0.005
    assert fractions["ADI"] > 0.4


def test_tissue_edges_get_no_rim_of_fat_or_stroma(unpack_dataset):
    rgb = make_background(1120, 1120)
    muscle = sorted((unpack_dataset("kather19_sample") / "MUS").iterdir())[0]
    rgb[336:784, 336:784] = np.tile(np.asarray(Image.open(muscle)), (2, 2, 1))
    labels = segment(rgb, mpp=0.5).labels
    assert labels.compute_tissue_fractions()["ADI"] < 0.02
    assert labels.compute_tissue_mm2() == pytest.approx(0.224**2, rel=0.3)


CAMS = ["deepmil", "gradcampp", "tscam", "pixelcam"]


def test_heatmap_model_names_match_their_architectures():
    assert [read_spec(list_bundled_models()[name]).architecture for name in CAMS] == CAMS


def test_heatmaps_mark_no_tumour_on_the_benign_lipoma(data_directory):
    for heatmap in cam(
        data_directory / "slides/benign_lipoma_40x.svs", models=[*CAMS, "colorectal"]
    ):
        assert heatmap.marked_share(0.5) < 0.02
        assert not heatmap.verdict.found


def write_smallest_region_per_class(source_path, output_path):
    collection = json.loads(source_path.read_text("utf-8"))
    features = sorted(collection["features"], key=lambda feature: -shape(feature["geometry"]).area)
    smallest = {feature["properties"]["classification"]["name"]: feature for feature in features}
    output_path.write_text(json.dumps(collection | {"features": list(smallest.values())}))
    return output_path


def test_every_heatmap_ranks_the_carcinoma_first(data_directory, tmp_path):
    slide = data_directory / "slides/mucinous_adenocarcinoma_20x.tiff"
    truth = write_smallest_region_per_class(slide.with_suffix(".geojson"), tmp_path / "a.geojson")
    for heatmap in cam(slide, region=truth, models=[*CAMS, "colorectal"]):
        assert evaluate(heatmap.thresholded(0.5), truth).pooled_scores.curve.pxap > 0.9
        assert heatmap.verdict.found


def test_pixelcam_localises_and_classifies_ebhi_biopsies(unpack_dataset):
    scores = validate(unpack_dataset("ebhi") / "test", model="pixelcam")
    assert scores.pxap > 0.85
    assert scores.balanced_accuracy > 0.93
