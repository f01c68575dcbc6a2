"""Refining CAMs without masks.

A CAM marks only a structure's most discriminative parts. A ridge regression over all tiles, from
stain and texture to saliency, extends it to the rest of the structure.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from napari_srma.datasets.augmentation.stain import INVERSE_STAIN_MATRIX, OPTICAL_DENSITY_TABLE

_TEXTURE_SIGMA_PX, _NEIGHBOURHOOD_SIGMA_PX, _SMOOTHING_SIGMA_PX = 1.5, 8, 4
_RIDGE_PENALTY = 0.05
_APPEARANCE_WEIGHT = 1.2


def standardise_maps(maps: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(maps, dim=(-2, -1), keepdim=True, correction=0)
    return (maps - mean) / (deviation + 1e-4)


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def _compute_appearance_features(rgb: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Return centred features (cell, 8): each stain's amount and texture, local and blurred."""
    stains = cv2.transform(cv2.LUT(rgb, OPTICAL_DENSITY_TABLE), INVERSE_STAIN_MATRIX.T[:2])
    textures = np.abs(stains - _blur_image(stains, _TEXTURE_SIGMA_PX))
    local = cv2.resize(np.dstack([stains, textures]), shape[::-1], interpolation=cv2.INTER_AREA)
    neighbourhood = _blur_image(local, _NEIGHBOURHOOD_SIGMA_PX * shape[0] / len(rgb))
    features = torch.from_numpy(np.dstack([local, neighbourhood])).flatten(0, 1)
    return features - features.mean(dim=0)


def _compute_saliency(scores: Tensor, cams: Tensor) -> Tensor:
    """Combine the largest CAM and the margin between the top two scores, whatever the class."""
    top_score, second_score = scores.topk(2, dim=0).values
    return standardise_maps(
        standardise_maps(cams.amax(dim=0)) + standardise_maps(top_score - second_score)
    )


def _fit_rank_regression(features: Tensor, saliencies: list[Tensor]) -> Tensor:
    """Return the weights that predict a cell's saliency rank within its tile from `features`."""
    ranks = torch.cat(
        [
            (saliency.flatten().argsort().argsort() + 0.5) / saliency.numel() - 0.5
            for saliency in saliencies
        ]
    )
    scale = features.std(dim=0) + 1e-6
    features = features / scale
    covariance = features.T @ features / len(features) + _RIDGE_PENALTY * torch.eye(len(scale))
    return torch.linalg.solve(covariance, features.T @ ranks / len(features)) / scale


def refine_cams(images: list[np.ndarray], scores: list[Tensor], cams: list[Tensor]) -> list[Tensor]:
    """Return each tile's CAMs in the shape of its structures, with unchanged mean and variance."""
    saliencies = list(map(_compute_saliency, scores, cams))
    features_by_tile = [
        _compute_appearance_features(rgb, saliency.shape)
        for rgb, saliency in zip(images, saliencies, strict=True)
    ]
    weights = _fit_rank_regression(torch.cat(features_by_tile), saliencies)

    def refine_tile(rgb: np.ndarray, cam: Tensor, saliency: Tensor, features: Tensor) -> Tensor:
        predicted = standardise_maps((features @ weights).view_as(saliency))
        combined = (saliency + _APPEARANCE_WEIGHT * predicted).numpy()
        smoothed = _blur_image(combined, _SMOOTHING_SIGMA_PX * len(combined) / len(rgb))
        deviation, mean = torch.std_mean(cam, dim=(1, 2), keepdim=True, correction=0)
        return mean + deviation * standardise_maps(torch.from_numpy(smoothed))

    return list(map(refine_tile, images, cams, saliencies, features_by_tile))
