"""Measuring a dense network's `FeatureStatistics` on restained and rescaled training tiles."""

from itertools import batched

import numpy as np
import torch
from PIL import Image

from napari_srma.core.classes import BACKGROUND_CLASS
from napari_srma.core.progress import Progress
from napari_srma.datasets.augmentation.appearance import simulate_scanner, simulate_stain
from napari_srma.datasets.tiles.cache import CACHE_CELL_PX, LABEL_PX, TILE_PX
from napari_srma.datasets.tiles.sampler import TileSampler
from napari_srma.models.networks.dense import DenseNetwork, fuse_batch_norms
from napari_srma.models.spec import CELL_PX, EMBEDDING_CELL_PX
from napari_srma.models.statistics import FeatureStatistics

_MAX_VIEW_COUNT = 2400
_MIN_VIEW_COUNT = 600
_VIEW_PX = 6 * EMBEDDING_CELL_PX
_BATCH_SIZE = 8
_LOG_ZOOM_LIMITS = 0.85, 0.85, 0.3
"""Successive batches vary their zoom within these."""
_CACHE_LOG_ZOOM = 0.08
"""Cached tiles are resampled twice, and softer tissue looks this much larger than a slide's."""
_DENSITY_RANGE = 0.55, 2.2
"""Wider than in training, so that a thick or a pale section is not taken for another organ."""
_UNTEXTURED_CODES = BACKGROUND_CLASS.code, "ADI"


def _cut_view(
    sampler: TileSampler, region: np.void, zoom: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a view around a random point of `region`, enlarged by `zoom`."""
    rgb, values = sampler.tile_sets[region["tile_set"]].read_tile(region["tile"])
    is_ignored = ~sampler.label_tables[region["tile_set"]].any(axis=1)[values]
    rgb[is_ignored.repeat(LABEL_PX, axis=0).repeat(LABEL_PX, axis=1)] = 255
    side = round(_VIEW_PX * CACHE_CELL_PX / CELL_PX / zoom)
    centre = rng.choice(np.argwhere(values == region["label_value"])) * LABEL_PX
    top, left = (centre - side // 2).clip(0, max(TILE_PX - side, 0))
    padding = [(0, max(side - TILE_PX, 0))] * 2 + [(0, 0)]
    crop = np.pad(rgb[top : top + side, left : left + side], padding, "symmetric")
    return np.asarray(Image.fromarray(crop).resize((_VIEW_PX,) * 2, Image.Resampling.BICUBIC))


@torch.inference_mode()
def compute_view_descriptors(
    network: DenseNetwork, sampler: TileSampler, view_count: int, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return descriptors `(view, square, feature)` of training views, and each one's log zoom."""
    network, rng = fuse_batch_norms(network), np.random.default_rng(0)
    device = next(network.parameters()).device
    region_indices = sampler.draw_regions(rng, view_count, sampler.create_prior_errors())
    progress.start_stage("Measuring the training tissue", view_count)
    descriptors, log_zooms = [], []
    for index, batch in enumerate(batched(rng.permutation(region_indices), _BATCH_SIZE)):
        limit = _LOG_ZOOM_LIMITS[index % len(_LOG_ZOOM_LIMITS)]
        log_zooms.append(rng.uniform(-limit, limit, len(batch)))
        views = [
            _cut_view(sampler, region, zoom, rng)
            for region, zoom in zip(
                sampler.regions[list(batch)], np.exp(log_zooms[-1]), strict=True
            )
        ]
        rgb = torch.from_numpy(np.stack(views)).to(device)
        if index % 4:
            images = rgb.permute(0, 3, 1, 2).float()
            images = simulate_stain(images, rng, np.tile(_DENSITY_RANGE, (len(batch), 1)))
            rgb = simulate_scanner(images, rng).round().byte().permute(0, 2, 3, 1).contiguous()
        # The outer squares see the padding.
        inner_cells = slice(EMBEDDING_CELL_PX // CELL_PX, (_VIEW_PX - EMBEDDING_CELL_PX) // CELL_PX)
        _, squares = network.extract_descriptors(rgb, inner_cells, inner_cells)
        descriptors.append(squares.flatten(2).mT.cpu().numpy())
        progress.advance(len(batch))
    return np.concatenate(descriptors), np.concatenate(log_zooms)


def measure_feature_statistics(
    network: DenseNetwork, sampler: TileSampler, trained_view_count: int, progress: Progress
) -> FeatureStatistics | None:
    """Return the statistics, or None if they would add much to a run of `trained_view_count`."""
    view_count = min(trained_view_count // 2, _MAX_VIEW_COUNT)
    if view_count < _MIN_VIEW_COUNT:
        return None
    descriptors, log_zooms = compute_view_descriptors(network, sampler, view_count, progress)
    assert network.classifier.bias is not None
    classifier = torch.column_stack([network.classifier.weight.flatten(1), network.classifier.bias])
    is_textured = ~np.isin(sampler.classes.codes, _UNTEXTURED_CODES)
    return FeatureStatistics.from_views(
        descriptors, log_zooms + _CACHE_LOG_ZOOM, classifier.detach().cpu().numpy(), is_textured
    )
