import pickle
from pathlib import Path

import pytest

from napari_srma.core.errors import (
    GpuMemoryError,
    InputError,
    MissingResolutionError,
    ResultExistsError,
    UnreadableFileError,
)
from napari_srma.slides.backends.base import NotColourError
from napari_srma.slides.backends.image import ImageTooLargeError

ERRORS_AND_SETTINGS = [
    (InputError("Invalid."), None),
    (InputError("Invalid.", setting="origin", setting_value="slide"), "origin"),
    (MissingResolutionError("a.png", "the file gives none"), "mpp"),
    (UnreadableFileError(Path("a.svs"), "is damaged"), None),
    (ImageTooLargeError(Path("a.png"), "is too large", "Convert it."), None),
    (NotColourError(Path("a.tif"), "one channel"), None),
    (ResultExistsError(Path("results")), "overwrite"),
    (GpuMemoryError(), "device"),
]


@pytest.mark.parametrize(("error", "expected_setting"), ERRORS_AND_SETTINGS)
def test_error_names_no_flag_and_keeps_its_fields_when_pickled(error, expected_setting):
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (type(error), str(error), vars(error))
    assert restored.setting == expected_setting
    assert "--" not in str(restored)
