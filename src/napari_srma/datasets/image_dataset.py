"""The in-memory image dataset on which localisers, SRMA and adaptation all train."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np

from napari_srma.core.progress import Progress
from napari_srma.datasets.tiling import crop_random_square

ImageLoader = Callable[[], np.ndarray]

_MAX_BYTES = 4 << 30
_READ_BATCH_SIZE = 64


@dataclass(eq=False)
class ImageDataset:
    """uint8 images of shape (height, width, channel), which may differ in size."""

    images: list[np.ndarray]
    """The images that are held in memory."""
    overflow_loaders: Sequence[ImageLoader] = ()
    """Loaders of the remaining images, which are read again on each access."""

    def __len__(self) -> int:
        return len(self.images) + len(self.overflow_loaders)

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self.images):
            return self.images[index]
        return self.overflow_loaders[index - len(self.images)]()

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of all pixels."""
        digest = hashlib.sha256()
        for index in range(len(self)):
            digest.update(self[index].tobytes())
        return digest.hexdigest()

    def read_images(self, indices: Iterable[int]) -> list[np.ndarray]:
        indices = list(indices)
        if max(indices, default=-1) < len(self.images):
            return [self.images[index] for index in indices]
        with ThreadPoolExecutor() as executor:
            return list(executor.map(self.__getitem__, indices))

    def sample_crops(
        self, rng: np.random.Generator, indices: Iterable[int], side_px: int
    ) -> list[np.ndarray]:
        """Return one random square of `side_px` from each of the images `indices`."""
        return [crop_random_square(rng, image, side_px) for image in self.read_images(indices)]


def load_image_dataset(loaders: Sequence[ImageLoader], progress: Progress) -> ImageDataset:
    """Read every image once, so that a corrupt file fails now, and keep up to 4 GiB in memory."""
    images, digest, byte_count = [], hashlib.sha256(), 0
    progress.start_stage("Reading patches", len(loaders))
    with ThreadPoolExecutor() as executor:
        for batch in batched(loaders, _READ_BATCH_SIZE):
            for image in executor.map(lambda load: load(), batch):
                digest.update(image.tobytes())
                byte_count += image.nbytes
                if byte_count <= _MAX_BYTES:
                    images.append(image)
            progress.advance(len(batch))
    dataset = ImageDataset(images, loaders[len(images) :])
    dataset.digest = digest.hexdigest()  # Saves reading the overflow a second time.
    return dataset
