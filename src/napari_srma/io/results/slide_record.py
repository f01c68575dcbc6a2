"""A result directory's record.json: its inputs and checksums, written after all other files."""

import hashlib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from napari_srma.core.atomic_write import write_atomically
from napari_srma.io.results.result_directory import RECORD_FILENAME
from napari_srma.slides.scene_paths import get_file_path

TableColumns = dict[str, bool | int | float | str]


class SlideFileSignature(BaseModel, frozen=True):
    place: str
    """The SHA-256 of the slide's path, since directories may be named after patients."""
    identity: str
    """`Slide.fingerprint`."""
    size: int
    modified_ns: int

    @staticmethod
    def hash_path(path: Path) -> str:
        return hashlib.sha256(bytes(path.resolve())).hexdigest()

    @classmethod
    def from_path(cls, path: Path, slide_id: str) -> Self:
        file_path = get_file_path(path)
        paths = file_path.rglob("*") if file_path.is_dir() else [file_path]
        file_stats = [file.stat() for file in paths if file.is_file()]
        return cls(
            place=cls.hash_path(path),
            identity=slide_id,
            size=sum(file_stat.st_size for file_stat in file_stats),
            modified_ns=max(file_stat.st_mtime_ns for file_stat in file_stats),
        )


class EvaluationCounts(BaseModel, frozen=True):
    """A slide's confusion counts and score histograms, which can be pooled over slides."""

    confusion: dict[str, dict[str, int]]
    positives: list[int]
    negatives: list[int]


class SlideSummary(BaseModel, frozen=True):
    """A slide's result as a one-line `headline` and as the `columns` of a table row."""

    headline: str
    columns: TableColumns
    notice: str = ""
    counts: EvaluationCounts | None = None


class SlideRecord(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    slide: SlideFileSignature
    settings: dict[str, Any]
    """The settings that the map depends on."""
    extras: dict[str, Any]
    """The further settings that the heatmaps, measurements and scores depend on."""
    files: dict[str, str]
    """The SHA-256 of each result file, by relative path."""
    findings: SlideSummary

    def has_same_inputs(self, other: "SlideRecord") -> bool:
        """Return whether both maps come from one file, wherever it is, and equal settings."""
        moved_slide = self.slide.model_copy(update={"place": other.slide.place})
        return (moved_slide, self.settings) == (other.slide, other.settings)

    def verify_files(self, directory: Path) -> bool:
        try:
            return all(hash_file(directory / name) == sha256 for name, sha256 in self.files.items())
        except OSError:
            return False


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_record(directory: Path) -> SlideRecord | None:
    try:
        return SlideRecord.model_validate_json((directory / RECORD_FILENAME).read_bytes())
    except (OSError, ValueError):  # The caller then analyses the slide again.
        return None


def write_record(directory: Path, record: SlideRecord) -> None:
    with write_atomically(directory / RECORD_FILENAME) as temporary_path:
        temporary_path.write_text(record.model_dump_json(), "utf-8")
