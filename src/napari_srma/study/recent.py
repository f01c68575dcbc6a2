"""The studies that the user opened last."""

import json
from contextlib import suppress
from pathlib import Path

from napari_srma.core.atomic_write import write_atomically
from napari_srma.io.results.corrections import get_corrections_directory
from napari_srma.study.study import is_study_directory

_MAX_STUDY_COUNT = 10


def _get_list_path() -> Path:
    return get_corrections_directory() / "recent-studies.json"


def _read_directories() -> list[Path]:
    with suppress(OSError, ValueError, KeyError, TypeError):  # A damaged list is started again.
        return list(map(Path, json.loads(_get_list_path().read_bytes())["directories"]))
    return []


def list_recent_studies() -> list[Path]:
    """List the directories that still hold a study, newest first."""
    return list(filter(is_study_directory, _read_directories()))


def add_recent_study(directory: Path) -> None:
    directories = list(dict.fromkeys([directory.resolve(), *_read_directories()]))
    content = {"format_version": 1, "directories": list(map(str, directories[:_MAX_STUDY_COUNT]))}
    with write_atomically(_get_list_path()) as temporary_path:
        temporary_path.write_text(json.dumps(content))
