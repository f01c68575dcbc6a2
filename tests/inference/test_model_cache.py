import gc
import weakref

from support.builders import write_localiser

from napari_srma.inference.model_cache import MAX_CACHED_PREDICTORS, load_predictor
from napari_srma.inference.predictors.base import HeatmapTask
from napari_srma.models.spec import read_spec


def load_heatmap_predictor(path):
    return load_predictor(path, read_spec(path), HeatmapTask("TUM"), "cpu")


def test_predictors_are_reused_invalidated_and_evicted(tmp_path):
    path = write_localiser(tmp_path / "m.safetensors", "pixelcam")
    first_reference = weakref.ref(load_heatmap_predictor(path))
    assert load_heatmap_predictor(path) is first_reference()
    write_localiser(path, "deepmil")
    assert load_heatmap_predictor(path).model.spec.architecture == "deepmil"
    for index in range(MAX_CACHED_PREDICTORS):
        copy_path = tmp_path / f"{index}.safetensors"
        copy_path.write_bytes(path.read_bytes())
        load_heatmap_predictor(copy_path)
    gc.collect()
    assert first_reference() is None
