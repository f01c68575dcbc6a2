"""SRMA's dense stage: distilling the patch classifier into a fully convolutional network."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, compress
from pathlib import Path

import numpy as np
import torch

from napari_srma.core.classes import ClassSet
from napari_srma.core.progress import Progress
from napari_srma.datasets.labelled_patches import InMemoryPatch
from napari_srma.datasets.patch_groups import OVERSAMPLING, SourcePatches
from napari_srma.datasets.recipe import DENSE_MPP, Source
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.datasets.tiles.sources import LabelledData, cache_tile_sets
from napari_srma.datasets.tiling import resize_image, split_into_squares
from napari_srma.inference.predictors.patch import PatchPredictor
from napari_srma.models.networks.dense import DenseNetwork
from napari_srma.models.registry import is_model_reference
from napari_srma.models.serialization import Model, load_model
from napari_srma.training.atlas import build_atlas_from_mosaics
from napari_srma.training.precision import use_mixed_precision
from napari_srma.training.run import TrainingRun
from napari_srma.training.schedule import Schedule
from napari_srma.training.srma.retention import OriginalTeacher, RetentionMethod, build_class_matrix
from napari_srma.training.srma.settings import SrmaSettings
from napari_srma.training.supervised.method import SupervisedMethod
from napari_srma.training.supervised.settings import TrainSettings
from napari_srma.workflows.train.setup import copy_matching_weights

_MAX_TILES = 4000
_TILE_MPP = DENSE_MPP / OVERSAMPLING
_TEACHER_BATCH_SIZE = 64
_MIN_CONFIDENCE = 0.8
_MIN_TILES_PER_CLASS = 10
_TARGET_SAMPLING_WEIGHT = 0.5
"""The sampling weight of each class of the target. A source's label has 1 by default."""
_FINE_TUNING_LEARNING_RATE = 3e-4


def _read_target_tiles(
    target_patches: Sequence[SourcePatches], side_um: float, seed: int, progress: Progress
) -> list[np.ndarray]:
    candidates = [(source, patch) for source, patches in target_patches for patch in patches]
    progress.start_stage("Labelling the target", min(len(candidates), _MAX_TILES))
    tiles: list[np.ndarray] = []
    for index in np.random.default_rng(seed).permutation(len(candidates)):
        source, patch = candidates[index]
        rgb = patch.read_scaled(source.mpp, _TILE_MPP, side_um)
        tiles += split_into_squares(rgb, round(side_um / _TILE_MPP))
        progress.advance()
        if len(tiles) >= _MAX_TILES:
            break
    return tiles


def _classify_by_original(
    teacher: OriginalTeacher, tiles: Sequence[np.ndarray], progress: Progress
) -> np.ndarray:
    """Return the code of the class with the highest mean probability in each tile."""
    side_px, device = len(tiles[0]) * _TILE_MPP / teacher.mpp, teacher.class_matrix.device
    class_indices = []
    for batch in batched(tiles, _TEACHER_BATCH_SIZE):
        inputs = [
            resize_image(tile, (side_px, side_px), multiple_px=DenseNetwork.stride_px)
            for tile in batch
        ]
        with use_mixed_precision(device, includes_cpu=True):
            probabilities = teacher(torch.from_numpy(np.stack(inputs)).to(device))
        class_indices += probabilities.mean(dim=(2, 3)).argmax(dim=1).tolist()
        progress.advance(0)
    return np.take(teacher.classes.codes, class_indices)


def pseudo_label_target(
    target_patches: Sequence[SourcePatches],
    classifier: PatchPredictor,
    teacher: OriginalTeacher | None,
    seed: int,
    progress: Progress,
) -> list[SourcePatches]:
    """Return one source of target tiles for each class.

    A tile gets the class that `classifier` is confident of. But if `teacher` finds a class in it
    that `classifier` lacks, its label allows every class, so that only `teacher` supervises it.
    """
    spec = classifier.spec
    tiles = _read_target_tiles(target_patches, spec.patch_px * spec.required_mpp, seed, progress)

    def create_source(is_selected: np.ndarray, label: str, weight: float) -> SourcePatches:
        source = Source(folder="target", mpp=_TILE_MPP, shares={label: weight})
        return source, [
            InMemoryPatch.from_rgb(source.folder, tile, mpp=_TILE_MPP, label=label)
            for tile in compress(tiles, is_selected)
        ]

    inputs = [resize_image(tile, (spec.patch_px, spec.patch_px)) for tile in tiles]
    probabilities = classifier.predict_probabilities(inputs, progress.create_silent_child())
    is_confident = probabilities.numpy() > _MIN_CONFIDENCE
    sources = []
    if teacher:
        original_codes = _classify_by_original(teacher, tiles, progress)
        is_confident &= np.isin(original_codes, spec.classes.codes)[:, None]
        sources += [
            create_source(original_codes == code, "+".join(teacher.classes.codes), 1)
            for code in np.setdiff1d(original_codes, spec.classes.codes)
        ]
    return sources + [
        create_source(is_selected, code, _TARGET_SAMPLING_WEIGHT)
        for code, is_selected in zip(spec.classes.codes, is_confident.T, strict=True)
        if is_selected.sum() >= _MIN_TILES_PER_CLASS
    ]


def _load_pretrained_decoder(network: DenseNetwork, classes: ClassSet, name: str) -> bool:
    """If `name` is a dense model, copy it with the classifier rows of `classes` and return true."""
    pretrained = load_model(name) if is_model_reference(name) else None
    if pretrained is None or not isinstance(pretrained.network, DenseNetwork):
        return False
    classifier = {key: tensor.clone() for key, tensor in network.classifier.state_dict().items()}
    for row, is_part in enumerate(build_class_matrix(pretrained.spec.classes, classes).bool()):
        if is_part.any():
            for key, tensor in pretrained.network.classifier.state_dict().items():
                classifier[key][row] = tensor[is_part].mean(dim=0)
    copy_matching_weights(network, pretrained.network)
    network.classifier.load_state_dict(classifier)
    return True


def train_dense_model(
    run: TrainingRun,
    settings: SrmaSettings,
    encoder: Model,
    source_patches: Sequence[SourcePatches],
    *,
    teacher: OriginalTeacher | None,
    cache_directory: Path,
    time_limit_seconds: float | None,
) -> Model:
    """Train a decoder on the first three stages of `encoder`, on mosaics of `source_patches`.

    With a `teacher`, the model has its classes and its resolution.
    """
    dense_settings = TrainSettings(
        sources=settings.sources,
        model_mpp=teacher.mpp if teacher else DENSE_MPP,
        blocks=settings.blocks[:3],
        seed=settings.seed,
    )
    batch_size = run.distributed.get_local_batch_size(dense_settings.batch)
    dense_settings = dense_settings.with_options(batch=batch_size)
    classes = teacher.classes if teacher else encoder.spec.classes
    tile_sets = cache_tile_sets(
        LabelledData(patch_sources=source_patches),
        cell_um=dense_settings.cell_um,
        patch_um=dense_settings.patch_um,
        cache_directory=cache_directory,
        progress=run.progress,
    )
    spec = dense_settings.create_model_spec(classes)
    run.seed_torch()
    network = DenseNetwork(spec)
    is_fine_tuning = _load_pretrained_decoder(network, classes, settings.pretrained)
    copy_matching_weights(network, encoder.network)
    sampler = TileSampler(tile_sets, classes, uses_unlabelled=False)
    arguments = network, sampler, dense_settings, run.progress
    method = (
        RetentionMethod(*arguments, teacher=teacher) if teacher else SupervisedMethod(*arguments)
    )
    method.stage_name = "Fitting it to whole slides"
    schedule = Schedule(
        settings.dense_steps,
        _FINE_TUNING_LEARNING_RATE if is_fine_tuning else dense_settings.learning_rate,
        settings.seed,
        time_limit_seconds=time_limit_seconds,
    )
    losses = run.train(method, schedule, checkpoint_suffix="dense.checkpoint")
    atlas = build_atlas_from_mosaics(method, len(losses), run.progress)
    return replace(encoder, spec=spec, network=network, atlas=atlas)
