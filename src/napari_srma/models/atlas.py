"""A sample of a model's training embeddings, stored in its file for novelty detection."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from napari_srma.models.statistics import FeatureStatistics, normalise_rows

_NOVELTY_QUANTILE = 0.95
_BATCH_ROWS = 4096
_PREFIX = "statistics."


def _compute_nearest_distances(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the cosine distance from each unit row of `queries` to its nearest reference."""
    batches = np.array_split(queries, len(queries) // _BATCH_ROWS + 1)
    return np.concatenate([1 - (batch @ references.T).max(axis=1) for batch in batches])


@dataclass(frozen=True)
class Atlas:
    """The field names are tensor keys in the model file."""

    vectors: np.ndarray
    """Unit-length embeddings of shape `(count, dimension)`."""
    classes: np.ndarray
    """The class index of each row of `vectors`."""
    limit: np.ndarray
    """Shape `(1,)`: the 95th percentile of held-out tissue's distance to its nearest row."""
    he_fraction: np.ndarray | None = None
    """Shape `(1,)`: the fraction of the training tissue with the colours of H&E, if recorded."""
    statistics: FeatureStatistics | None = None
    """Only a dense model has them, and only while its encoder is unchanged."""

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> Self:
        """Invert `to_arrays`. Raises `TypeError` if a key is missing or unknown."""
        own_arrays = {key: array for key, array in arrays.items() if _PREFIX not in key}
        nested = {key.removeprefix(_PREFIX): arrays[key] for key in arrays.keys() - own_arrays}
        return cls(**own_arrays, statistics=FeatureStatistics(**nested) if nested else None)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = asdict(self)
        nested = {_PREFIX + key: array for key, array in (arrays.pop("statistics") or {}).items()}
        return {key: array for key, array in arrays.items() if array is not None} | nested

    @classmethod
    def from_embeddings(
        cls, vectors: np.ndarray, classes: np.ndarray, max_count: int = 1024
    ) -> Self:
        """Sample the atlas from the first half of `vectors`, and set `limit` on the second."""
        references, held_out = np.array_split(normalise_rows(vectors), 2)
        indices = np.linspace(0, len(references) - 1, min(max_count, len(references)), dtype=int)
        distances = _compute_nearest_distances(held_out, references[indices])
        limit = np.quantile(distances, [_NOVELTY_QUANTILE]).clip(min=1e-3)
        return cls(references[indices], classes[indices].astype(np.uint8), limit)

    def compute_novelty(self, vectors: np.ndarray) -> np.ndarray:
        """Return each unit row's nearest distance divided by `limit`. Above 1 means novel."""
        return _compute_nearest_distances(vectors, normalise_rows(self.vectors)) / self.limit
