import os

import pytest

from napari_srma.core.atomic_write import create_temporary_directory, write_atomically
from napari_srma.core.errors import InputError
from napari_srma.core.text import build_file_name, decode_file_name, sanitise_file_stem


@pytest.mark.parametrize("character", ["a", "病"])
def test_long_names_fit_and_stay_distinct(tmp_path, character):
    names = {build_file_name(character * 250 + ending, ".curve.png") for ending in "12"}
    for name in names:
        (tmp_path / name).touch()
    assert len(list(tmp_path.glob(f"{character * 50}*.curve.png"))) == 2
    assert build_file_name("a" * 251, ".png") == "a" * 251 + ".png"


@pytest.mark.parametrize(
    ("name", "expected_stem"), [("nul.svs", "nul_"), ("null.svs", "null"), ("a:\tb.svs", "a--b")]
)
def test_stem_is_valid_on_windows(name, expected_stem):
    assert sanitise_file_stem(name) == expected_stem


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_name_from_an_ascii_locale_is_decoded(encoding):
    assert (
        decode_file_name("Müller".encode(encoding).decode("ascii", "surrogateescape")) == "Müller"
    )


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a long name as an invalid one")
def test_too_long_output_name_is_rejected_with_remedy(tmp_path):
    with (
        pytest.raises(InputError, match="Choose a shorter name"),
        write_atomically(tmp_path / ("a" * 256)) as temporary_path,
    ):
        temporary_path.touch()
    assert not any(tmp_path.iterdir())


def test_staging_directory_has_default_permissions(tmp_path):
    """Python gives a directory of mode 0o700 an owner-only access list on Windows."""
    (tmp_path / "ordinary").mkdir()
    with create_temporary_directory(tmp_path / "result") as directory:
        assert directory.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
