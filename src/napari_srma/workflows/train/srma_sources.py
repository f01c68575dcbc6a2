"""SRMA's labelled source domains: patch directories and annotated slides, as patches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_srma.core.classes import ClassSet
from napari_srma.core.corrections import merge_class_sets
from napari_srma.core.errors import InputError
from napari_srma.core.label_sets import get_label_codes, parse_label
from napari_srma.core.progress import Progress
from napari_srma.datasets.image_dataset import ImageDataset
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.datasets.patch_groups import SourcePatches, check_source_labels
from napari_srma.datasets.recipe import DENSE_MPP, PATCH_UM, Source
from napari_srma.datasets.slide_patches import cut_labelled_patches
from napari_srma.datasets.tiles.cache import CACHE_CELL_PX, TILE_CELLS
from napari_srma.datasets.tiles.labels import list_label_names
from napari_srma.datasets.tiles.sources import LabelledData, cache_tile_sets, list_labelled_data
from napari_srma.models.spec import CELL_PX
from napari_srma.training.srma.labels import ClassMerger, LabelledSubset
from napari_srma.training.srma.settings import SrmaSettings
from napari_srma.workflows.train.setup import resolve_classes

_MIN_LABEL_COUNT = 4


def _list_usable_indices(source: Source, patches: Sequence[Patch]) -> np.ndarray:
    """Return the patches whose labels may be used. Those with a share of 0 count as unlabelled."""
    return np.flatnonzero([source.shares.get(patch.label, 1) for patch in patches])


class SourceDomains:
    """The patches of each source, and the classes that their labels map to.

    `merger.classes` are those that the labels distinguish, for the encoder and its classifiers.
    `dense_classes` also keep apart each of `original_classes`, which a continued model has.
    """

    def __init__(
        self,
        settings: SrmaSettings,
        cache_directory: Path,
        progress: Progress,
        original_classes: ClassSet | None = None,
    ) -> None:
        self._settings = settings
        # Copies, so that a source that is given twice is still two domains by identity.
        sources = [source.model_copy() for source in settings.sources]
        data = list_labelled_data(sources)
        side_um = settings.tile_px * settings.tile_mpp
        # Fine enough for the encoder and the dense stage, but a cached tile must hold one patch.
        cell_um = min(settings.tile_mpp * CACHE_CELL_PX, DENSE_MPP * CELL_PX)
        cell_um = max(cell_um, side_um / TILE_CELLS)
        tile_sets = cache_tile_sets(
            LabelledData(slides=data.slides),
            cell_um=cell_um,
            patch_um=PATCH_UM,
            cache_directory=cache_directory,
            progress=progress,
        )
        patch_labels = {patch.label for _, patches in data.patch_sources for patch in patches}
        classes = resolve_classes(settings, patch_labels | list_label_names(tile_sets))
        if original_classes:
            # A negation such as "benign" is a set of the original's classes, not a new one.
            positive_classes = tuple(x for x in classes if not parse_label(x.code)[1])
            classes = merge_class_sets(original_classes, ClassSet(positive_classes))
        patches_by_source = defaultdict(
            list, {id(source): patches for source, patches in data.patch_sources}
        )
        rng = np.random.default_rng(settings.seed)
        if tile_sets:
            progress.start_stage("Cutting patches from slides", len(tile_sets))
        for tile_set in tile_sets:
            patches_by_source[id(tile_set.source)] += cut_labelled_patches(
                tile_set, classes, cell_um=cell_um, side_um=side_um, rng=rng, progress=progress
            )
            progress.advance()
        self.source_patches = [(source, patches_by_source[id(source)]) for source in sources]
        self._check_sources(side_um)
        used_labels = {
            patches[index].label
            for source, patches in self.source_patches
            for index in _list_usable_indices(source, patches)
        }
        self.merger = ClassMerger(classes, used_labels, settings.merge)
        original_codes = original_classes.codes if original_classes else []
        dense_merger = ClassMerger(classes, [*used_labels, *original_codes], settings.merge)
        self.dense_classes = dense_merger.classes

    def _check_sources(self, side_um: float) -> None:
        for source_index, (source, patches) in enumerate(self.source_patches):
            if not patches:
                raise InputError(
                    f"No annotated region in {source.folder} fills a square of {side_um:.0f} µm. "
                    "Annotate larger regions."
                )
            check_source_labels(source, patches)
            usable_count = len(_list_usable_indices(source, patches))
            label_count = self._settings.get_label_count(source_index, usable_count)
            if label_count < _MIN_LABEL_COUNT:
                raise InputError(
                    f"Only {label_count} labelled patches of {source.folder} would be used. "
                    f"Each source needs at least {_MIN_LABEL_COUNT}."
                )

    @property
    def has_known_resolution(self) -> bool:
        return all(
            patch.mpp or source.mpp for source, patches in self.source_patches for patch in patches
        )

    def sample_subsets(
        self, datasets: Sequence[ImageDataset], run_index: int
    ) -> list[LabelledSubset]:
        """Sample the labels of one linear run from each source, without stratifying by class."""
        rng = np.random.default_rng([self._settings.seed, run_index])
        classes, subsets = self.merger.classes, []
        for source_index, (source, patches) in enumerate(self.source_patches):
            usable_indices = _list_usable_indices(source, patches)
            label_count = self._settings.get_label_count(source_index, len(usable_indices))
            indices = rng.permutation(usable_indices)[:label_count]
            labels = [patches[index].label for index in indices]
            codes_by_label = {
                label: get_label_codes(self.merger.map_label(label), classes)
                for label in set(labels)
            }
            allowed = [
                [code in codes_by_label[label] for code in classes.codes] for label in labels
            ]
            subsets.append(LabelledSubset(datasets[source_index], indices, np.array(allowed)))
        return subsets

    def list_labelled_patches(self, subsets: Sequence[LabelledSubset]) -> list[SourcePatches]:
        """Return the patches of `subsets` under their merged labels, by source and resolution."""
        source_patches = []
        for (source, patches), subset in zip(self.source_patches, subsets, strict=True):
            patches_by_mpp = defaultdict(list)
            for index in subset.indices:
                patches_by_mpp[patches[index].mpp or source.mpp].append(patches[index])
            source_patches += [
                self._merge_labels(source.with_options(mpp=mpp), same_resolution)
                for mpp, same_resolution in patches_by_mpp.items()
            ]
        return source_patches

    def _merge_labels(self, source: Source, patches: Sequence[Patch]) -> SourcePatches:
        merged = {
            label: self.merger.map_label(label) for label in {patch.label for patch in patches}
        }
        merged_source = source.with_options(
            shares={
                merged[label]: share for label, share in source.shares.items() if label in merged
            },
            outside_mask={
                merged[label]: self.merger.map_label(outside_label)
                for label, outside_label in source.outside_mask.items()
                if label in merged
            },
        )
        return merged_source, [replace(patch, label=merged[patch.label]) for patch in patches]
