"""Training a tissue model on annotated slides and labelled patches."""

from pathlib import Path

from napari_srma.core.classes import ClassSet
from napari_srma.core.progress import Progress
from napari_srma.datasets.tiles.cache import compute_cache_key
from napari_srma.datasets.tiles.labels import list_label_names
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.datasets.tiles.sources import cache_tile_sets, list_labelled_data
from napari_srma.datasets.tiles.split import choose_held_out_slides
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.registry import is_model_reference
from napari_srma.models.serialization import Model, load_model
from napari_srma.training.atlas import build_atlas_from_mosaics
from napari_srma.training.run import TrainingRun
from napari_srma.training.schedule import Schedule
from napari_srma.training.srma.labels import ClassMerger
from napari_srma.training.supervised.method import SupervisedMethod
from napari_srma.training.supervised.settings import TrainSettings
from napari_srma.workflows.train.setup import (
    load_pretrained_weights,
    resolve_classes,
)
from napari_srma.workflows.validate_slides import score_slides


def _choose_classes(settings: TrainSettings, labels: set[str]) -> ClassSet:
    """Merge the classes that no label separates, as their split would be arbitrary.

    They stay separate if `settings.classes` lists them, or the pretrained model has learnt them.
    """
    classes = resolve_classes(settings, labels=labels)
    is_continued = (
        is_model_reference(settings.pretrained)
        and load_model(settings.pretrained).spec.classes.codes == classes.codes
    )
    if settings.classes or is_continued:
        return classes
    return ClassMerger(classes, labels, merge={}).classes


def train_supervised(
    settings: TrainSettings,
    out: str | Path,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Model:
    """Train a tissue model, write it to `out` and return it. A stopped run resumes.

    If slides were held out, `model.spec.history[-1]["validation"]` has their pooled scores.
    Raises `InputError` for unusable data or settings, and `ResultExistsError` if `out` exists
    and `overwrite` is false.
    """
    run = TrainingRun(settings, out, overwrite=overwrite, progress=progress)
    data = list_labelled_data(settings.sources)
    tile_sets = cache_tile_sets(
        data,
        cell_um=settings.cell_um,
        patch_um=settings.patch_um,
        cache_directory=settings.cache_directory or run.reserve_temporary_path("tile-cache"),
        progress=run.progress,
    )
    run.add_data_digests(compute_cache_key([tile_set.content_key for tile_set in tile_sets]))
    classes = _choose_classes(settings, list_label_names(tile_sets))
    held_out = choose_held_out_slides(tile_sets, classes, settings.valid_fraction, settings.seed)
    sampler = TileSampler(
        [tile_set for index, tile_set in enumerate(tile_sets) if index not in held_out],
        classes,
        uses_unlabelled=settings.self_training > 0,
    )
    spec = settings.create_model_spec(classes)
    run.seed_torch()
    network = DenseNetwork(spec)
    history = load_pretrained_weights(settings.pretrained, spec, network)

    method = SupervisedMethod(network, sampler, settings, run.progress)
    losses = run.train(method, Schedule(settings.steps, settings.learning_rate, settings.seed))
    atlas = build_atlas_from_mosaics(method, settings.steps, run.progress)

    entry = run.create_history_entry("supervised", losses)
    if held_out:
        candidate_path = run.reserve_temporary_path("candidate.safetensors")
        run.save_model(spec, network, history, path=candidate_path)
        slides = [data.slides[index] for index in sorted(held_out)]
        scores = score_slides(slides, candidate_path, settings.device, run.progress)
        # Slide names may identify patients, and model files get shared.
        entry["validation"] = scores.model_dump(mode="json", exclude={"per_slide", "notes"})
    run.save_model(spec, network, (*history, entry), atlas=atlas)
    return run.finish()
