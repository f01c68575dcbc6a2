"""Preparing annotated slides for the training of a localiser."""

from collections.abc import Sequence

from napari_srma.core.errors import InputError
from napari_srma.datasets.tiles.cache import compute_cache_key
from napari_srma.datasets.tiles.discovery import AnnotatedSlide
from napari_srma.datasets.tiles.labels import list_label_names
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.datasets.tiles.sources import LabelledData, cache_tile_sets
from napari_srma.models.spec import CELL_PX
from napari_srma.training.run import TrainingRun
from napari_srma.training.wsol.settings import LocaliserSettings
from napari_srma.workflows.train.setup import resolve_classes


def create_slide_sampler(
    settings: LocaliserSettings, slides: Sequence[AnnotatedSlide], run: TrainingRun
) -> TileSampler:
    """Index `slides` at `settings.model_mpp`, which must be set.

    The sampler has the annotations' classes, not the model's, so that each gets its own share.
    """
    if settings.method == "unet":
        raise InputError(
            f"U-Net learns from patches with masks, and {slides[0].source.folder} holds slides. "
            "Use `train supervised`, or another heatmap model."
        )
    assert settings.model_mpp
    tile_sets = cache_tile_sets(
        LabelledData(slides=slides),
        cell_um=settings.model_mpp * CELL_PX,
        patch_um=settings.model_mpp * settings.image_px,
        cache_directory=settings.cache_directory or run.reserve_temporary_path("tile-cache"),
        progress=run.progress,
    )
    run.add_data_digests(compute_cache_key([tile_set.content_key for tile_set in tile_sets]))
    classes = resolve_classes(settings.with_options(classes=()), list_label_names(tile_sets))
    return TileSampler(tile_sets, classes, uses_unlabelled=False)
