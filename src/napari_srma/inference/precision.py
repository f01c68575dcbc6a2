"""The choice of the precision that a model runs in."""

import logging
import math
import threading

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch import Tensor

from napari_srma.core.grid import Grid
from napari_srma.core.maps import Precision
from napari_srma.models.devices import get_float_precision
from napari_srma.models.networks.cpu.convolution import has_onednn_kernels
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.networks.optimisation import optimise_network, supports_int8
from napari_srma.models.serialization import Model
from napari_srma.sample import SAMPLE_PATH
from napari_srma.slides.reader import open_slide

logger = logging.getLogger(__name__)

_MAX_MEAN_ERROR = 0.01
"""The probability that may move between classes. Labels change about 0.8 times as often."""
_MAX_FEATURE_ERROR = 0.08
_PROBE_PX, _BATCH_SIZE = 128, 4
_PROBE_CORNERS = [(1250, 900), (30, 400), (2560, 1250), (160, 1760)]
"""(x, y) in the sample slide: tumour and stroma, mucosa, a cleft beside muscle, and crypts."""
_STAIN_EXPONENTS = [(1, 1, 1), (0.5, 0.6, 0.5), (0.5, 1.3, 1), (1.4, 1.3, 1.1)]
"""Factors on the optical density of red, green and blue: unchanged, pale, pink and dark."""


def _read_probe_images(model: Model) -> Tensor:
    """Return restained squares of the bundled sample, as uint8 `(count, side, side, 3)`."""
    spec = model.spec
    side = spec.patch_px if spec.is_patch_wise else _PROBE_PX
    with open_slide(SAMPLE_PATH) as slide:
        step = (spec.mpp or slide.mpp) / slide.mpp
        squares = np.stack([slide.read(Grid(x, y, step, (side, side))) for x, y in _PROBE_CORNERS])
    exponents = np.array(_STAIN_EXPONENTS, np.float32)[:, None, None]
    if spec.is_patch_wise:  # A patch gives only one prediction, so each gets every stain.
        exponents = exponents[:, None]
    images = 255 * (squares / np.float32(255)) ** exponents
    return torch.from_numpy(images.round().astype(np.uint8).reshape(-1, side, side, 3))


@cached(
    LRUCache(64),
    key=lambda model, precision: (model.sha256, repr(model.spec), precision),
    lock=threading.Lock(),
)
@torch.inference_mode()
def measure_precision_error(model: Model, precision: Precision) -> float:
    """Return the mean difference from float32's class probabilities or CAMs on the sample.

    It is infinite if the features differ much, which saturated outputs would hide.
    """
    rgb = _read_probe_images(model)

    def predict_values(precision: Precision) -> tuple[Tensor, Tensor]:
        network = optimise_network(model.network, torch.device("cpu"), precision)
        if isinstance(network, Localiser):
            output = network.backbone(rgb)
            return output.maps.float(), network.normalise_cams(network.run_head(output))
        if not model.spec.is_patch_wise:
            features = network.extract_features(rgb)
            return features, network.classifier(features).softmax(dim=1)
        outputs = map(network.embed_and_classify, rgb.split(_BATCH_SIZE))
        features, logits = map(torch.cat, zip(*outputs, strict=True))
        return features, logits.softmax(dim=1)

    features, values = predict_values(precision)
    expected_features, expected_values = predict_values("float32")
    feature_error = float((features - expected_features).norm() / expected_features.norm())
    logger.info("%s changes the features of %s by %.3f", precision, model.name, feature_error)
    if not feature_error <= _MAX_FEATURE_ERROR:
        return math.inf
    differences = (values - expected_values).abs()
    is_cam = isinstance(model.network, Localiser)
    return float(differences.mean() if is_cam else differences.sum(dim=1).mean() / 2)


def _find_fast_precision(model: Model) -> Precision | None:
    """Return the precision in which this CPU runs `model` faster than in float32, if any."""
    if not has_onednn_kernels():
        return None
    if supports_int8(model.network):
        return "int8"
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return "bfloat16" if model.spec.is_transformer and has_bfloat16 else None


def select_precision(model: Model, device: torch.device, allow_reduced: bool) -> Precision:
    """Return the float type of `device`, or a faster one that is accurate enough for `model`.

    The choice depends on no slide or task, so a model's maps and features always match.
    """
    precision = _find_fast_precision(model) if allow_reduced and device.type == "cpu" else None
    if precision:
        error = measure_precision_error(model, precision)
        logger.info("%s changes the outputs of %s by %.4f on average", precision, model.name, error)
        if error <= _MAX_MEAN_ERROR:
            return precision
    return get_float_precision(device)
