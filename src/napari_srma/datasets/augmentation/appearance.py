"""Other laboratories' stains and scanners, simulated on batches on the training device.

Images are float RGB (batch, 3, height, width) from 0 to 255.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_srma.datasets.augmentation.stain import INVERSE_STAIN_MATRIX, STAIN_MATRIX

_NORMALISED_PROBABILITY = 0.2
_MACENKO_STAINS = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
_STANDARD_CONCENTRATIONS = np.array([1.7, 0.95])
_MAX_GAINS = np.array([4, 8])
_MIN_STAINED_DENSITY = 0.1
_MIN_STAIN_ANGLE = 0.15
_BLUR_RADIUS_PX = 3
_CLEARING_PROBABILITY, _UNMASKED_CLEARING_PROBABILITY = 0.3, 0.04
_CLEAR_VALUE = 240
_PIGMENT_PROBABILITY = 0.08
_THICK_SECTION_PROBABILITY = 0.15
_MAX_TISSUE_GREEN = 200
_PIGMENT_DENSITIES = np.array([[1, 1, 1], [0.45, 0.75, 1.1]])
"""Black and brown, as optical density."""


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float, count: int) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def _transform_channels(images: Tensor, matrices: np.ndarray) -> Tensor:
    """Multiply each pixel, as a row vector, by its image's matrix of `matrices` (batch, 3, 3)."""
    return (images.new_tensor(matrices).mT @ images.flatten(2)).view_as(images)


def _compute_macenko_matrices(densities: np.ndarray, target_stains: np.ndarray) -> np.ndarray:
    """Return matrices that map each image's own stains onto `target_stains` (batch, 2, 3).

    `densities` is a sample (batch, pixel, 3). As in published patch sets, the stains are estimated
    from one patch alone, which turns pale fat, mucin and glass vivid.
    """
    is_stained = densities.min(axis=2, keepdims=True) > _MIN_STAINED_DENSITY
    stained = np.where(is_stained, densities, densities.mean(axis=1, keepdims=True))
    _, eigenvectors = np.linalg.eigh(stained.mT @ stained)
    plane = eigenvectors[..., :0:-1].mT
    plane[:, 0] *= np.where(plane[:, 0].sum(axis=1) < 0, -1, 1)[:, None]
    plane[:, 1] *= np.where(plane[:, 1, 0] < 0, -1, 1)[:, None]  # Haematoxylin absorbs more red.
    projected = stained @ plane.mT
    low, high = np.percentile(np.arctan2(projected[..., 1], projected[..., 0]), [1, 99], axis=1)
    padding = np.maximum(_MIN_STAIN_ANGLE - (high - low), 0) / 2
    angles = np.stack([high + padding, low - padding], axis=1)
    unmix = np.linalg.pinv(np.stack([np.cos(angles), np.sin(angles)], axis=2) @ plane)
    concentrations = np.percentile(densities @ unmix, 99, axis=1).clip(min=0.01)
    gains = np.minimum(_STANDARD_CONCENTRATIONS / concentrations, _MAX_GAINS)
    return unmix @ (gains[..., None] * target_stains)


def simulate_stain(images: Tensor, rng: np.random.Generator, density_ranges: np.ndarray) -> Tensor:
    """Change the amount and hue of each stain. `density_ranges` (batch, 2) bound the strength."""
    count = len(images)
    densities = -torch.log((images + 1) / 256)
    matrices = np.exp(rng.uniform(*np.log(density_ranges).T))[:, None, None] * np.eye(3)
    spreads = rng.uniform(0.3, 1.1, (count, 1, 1))
    normalised = np.flatnonzero(rng.random(count) < _NORMALISED_PROBABILITY)
    if len(normalised):
        # The central half of the side is about one published patch.
        side = images.shape[-1]
        centre = slice(side // 4, 3 * side // 4, max(side // 40, 1))
        sample = densities[..., centre, centre].flatten(2).mT.cpu().numpy()[normalised]
        blend = rng.uniform(0, 0.8, (len(normalised), 1, 1))
        target_stains = blend * _MACENKO_STAINS + (1 - blend) * STAIN_MATRIX[:2]
        matrices[normalised] = _compute_macenko_matrices(sample.astype(float), target_stains)
        spreads[normalised] /= 2
    amounts = np.exp(spreads * rng.normal(0, (0.2, 0.35, 0.3), (count, 1, 3))).mT
    hues = STAIN_MATRIX + spreads * rng.normal(0, 0.06, (count, 3, 3))
    # An exponent above 1 darkens nuclei more than the rest.
    contrasts = images.new_tensor(_draw_log_uniform(rng, 0.75, 1.2, count))[:, None, None, None]
    densities = _transform_channels(
        densities.clamp(min=0) ** contrasts, matrices @ INVERSE_STAIN_MATRIX @ (amounts * hues)
    )
    return (256 * torch.exp(-densities) - 1).clamp(0, 255)


def _draw_noise_field(images: Tensor, rng: np.random.Generator, knot_spacing_px: float) -> Tensor:
    """Return smooth noise of about unit variance, of shape (1, height, width)."""
    side = images.shape[-1]
    knots = rng.normal(size=(1, 1, *(int(side / knot_spacing_px) + 2,) * 2))
    return functional.interpolate(images.new_tensor(knots), side, mode="bicubic")[0]


def simulate_pigment(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Add clusters of black or brown granules, such as carbon and haemosiderin, in place."""
    for index in np.flatnonzero(rng.random(len(images)) < _PIGMENT_PROBABILITY):
        granules = _draw_noise_field(images, rng, rng.uniform(1.5, 5))
        granules += 0.6 * _draw_noise_field(images, rng, 32) - rng.uniform(0.8, 1.8)
        colour = images.new_tensor(rng.dirichlet((0.5, 0.5)) @ _PIGMENT_DENSITIES)[:, None, None]
        is_tissue = images[index, 1] < _MAX_TISSUE_GREEN
        images[index] *= torch.exp(-(3 * granules * is_tissue).clamp(0, 2) * colour)
    return images


def simulate_clear_cytoplasm(images: Tensor, rng: np.random.Generator, masks: Tensor) -> Tensor:
    """Bleach all but the nuclei within `masks` (batch, 1, row, column) of some images, in place.

    A few images are bleached throughout, so that bleaching alone does not reveal the class.
    """
    draws = rng.random(len(images))
    for index in np.flatnonzero(draws < _CLEARING_PROBABILITY):
        image, mask = images[index], masks[index, None].float()
        if draws[index] < _UNMASKED_CLEARING_PROBABILITY:
            mask = torch.ones_like(mask)
        mask = functional.interpolate(mask, image.shape[-2:], mode="bilinear")[0]
        # Haematoxylin absorbs red, so nuclei are darker in red than their surroundings.
        red = image[None, :1]
        local_red = _apply_gaussian_blur(functional.avg_pool2d(image[None], 4), np.ones(1))[:, :1]
        contrast = (red - functional.interpolate(local_red, red.shape[-2:], mode="bilinear"))[0]
        cytoplasm = torch.sigmoid(5 * contrast / (contrast.std() + 1) + rng.uniform(0, 2.5))
        vacuoles = torch.sigmoid(3 * _draw_noise_field(images, rng, 4) + rng.uniform(0, 3))
        image.lerp_(
            image.new_tensor(_CLEAR_VALUE), rng.uniform(0.5, 0.9) * mask * cytoplasm * vacuoles
        )
    return images


def _apply_gaussian_blur(images: Tensor, sigmas_px: np.ndarray) -> Tensor:
    offsets = np.arange(-_BLUR_RADIUS_PX, _BLUR_RADIUS_PX + 1)
    kernels = np.exp(-(offsets**2) / (2 * sigmas_px[:, None] ** 2))
    weights = images.new_tensor(kernels / kernels.sum(axis=1, keepdims=True))
    weights = weights.repeat_interleave(3, dim=0)[:, None, None]
    planes = functional.pad(images.flatten(0, 1)[None], (_BLUR_RADIUS_PX,) * 4, "reflect")
    for kernel in (weights, weights.mT):
        planes = functional.conv2d(planes, kernel, groups=len(kernel))
    return planes.reshape(images.shape)


def simulate_thick_section(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Add out-of-focus planes and eosin to some images, in place.

    A thick section has both at once, which independent augmentations seldom combine.
    """
    indices = np.flatnonzero(rng.random(len(images)) < _THICK_SECTION_PROBABILITY).tolist()
    if not (count := len(indices)):
        return images
    densities = -torch.log((images[indices] + 1) / 256)
    defocused = _apply_gaussian_blur(densities, rng.uniform(1.2, 2.5, count))
    densities = densities.lerp(
        defocused, images.new_tensor(rng.uniform(0.2, 0.7, (count, 1, 1, 1)))
    )
    amounts = rng.uniform((0.7, 1.1, 1), (1.2, 2, 1), (count, 3))[..., None]
    densities = _transform_channels(densities, INVERSE_STAIN_MATRIX @ (amounts * STAIN_MATRIX))
    images[indices] = (256 * torch.exp(-densities) - 1).clamp(0, 255)
    return images


def simulate_scanner(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Vary focus, chroma resolution, haze, saturation, white balance and noise."""
    count = len(images)

    def draw_amounts(probability: float, low: float, high: float) -> Tensor:
        amounts = (rng.random(count) < probability) * rng.uniform(low, high, count)
        return images.new_tensor(amounts)[:, None, None, None]

    detail = images - _apply_gaussian_blur(images, rng.uniform(0.5, 1.2, count))
    chroma_detail = detail - detail.mean(dim=1, keepdim=True)
    detail_gains = draw_amounts(0.4, 0.2, 1.3) - draw_amounts(0.35, 0.3, 1)
    images = images + detail_gains * detail
    images -= draw_amounts(0.5, 0.3, 1) * (1 + detail_gains) * chroma_detail
    # A thick section scatters light, which lowers contrast against the local mean.
    local_means = functional.interpolate(
        functional.avg_pool2d(images, 16), images.shape[-2:], mode="bilinear"
    )
    images = images.lerp(local_means, draw_amounts(0.25, 0.05, 0.45))
    saturations = rng.uniform(0.65, 1.3, (count, 1, 1))
    illuminations = rng.uniform(0.88, 1.05, (count, 1, 1)) * np.exp(
        rng.normal(0, 0.015, (count, 1, 3))
    )
    images = _transform_channels(
        images, illuminations * (saturations * np.eye(3) + (1 - saturations) / 3)
    )
    generator = torch.Generator(images.device).manual_seed(int(rng.integers(2**63)))
    noise = torch.randn(images.shape, generator=generator, device=images.device)
    return images.addcmul_(noise, draw_amounts(0.25, 0, 4)).clamp_(0, 255)
