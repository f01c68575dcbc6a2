"""Choosing training regions, balanced over classes and slides and biased towards errors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.datasets.tiles.cache import SMALL_REGION_FLAG, UNLABELLED, TileSet
from napari_srma.datasets.tiles.labels import build_label_table

UNLABELLED_STRATUM = "unlabelled"
SMALL_REGION_WEIGHT = 8
"""How many times a map cell of a small region counts, in sampling and in the loss."""

# A region's priority is its floor plus its error. Outlines hold some wrong cells, so their errors
# get little weight, whereas every error on a slide that is free of a class is a true one.
_OUTLINE_FLOOR, _DECLARATION_FLOOR = 0.3, 0.005
_PRIOR_ERROR_PER_FLOOR = 2

REGION_DTYPE = np.dtype(
    [
        ("tile_set", np.int32),
        ("tile", np.int32),
        ("label_value", np.uint8),
        ("stratum", np.int32),
        ("weight", np.float64),
        ("error_floor", np.float32),
    ]
)


def _list_strata(
    tile_set: TileSet, allowed: np.ndarray, label_value: int, classes: ClassSet
) -> Iterator[tuple[str, float]]:
    """Yield each stratum that a label value belongs to, with its error floor."""
    if not tile_set.is_slide:
        yield tile_set.name, _OUTLINE_FLOOR
    elif allowed.all():
        yield UNLABELLED_STRATUM, _OUTLINE_FLOOR
    elif label_value == UNLABELLED:
        yield "not " + "+".join(np.compress(~allowed, classes.codes)), _DECLARATION_FLOOR
    else:
        for code in np.compress(allowed, classes.codes):
            yield str(code), _OUTLINE_FLOOR


def _compute_weights(tile_set: TileSet, rows: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Weigh the regions of one tile set within one stratum."""
    values, areas = rows[:, 1].astype(int), rows[:, 2]
    if not tile_set.is_slide:
        return areas
    areas = np.where(values >= SMALL_REGION_FLAG, areas * SMALL_REGION_WEIGHT, areas)
    weights = np.where(values == UNLABELLED, areas, np.sqrt(areas)) / table[values].sum(axis=1)
    # A slide counts by the square root of its total, so that large slides do not dominate.
    return weights / np.sqrt(weights.sum())


class TileSampler:
    """The regions of all tile sets, each in a stratum: one label or class of one source."""

    def __init__(
        self, tile_sets: Sequence[TileSet], classes: ClassSet, *, uses_unlabelled: bool
    ) -> None:
        self.tile_sets, self.classes = tile_sets, classes
        self.label_tables = [build_label_table(tile_set, classes) for tile_set in tile_sets]
        stratum_indices: dict[tuple[int, str], int] = {}
        shares: list[float] = []
        parts = []
        for set_index, (tile_set, table) in enumerate(
            zip(tile_sets, self.label_tables, strict=True)
        ):
            values_by_stratum = defaultdict(list)
            for value in np.unique(tile_set.regions[:, 1]).astype(int):
                for stratum in _list_strata(tile_set, table[value], value, classes):
                    values_by_stratum[stratum].append(value)
            for (name, error_floor), values in values_by_stratum.items():
                key = id(tile_set.source), name
                if key not in stratum_indices:
                    stratum_indices[key] = len(shares)
                    is_used = uses_unlabelled or not tile_set.is_slide or name != UNLABELLED_STRATUM
                    shares.append(tile_set.source.shares.get(name, 1) if is_used else 0)
                rows = tile_set.regions[np.isin(tile_set.regions[:, 1], values)]
                part = np.zeros(len(rows), REGION_DTYPE)
                part["tile_set"], part["stratum"] = set_index, stratum_indices[key]
                part["tile"], part["label_value"] = rows[:, :2].T
                part["weight"] = _compute_weights(tile_set, rows, table)
                part["error_floor"] = error_floor
                parts.append(part)
        self._check_shares(stratum_indices)
        if not any(shares):
            raise InputError(
                "No labelled tissue has a share above 0. Check the labels and `shares`."
            )
        self.regions = np.concatenate(parts)
        self.stratum_shares = np.divide(shares, sum(shares))

    def _check_shares(self, stratum_indices: dict[tuple[int, str], int]) -> None:
        for source in (tile_set.source for tile_set in self.tile_sets):
            names = [name for source_id, name in stratum_indices if source_id == id(source)]
            if unknown := source.shares.keys() - names:
                raise InputError(
                    f"{source.folder} has no label '{min(unknown)}'. In `shares`, use one of: "
                    f"{', '.join(sorted(names))}."
                )

    def create_prior_errors(self) -> np.ndarray:
        """Return the error assumed for each region until the teacher has scored it."""
        return self.regions["error_floor"] * _PRIOR_ERROR_PER_FLOOR

    def normalise_weights(self, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Scale `weights` of the regions `indices` to probabilities with the strata's shares."""
        strata = self.regions["stratum"][indices]
        probabilities = weights / np.bincount(strata, weights)[strata] * self.stratum_shares[strata]
        return probabilities / probabilities.sum()

    def draw_regions(self, rng: np.random.Generator, count: int, errors: np.ndarray) -> np.ndarray:
        """Draw `count` region indices with replacement, given each region's latest error."""
        order = np.lexsort((rng.random(len(self.regions)), self.regions["stratum"]))
        weights = self.regions["weight"] * (self.regions["error_floor"] + errors)
        cumulative = self.normalise_weights(order, weights[order]).cumsum()
        # Systematic sampling gives each stratum its exact share.
        positions = (np.arange(count) + rng.random()) / count * cumulative[-1]
        return order[np.searchsorted(cumulative, positions, side="right")]
