"""The dense network on a streaming encoder."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from napari_srma.models.networks.cpu.resnet import RowQueue, StreamingResNet, fold_batch_norm
from napari_srma.models.networks.dense import (
    BaseDenseNetwork,
    DenseMaps,
    DenseNetwork,
    upsample_context,
)


class StreamingDenseNetwork(BaseDenseNetwork):
    """Computes what `network` does, band by band. The decoder is float32 with any `encoder`."""

    def __init__(self, network: DenseNetwork, encoder: StreamingResNet) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, copy.deepcopy(network.classifier)
        self.margin_px = network.margin_px
        self._detail = fold_batch_norm(network.detail[0], network.detail[1])
        self._context = fold_batch_norm(network.context[0], network.context[1], has_relu=False)

    def iterate_maps(self, rgb: Tensor) -> Iterator[DenseMaps]:
        fine_queue = RowQueue()
        previous_context: list[Tensor] = []
        for bands, is_last in self.encoder.iterate_bands(rgb):
            first, fine, coarse = map(self.encoder.dequantise_band, bands, range(len(bands)))
            context = torch.cat([*previous_context, self._context(coarse)], dim=1)
            upsampled = upsample_context(context.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            # An outer row also depends on the adjacent band, unless it is at the image's edge.
            upsampled = upsampled[:, len(previous_context) : None if is_last else -1]
            previous_context = [context[:, -1:]]
            fine_queue.push(fine)
            features = self._detail(fine_queue.pop(upsampled.shape[1]), upsampled)
            yield DenseMaps(*(maps.permute(0, 3, 1, 2) for maps in (first, fine, features)))
