"""Paths such as `a.czi#scene-2`, which address one scene of a file that holds several."""

import re
from pathlib import Path

_SCENE_NAME = re.compile(r"scene-([1-9][0-9]*)")


def format_scene_name(scene_number: int) -> str:
    return f"scene-{scene_number}"


def is_scene_name(name: str) -> bool:
    return _SCENE_NAME.fullmatch(name) is not None


def create_scene_path(path: Path, scene_number: int) -> Path:
    return Path(f"{path}#{format_scene_name(scene_number)}")


def split_scene_path(path: Path) -> tuple[Path, int | None]:
    """Return the file or directory of `path`, and the scene's number from 1, if it has one."""
    file_name, _, scene_name = path.name.rpartition("#")
    match = _SCENE_NAME.fullmatch(scene_name)
    if not (file_name and match) or path.exists():
        return path, None
    return path.with_name(file_name), int(match[1])


def get_file_path(path: Path) -> Path:
    """Return the file or directory that holds the slide at `path`."""
    return split_scene_path(path)[0]
