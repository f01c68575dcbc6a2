import gc
import os
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from support.builders import make_marker_image, write_darkness_model, write_tiff

from napari_srma.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_sessionstart():
    os.environ["NAPARI_CONFIG"] = ""  # napari's fixtures would reset the user's settings file.
    gc.set_threshold(50_000)  # With the default, collections take a tenth of the run.


def pytest_collection_finish():
    """Exempt the imported modules from every later collection."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports frozen objects as leaks at exit.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run all Qt tests in one xdist worker, since windows on one display interfere."""
    for item in items:
        if "qapp" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("windows"))


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("NAPARI_SRMA_DATA")
    if not directory:
        pytest.skip("NAPARI_SRMA_DATA does not point to the real data")
    return Path(directory)


@pytest.fixture(scope="session")
def unpack_dataset(data_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("data")

    def extract_archive(name):
        if not (root / name).exists():
            with zipfile.ZipFile(data_directory / f"{name}.zip") as archive:
                archive.extractall(root)
        return root / name

    return extract_archive


@pytest.fixture(scope="session")
def dark_model(tmp_path_factory):
    return write_darkness_model(tmp_path_factory.mktemp("model") / "dark.safetensors")


@pytest.fixture(scope="session")
def users_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("users")


@pytest.fixture
def user_directory(users_directory):
    # `tmp_path_factory.mktemp` lists all earlier directories on every call.
    return Path(tempfile.mkdtemp(dir=users_directory))


@pytest.fixture(autouse=True)
def models_directory(user_directory, monkeypatch):
    """Isolate each test from the user's model registry."""
    directory = user_directory / "kept models"
    monkeypatch.setenv("NAPARI_SRMA_MODELS", str(directory))
    return directory


@pytest.fixture(autouse=True)
def corrections_directory(user_directory, monkeypatch):
    """Isolate each test from the user's stored corrections."""
    directory = user_directory / "corrections"
    monkeypatch.setenv("NAPARI_SRMA_CORRECTIONS", str(directory))
    return directory


@pytest.fixture
def marker_slide_path(tmp_path):
    return write_tiff(tmp_path / "marker.tiff", make_marker_image(), levels=(1, 4))


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    return run_command
