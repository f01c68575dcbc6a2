"""Atomic file writes: a failure or a crash leaves the previous content intact."""

import errno
import filecmp
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from napari_srma.core.errors import InputError, ResultExistsError


def _get_temporary_prefix(target: Path) -> str:
    return f".saving-{zlib.crc32(os.fsencode(target.name)):08x}-"


def remove_temporary_files(target: Path) -> None:
    """Remove the temporary directories that a killed process left beside or inside `target`."""
    siblings = target.parent.glob(f"{_get_temporary_prefix(target)}*")
    for directory in (*siblings, *target.glob("**/.saving-*")):
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def create_temporary_directory(target: Path) -> Iterator[Path]:
    """Yield a temporary directory beside `target`. An `OSError` is raised as `InputError`."""
    directory = target.parent / f"{_get_temporary_prefix(target)}{secrets.token_hex(4)}"
    try:
        # Not `tempfile`: on Windows, its owner-only access list stays with the files moved out.
        directory.mkdir(parents=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    except OSError as error:
        remedy = "Choose a writable directory, on a disk with free space."
        if error.errno == errno.ENAMETOOLONG:
            remedy = "Choose a shorter name."
        raise InputError(f"Cannot write {target}: {error.strerror or error}. {remedy}") from error


def check_writable(target: Path) -> None:
    """Raise `InputError` if `target` cannot be written. Call it before a long job starts."""
    with create_temporary_directory(target) as temporary_directory:
        (temporary_directory / target.resolve().name).write_bytes(b"probe")


def get_file_version(path: Path) -> tuple[int, int]:
    """Return `(modified_ns, size)`, for use as a cache key."""
    file_stat = path.stat()
    return file_stat.st_mtime_ns, file_stat.st_size


def sync_file(path: Path) -> None:
    """Flush `path` to disk. A full network disk may report its error only here."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def has_different_content(target: Path, temporary_path: Path) -> bool:
    return target.exists() and not filecmp.cmp(target, temporary_path, shallow=False)


@contextmanager
def write_atomically(target: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` when the block succeeds.

    Raises `ResultExistsError` if `target` has different content and `overwrite` is false.
    """
    with create_temporary_directory(target) as temporary_directory:
        temporary_path = temporary_directory / target.name
        yield temporary_path
        sync_file(temporary_path)
        if not overwrite and has_different_content(target, temporary_path):
            raise ResultExistsError(target)
        temporary_path.replace(target)
