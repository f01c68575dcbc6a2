"""SRMA's labelled subsets, and the merging of the sources' classes into one set."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet, TissueClass
from napari_srma.core.errors import InputError
from napari_srma.core.label_sets import get_label_codes
from napari_srma.datasets.image_dataset import ImageDataset


@dataclass(frozen=True)
class LabelledSubset:
    """The images of one source whose labels may be used."""

    dataset: ImageDataset
    indices: np.ndarray
    allowed_classes: np.ndarray
    """bool (len(indices), class): true where the class is correct for the image."""


def sample_labelled_tiles(
    rng: np.random.Generator, subsets: Sequence[LabelledSubset], counts: np.ndarray, side_px: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return `counts[i]` tiles from each `subsets[i]`, and their allowed classes."""
    tiles, allowed = [], []
    for subset, count in zip(subsets, counts, strict=True):
        rows = rng.integers(len(subset.indices), size=count)
        tiles += subset.dataset.sample_crops(rng, subset.indices[rows], side_px)
        allowed.append(subset.allowed_classes[rows])
    return tiles, np.concatenate(allowed)


def _create_merged_class(parts: Sequence[TissueClass], codes: Sequence[str]) -> TissueClass:
    """Return a class with the joined `codes`, which matches every name of each of `parts`."""
    first, *others = parts
    if not others:
        return first
    other_names = [x.name.lower() if x.code in COLORECTAL_CLASSES.codes else x.name for x in others]
    return TissueClass(
        code="+".join(codes),
        name=" or ".join([first.name, *other_names]),
        colour=first.colour,
        synonyms=tuple(name for part in parts for name in (part.code, part.name, *part.synonyms)),
    )


class ClassMerger:
    """Merges the classes that `merge` names, and those that no label distinguishes.

    For example, Kather-16 alone cannot separate stroma from muscle. They become one class with the
    code "STR+MUS", so that no measurement takes it for stroma. A class that occurs in none of
    `labels` is dropped.
    """

    def __init__(
        self, source_classes: ClassSet, labels: Collection[str], merge: Mapping[str, str]
    ) -> None:
        self._source_classes = source_classes
        target_codes = self._resolve_merges(merge)
        label_codes = [
            {target_codes.get(code, code) for code in get_label_codes(label, source_classes)}
            for label in labels
        ]
        parts_by_membership = defaultdict(list)
        for part in sorted(source_classes, key=lambda part: part.code in target_codes):
            code = target_codes.get(part.code, part.code)
            membership = tuple(code in codes for codes in label_codes)
            if any(membership):
                parts_by_membership[membership].append(part)
        # A custom class that `merge` assigns to another, as in adenoma=TUM, is a kind of that one.
        subtype_codes = target_codes.keys() - COLORECTAL_CLASSES.codes
        self.classes = ClassSet(
            tuple(
                _create_merged_class(parts, [x.code for x in parts if x.code not in subtype_codes])
                for parts in parts_by_membership.values()
            )
        )
        if len(self.classes) < 2:
            raise InputError("The sources have only one class. Training needs at least two.")

    def _resolve_merges(self, merge: Mapping[str, str]) -> dict[str, str]:
        merged_codes = {}
        for name, target_name in merge.items():
            tissue_class = self._source_classes.find_class(name)
            target_class = self._source_classes.find_class(target_name)
            if not (tissue_class and target_class):
                raise InputError(
                    f"Cannot merge {name} into {target_name}: the sources' classes are "
                    f"{', '.join(self._source_classes.codes)}."
                )
            merged_codes[tissue_class.code] = target_class.code
        if chained_codes := merged_codes.keys() & merged_codes.values():
            raise InputError(
                f"{min(chained_codes)} is both merged and merged into. Merge each class directly "
                "into its final class."
            )
        return merged_codes

    def map_label(self, label: str) -> str:
        """Return `label` as codes of `classes` joined by "+"; empty if they were all dropped."""
        matches = map(self.classes.find_class, get_label_codes(label, self._source_classes))
        codes = {match.code for match in matches if match}
        return "+".join(code for code in self.classes.codes if code in codes)
