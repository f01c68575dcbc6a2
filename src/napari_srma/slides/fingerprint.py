"""Content fingerprints that identify a slide independently of its name and path."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_SAMPLE_COUNT = 16
_SAMPLE_BYTES = 1 << 16


def hash_samples(size: object, samples: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join([repr(size).encode(), *samples])).hexdigest()[:32]


def compute_file_fingerprint(path: Path) -> str:
    """Hash the file's size and evenly spaced bytes. Pixels could vary with the decoder."""
    size, samples = path.stat().st_size, []
    with path.open("rb") as file:
        for offset in np.linspace(0, max(size - _SAMPLE_BYTES, 0), _SAMPLE_COUNT, dtype=np.int64):
            file.seek(int(offset))
            samples.append(file.read(_SAMPLE_BYTES))
    return hash_samples(size, samples)
