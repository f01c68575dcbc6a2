"""Statistics of a dense network's features on its training data, which judge a whole slide.

One square of another organ often resembles some square of the training tissue, so the atlas misses
it. The mean over a slide does not: noise cancels, and a consistent offset remains.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

FORMAT_VERSION = 1
STAGE_BOUNDARIES = 64, 192
"""Where a descriptor splits into the mean features of stage one, stage two and the decoder."""
_COVARIANCE_RIDGE = 0.02
_SCALE_RIDGE = 0.1
_MAX_FAMILIAR_LOG_ZOOM = 0.4
_MIN_TISSUE_FRACTION = 0.5
_MIN_SCALE_SLOPE = 0.5
_FOLD_COUNT = 4


def normalise_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` as float32, scaled to unit length along the last axis."""
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def _split_descriptors(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vectors for scale (stages one and two) and for novelty (stage two, decoder)."""
    stages = np.split(np.sqrt(descriptors), STAGE_BOUNDARIES, axis=-1)
    first, second, decoded = map(normalise_rows, stages)
    return np.concatenate([first, second], axis=-1), np.concatenate([second, decoded], axis=-1)


def convert_to_embeddings(descriptors: np.ndarray) -> np.ndarray:
    """Return the embeddings that `DenseNetwork.embed_and_classify` gives the same squares."""
    _, *stages = np.split(descriptors, STAGE_BOUNDARIES, axis=-1)
    return np.concatenate(list(map(normalise_rows, stages)), axis=-1)


def _classify(descriptors: np.ndarray, classifier: np.ndarray) -> np.ndarray:
    decoded = descriptors[..., STAGE_BOUNDARIES[-1] :]
    return (decoded @ classifier[:, :-1].T.astype(np.float32) + classifier[:, -1]).argmax(axis=-1)


def _fit_ridge(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the weights of a ridge regression, with the intercept last."""
    mean = inputs.mean(axis=0)
    centred = (inputs - mean).astype(float)
    penalty = _SCALE_RIDGE * np.square(centred).sum(axis=1).mean() + 1e-9
    gram = centred.T @ centred + penalty * np.eye(len(mean))
    weights = np.linalg.solve(gram, centred.T @ (targets - targets.mean()))
    return np.append(weights, targets.mean() - mean @ weights)


def _fit_scale(inputs: np.ndarray, log_zooms: np.ndarray) -> np.ndarray:
    """Regress `log_zooms` on `inputs`, and undo the shrinkage, which a slide's mean would keep.

    The weights are zero if the tissue does not reveal its scale.
    """
    folds = np.arange(len(inputs)) % _FOLD_COUNT
    predictions = np.empty(len(inputs))
    for fold in range(_FOLD_COUNT):
        weights = _fit_ridge(inputs[folds != fold], log_zooms[folds != fold])
        predictions[folds == fold] = inputs[folds == fold] @ weights[:-1] + weights[-1]
    slope, intercept = np.polyfit(log_zooms, predictions, 1)
    weights = _fit_ridge(inputs, log_zooms)
    weights[-1] -= intercept
    return weights / slope if slope > _MIN_SCALE_SLOPE else np.zeros_like(weights)


@dataclass(frozen=True)
class SlideComparison:
    """How the tissue of a slide differs from a model's training tissue."""

    class_fractions: np.ndarray
    """Each class's fraction of all compared squares; zero for classes without texture."""
    offset: float
    """The squared Mahalanobis length of the mean difference from the class means."""
    zoom: float
    """How much larger its structures appear than those in the training data."""


@dataclass(frozen=True)
class FeatureStatistics:
    """The field names are tensor keys in the model file."""

    classifier: np.ndarray
    """`(class, feature + 1 bias)`. A copy, since learning from corrections refits the model's."""
    is_textured: np.ndarray
    """bool of shape `(class,)`: false for glass and fat, which look alike in every organ."""
    class_means: np.ndarray
    whitening: np.ndarray
    """Maps differences from `class_means` to unit covariance on the training data."""
    scale_weights: np.ndarray
    """The linear estimator of the log zoom, with the intercept last."""
    format_version: np.ndarray = field(default_factory=lambda: np.array([FORMAT_VERSION]))

    def __post_init__(self) -> None:
        if self.format_version.tolist() != [FORMAT_VERSION]:
            raise TypeError(f"format_version={self.format_version} is not {FORMAT_VERSION}")

    @classmethod
    def from_views(
        cls,
        descriptors: np.ndarray,
        log_zooms: np.ndarray,
        classifier: np.ndarray,
        is_textured: np.ndarray,
    ) -> Self | None:
        """Fit on `descriptors` `(view, square, feature)` of views enlarged by exp(`log_zooms`).

        Returns None if fewer views hold textured tissue than there are dimensions.
        """
        scale_vectors, vectors = _split_descriptors(descriptors)
        class_indices = _classify(descriptors, classifier)
        is_tissue = is_textured[class_indices]
        has_tissue = is_tissue.mean(axis=1) >= _MIN_TISSUE_FRACTION
        if np.count_nonzero(has_tissue) < vectors.shape[-1]:
            return None
        weights = is_tissue[has_tissue] / is_tissue[has_tissue].sum(axis=1, keepdims=True)
        view_means = np.einsum("vs,vsf->vf", weights, scale_vectors[has_tissue])

        is_used = is_tissue & (np.abs(log_zooms) < _MAX_FAMILIAR_LOG_ZOOM)[:, None]
        vectors, class_indices = vectors[is_used], class_indices[is_used]
        one_hot = np.eye(len(classifier), dtype=np.float32)[class_indices]
        # One virtual square at the overall mean keeps the mean of an unseen class finite.
        class_sums = one_hot.T @ vectors + vectors.mean(axis=0)
        class_means = class_sums / (one_hot.sum(axis=0)[:, None] + 1)
        covariance = np.cov(vectors - class_means[class_indices], rowvar=False)
        ridge = max(_COVARIANCE_RIDGE * covariance.diagonal().mean(), 1e-8)
        precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
        return cls(
            classifier=classifier,
            is_textured=is_textured,
            class_means=class_means,
            whitening=np.linalg.cholesky(precision),
            scale_weights=_fit_scale(view_means, log_zooms[has_tissue]),
        )

    def compare_slide(self, descriptors: np.ndarray) -> SlideComparison | None:
        """Compare `descriptors` `(square, feature)`. Returns None without textured tissue."""
        class_indices = _classify(descriptors, self.classifier)
        is_tissue = self.is_textured[class_indices]
        if not is_tissue.any():
            return None
        scale_vectors, vectors = _split_descriptors(descriptors[is_tissue])
        difference = (vectors - self.class_means[class_indices[is_tissue]]).mean(axis=0)
        log_zoom = scale_vectors.mean(axis=0) @ self.scale_weights[:-1] + self.scale_weights[-1]
        class_counts = np.bincount(class_indices[is_tissue], minlength=len(self.classifier))
        return SlideComparison(
            class_fractions=class_counts / len(descriptors),
            offset=float(np.square(difference @ self.whitening.astype(np.float32)).sum()),
            zoom=float(np.exp(log_zoom)),
        )
