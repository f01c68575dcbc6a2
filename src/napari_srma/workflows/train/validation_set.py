"""The labelled directory on which training and adaptation select a checkpoint."""

from collections.abc import Collection
from pathlib import Path

from napari_srma.core.errors import InputError
from napari_srma.datasets.labelled_patches import Patch, list_patches


def list_validation_patches(directory: Path | None, rules: Collection[str]) -> list[Patch]:
    """List the patches in `directory`, if any, and check that they suit the selection `rules`."""
    if directory is None:
        if labelled_rules := {"b-cl", "b-loc"}.intersection(rules):
            raise InputError(
                f"Selecting by {min(labelled_rules)} needs a labelled directory for validation.",
                setting="valid",
            )
        return []
    patches = list_patches(directory)
    if "b-loc" in rules:
        check_validation_masks(directory, patches)
    return patches


def check_validation_masks(directory: Path | None, patches: Collection[Patch]) -> None:
    """Raise `InputError` unless the masks have both foreground and background, as PxAP needs."""
    has_foreground = has_background = False
    for patch in patches:
        mask = patch.read_mask()
        if mask is not None:
            has_foreground |= bool(mask.any())
            has_background |= not mask.all()
        if has_foreground and has_background:
            return
    raise InputError(
        f"Selecting by PxAP needs masks that outline something, and {directory} has none. "
        "Put them in masks/<class>/."
    )
