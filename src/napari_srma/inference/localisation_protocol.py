"""The paper's evaluation protocol for localisers: whole images, true-class CAMs, pooled pixels."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from napari_srma.analysis.evaluation.precision_recall import PrecisionRecallCurve
from napari_srma.datasets.labelled_patches import Patch
from napari_srma.models.networks.heads import HeadOutput
from napari_srma.models.networks.localiser import Localiser
from napari_srma.models.spec import ModelSpec

PROTOCOL_NOTE = (
    "PxAP follows the paper's protocol: each image's map is that of its true class, stretched to "
    "its own range (except for PixelCAM and U-Net), and all pixels are pooled. Heatmaps of slides "
    "are made differently."
)
_THRESHOLD_STEPS = 1000


@dataclass(frozen=True)
class ImageSample:
    rgb: np.ndarray
    mask: np.ndarray | None

    @classmethod
    def from_patch(cls, patch: Patch, spec: ModelSpec, mpp: float | None) -> "ImageSample":
        """Resize `patch` to the model's resolution, or to its training size if `mpp` is None."""
        rgb, mask = patch.read_for_model(spec, mpp), patch.read_mask()
        if mask is not None:
            mask = np.array(Image.fromarray(mask).resize((rgb.shape[1], rgb.shape[0])))
        return cls(rgb, mask)


def _normalise_min_max(cam: Tensor) -> Tensor:
    """Rescale `cam` to [0, 1]. A constant map becomes zeros."""
    return (cam - cam.min()) / (cam.max() - cam.min()).clamp(min=1e-30)


def compute_image_cam(
    head_output: HeadOutput, class_indices: list[int], shape: tuple[int, ...]
) -> np.ndarray:
    """Return the mean CAM of `class_indices` at `shape`. Raw CAMs are min-max normalised."""
    cam = head_output.cams[0, class_indices].mean(dim=0)
    if head_output.pixel_logits is None:
        cam = _normalise_min_max(cam)
    return functional.interpolate(cam[None, None], shape, mode="bilinear")[0, 0].cpu().numpy()


@torch.inference_mode()
def predict_image(network: Localiser, rgb: np.ndarray) -> HeadOutput:
    return network(torch.from_numpy(rgb).to(network.typical.device)[None])


def evaluate_sample(
    network: Localiser, sample: ImageSample, class_indices: list[int]
) -> tuple[int, PrecisionRecallCurve | None]:
    """Return the predicted class index, and the curve of the true classes' CAM against the mask."""
    head_output = predict_image(network, sample.rgb)
    predicted_index = int(head_output.compute_logits().argmax())
    if sample.mask is None:
        return predicted_index, None
    cam = compute_image_cam(head_output, class_indices, sample.mask.shape)
    return predicted_index, PrecisionRecallCurve.from_thresholds(cam, sample.mask, _THRESHOLD_STEPS)
