"""The work on one slide of a cohort. Jobs are pickled for workers, so they hold only data."""

import hashlib
import json
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import shapely

from napari_srma.core.atomic_write import check_writable, get_file_version, remove_temporary_files
from napari_srma.core.errors import InputError, ResultExistsError
from napari_srma.core.maps import Segmentation
from napari_srma.core.progress import Progress
from napari_srma.inference.pipeline import RegionSource
from napari_srma.io.results import result_directory as files
from napari_srma.io.results.heatmap_directory import save_heatmaps
from napari_srma.io.results.slide_record import (
    SlideFileSignature,
    SlideRecord,
    SlideSummary,
    hash_file,
    read_record,
    write_record,
)
from napari_srma.models import external
from napari_srma.models.registry import find_model, list_bundled_models
from napari_srma.slides.reader import open_slide
from napari_srma.slides.slide import Slide
from napari_srma.study.slide_store import SlideStore
from napari_srma.workflows.cam import cam, resolve_cam_models
from napari_srma.workflows.cohort.ground_truth import SlideTruth, get_truth_dependencies
from napari_srma.workflows.cohort.refresh import summarise_slide
from napari_srma.workflows.segment import load_tissue_predictor, segment
from napari_srma.workflows.settings import CamSettings, SegmentSettings

_UNRECORDED_SETTINGS = {"device", "tile_px", "allow_unsuitable"}
"""Changing these does not invalidate a saved result."""
_TAUGHT_SUFFIX = "-taught"
_get_package_version = cache(version)


@dataclass(frozen=True)
class SlideTask:
    slide_path: Path
    directory: Path
    slide_id: str | None = None
    """The slide that `directory` belongs to, if it is in a study."""
    truth: SlideTruth | None = None


class _SlideState(NamedTuple):
    slide: Slide
    store: SlideStore
    record: SlideRecord | None
    """Describes the saved results."""
    expected: SlideRecord
    """Describes the results that the job is to write."""


@lru_cache(64)
def _hash_model_file(path: Path, file_version: tuple[int, int]) -> str:
    return hash_file(path)


def _compute_model_digest(model: str | Path) -> list[str]:
    """Return the model's name, followed by the SHA-256 of each of its files."""
    path = find_model(model)
    paths = [external.find_weights_file(path)]
    if path.is_dir():
        paths.append(path / external.CONFIG_FILENAME)
    digests = (_hash_model_file(file.resolve(), get_file_version(file)) for file in paths)
    return [external.get_model_name(path), *digests]


def _compute_region_digest(region: RegionSource | None) -> str | None:
    if region is None:
        return None
    if isinstance(region, shapely.Geometry):
        return hashlib.sha256(region.wkb).hexdigest()
    return hash_file(Path(region))


def _get_portable_reference(model: str | Path) -> str | Path:
    """Return a bundled model's name, which every worker knows, or else an absolute path."""
    return model if model in list_bundled_models() else find_model(model).absolute()


def _is_complete(directory: Path, slide: Slide) -> bool:
    """Return whether `directory` holds results of `slide` in which every tile was read."""
    with suppress(InputError):
        summaries = list(map(files.read_summary, files.list_result_directories(directory)))
        return bool(summaries) and all(
            summary.slide_id == slide.fingerprint and not summary.unreadable_tiles
            for summary in summaries
        )
    return False


def _hash_result_files(directory: Path) -> dict[str, str]:
    paths = files.list_result_files(directory)
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}


def _is_reusable(record: SlideRecord, expected: SlideRecord, directory: Path, slide: Slide) -> bool:
    """Return whether `directory` holds the complete, unchanged results of the same inputs."""
    return (
        record.has_same_inputs(expected)
        and _is_complete(directory, slide)
        and record.files == _hash_result_files(directory)
    )


@dataclass(frozen=True, kw_only=True)
class SlideJob(ABC):
    settings: Any
    region: RegionSource | None = None
    overwrite: bool = False

    @abstractmethod
    def validate_settings(self) -> None:
        """Load the models, to raise once any `InputError` that every slide would raise."""

    @abstractmethod
    def _get_dependencies(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the `settings` and `extras` of a slide's `SlideRecord`."""

    @abstractmethod
    def _get_record_directory(self, store: SlideStore) -> Path: ...

    @abstractmethod
    def _analyse_slide(self, state: _SlideState, progress: Progress) -> None:
        """Write the results that `state.expected` describes."""

    def with_device(self, device: str) -> Self:
        return replace(self, settings=self.settings.with_options(device=device))

    def with_absolute_paths(self) -> Self:
        """Return a copy for a process with another working directory."""
        if isinstance(self.region, str | Path):
            return replace(self, region=Path(self.region).absolute())
        return self

    def _create_record(self, task: SlideTask, slide: Slide) -> SlideRecord:
        settings, extras = self._get_dependencies()
        settings["region"] = _compute_region_digest(self.region)
        settings["version"] = _get_package_version("napari-srma")
        extras["truth"] = get_truth_dependencies(task.directory, task.truth)
        # A JSON round trip makes these comparable with a record read from disk.
        settings, extras = json.loads(json.dumps([settings, extras], default=str))
        return SlideRecord(
            slide=SlideFileSignature.from_path(task.slide_path, slide.fingerprint),
            settings=settings,
            extras=extras,
            files={},
            findings=SlideSummary(headline="", columns={}),
        )

    def process_slide(self, task: SlideTask, progress: Progress) -> tuple[SlideSummary, str]:
        """Analyse the slide, reusing what is current. Returns as `summarise_slide` does."""
        with open_slide(task.slide_path, self.settings.mpp) as slide:
            if task.slide_id not in {None, slide.fingerprint}:
                raise InputError(f"{slide.name} changed during the run. Run it again.")
            store = SlideStore(task.directory, slide.fingerprint)
            expected = self._create_record(task, slide)
            with store.lock():
                directory = self._get_record_directory(store)
                record, summary = read_record(directory), store.read_summary()
                if (
                    record
                    and directory == store.directory
                    and {"truth": None} | record.extras == expected.extras
                    and (summary is None or summary.heatmap or summary.slide == slide.name)
                    and _is_reusable(record, expected, directory, slide)
                ):
                    return record.findings, store.get_work_version()
                remove_temporary_files(store.directory)
                check_writable(store.directory)
            self._analyse_slide(_SlideState(slide, store, record, expected), progress)
            findings, work_version = summarise_slide(store, slide, task.truth, progress)
        with store.lock():
            is_current = store.get_work_version() == work_version
            digests = _hash_result_files(directory) if is_current else {}
            write_record(
                directory, expected.model_copy(update={"files": digests, "findings": findings})
            )
        return findings, work_version


@dataclass(frozen=True, kw_only=True)
class CamJob(SlideJob):
    settings: CamSettings

    def validate_settings(self) -> None:
        for cam_model in resolve_cam_models(self.settings):
            cam_model.load_predictor(self.settings)

    def with_absolute_paths(self) -> Self:
        models = tuple(map(_get_portable_reference, self.settings.models))
        settings = self.settings.with_options(models=models)
        return replace(super().with_absolute_paths(), settings=settings)

    def _get_dependencies(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = self.settings.model_dump(exclude=_UNRECORDED_SETTINGS)
        settings["models"] = list(map(_compute_model_digest, self.settings.models))
        return settings, {}

    def _get_record_directory(self, store: SlideStore) -> Path:
        return store.heatmap_directory

    def _analyse_slide(self, state: _SlideState, progress: Progress) -> None:
        slide, store, record, expected = state
        if not (record and _is_reusable(record, expected, store.heatmap_directory, slide)):
            self.write_heatmaps(slide, store, progress)

    def write_heatmaps(self, slide: Slide, store: SlideStore, progress: Progress) -> None:
        """Replace the slide's heatmaps. Different ones go to the history, if that is allowed."""
        tissue_map = None
        with store.lock(), suppress(InputError):  # A damaged map, or another slide's, is not used.
            summary = store.read_summary()
            if summary and summary.matches_slide(slide.frame, slide.fingerprint):
                tissue_map = store.load_map()
        heatmaps = cam(
            slide,
            region=self.region,
            tissue_map=tissue_map,
            progress=progress,
            **dict(self.settings),
        )
        threshold = self.settings.threshold
        masks = {heatmap.record.model: heatmap.thresholded(threshold) for heatmap in heatmaps}
        progress.start_stage("Saving")
        with store.lock():
            directory, summary = store.heatmap_directory, store.read_summary()
            if summary and not summary.matches_slide(slide.frame, slide.fingerprint):
                if not self.overwrite:
                    raise ResultExistsError(store.directory)
                if not summary.heatmap:  # Another slide's map, outside a study.
                    directory = store.directory
            saved = self._load_saved_masks(directory) if _is_complete(directory, slide) else []
            is_single = len(saved) == len(masks) == 1
            is_different = any(
                mask.is_edited or not mask.has_same_prediction(masks[mask.record.model])
                if mask.record.model in masks
                else is_single
                for mask in saved
            )
            if is_different and not self.overwrite:
                raise ResultExistsError(directory)
            if is_different or {mask.record.model for mask in saved} != masks.keys():
                store.archive_heatmaps()
            save_heatmaps(heatmaps, directory, slide, threshold=threshold, overwrite=True)

    @staticmethod
    def _load_saved_masks(directory: Path) -> list[Segmentation]:
        with suppress(InputError):  # Damaged heatmaps are replaced.
            return list(map(files.load_result, files.list_result_directories(directory)))
        return []


@dataclass(frozen=True, kw_only=True)
class SegmentJob(SlideJob):
    settings: SegmentSettings
    measure: bool = False
    heatmaps: tuple[str | Path, ...] = ()

    def _create_cam_job(self) -> CamJob:
        settings = CamSettings(
            models=self.heatmaps,
            mpp=self.settings.mpp,
            device=self.settings.device,
            precision=self.settings.precision,
            allow_unsuitable=self.settings.allow_unsuitable,
        )
        return CamJob(settings=settings, region=self.region, overwrite=self.overwrite)

    def validate_settings(self) -> None:
        load_tissue_predictor(self.settings)
        if self.heatmaps:
            self._create_cam_job().validate_settings()

    def with_absolute_paths(self) -> Self:
        settings = self.settings.with_options(model=_get_portable_reference(self.settings.model))
        heatmaps = tuple(map(_get_portable_reference, self.heatmaps))
        return replace(super().with_absolute_paths(), settings=settings, heatmaps=heatmaps)

    def _get_dependencies(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = self.settings.model_dump(exclude=_UNRECORDED_SETTINGS)
        settings["model"] = _compute_model_digest(self.settings.model)
        heatmaps = list(map(_compute_model_digest, self.heatmaps))
        return settings, {"measure": self.measure, "heatmaps": heatmaps}

    def _get_record_directory(self, store: SlideStore) -> Path:
        return store.directory

    @staticmethod
    def _is_taught_map(
        saved: Segmentation, record: SlideRecord | None, expected: SlideRecord
    ) -> bool:
        """Return whether the user taught `saved` from the map that `expected` describes."""
        model_name, *digests = expected.settings["model"]
        if not saved.record.model.endswith(_TAUGHT_SUFFIX) or saved.record.model_sha256 in digests:
            return False
        if record and record.settings.get("model", [""])[0] == model_name:
            return record.settings | {"version": ""} == expected.settings | {"version": ""}
        return saved.record.model == model_name + _TAUGHT_SUFFIX

    def _reuse_map(self, state: _SlideState) -> bool:
        """Return whether the saved map is current. If so, rewrite any export that is missing."""
        slide, store, record, expected = state
        try:
            saved = store.load_map()
        except InputError:
            return False
        if saved is None:
            return False
        prediction_path = store.directory / files.PREDICTION_FILENAME
        is_current = (
            record is not None
            and record.has_same_inputs(expected)
            and not saved.record.unreadable_tiles
            and saved.record.smoothed == self.settings.smooth
            and saved.record.mpp == slide.mpp
            and saved.record.model_sha256 in expected.settings["model"]
            and record.files.get(prediction_path.name) == hash_file(prediction_path)
        )
        if not (is_current or self._is_taught_map(saved, record, expected)):
            return False
        if record is None or not record.verify_files(store.directory):
            store.save_map(saved, slide)
        return True

    def _analyse_slide(self, state: _SlideState, progress: Progress) -> None:
        slide, store = state.slide, state.store
        with store.lock():
            is_reused = self._reuse_map(state)
        if not is_reused:
            result = segment(slide, region=self.region, progress=progress, **dict(self.settings))
            progress.start_stage("Saving")
            with store.lock():
                # The user may have taught the map while the model ran.
                if not self._reuse_map(state):
                    self._save_map(result, slide, store)
        if self.measure:
            with store.lock():
                store.enable_measuring()
        if self.heatmaps:
            self._create_cam_job().write_heatmaps(slide, store, progress)

    def _save_map(self, result: Segmentation, slide: Slide, store: SlideStore) -> None:
        """Save `result`. Heatmaps that accompanied a different map go to the history."""
        is_replaced = False
        with suppress(InputError):
            saved = files.load_result(store.directory)
            is_replaced = not (saved.record.heatmap or saved.has_same_prediction(result))
        store.save_map(result, slide, overwrite=self.overwrite)
        if is_replaced:
            store.archive_heatmaps()
