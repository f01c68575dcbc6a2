"""The quality check of one run, on the pixels and features that the model has computed anyway."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from napari_srma.analysis.quality import reasons
from napari_srma.analysis.quality.artefacts import DetectedArtefacts, detect_artefacts
from napari_srma.analysis.quality.colour import check_colours
from napari_srma.analysis.quality.stain import MIN_HE_FRACTION
from napari_srma.core.errors import UnsuitableSlideError
from napari_srma.core.maps import RunRecord
from napari_srma.core.quality import NO_ARTEFACT, ArtefactKind, Quality, measure_artefact_areas
from napari_srma.inference.predictors.base import Predictor
from napari_srma.inference.scale_check import measure_rescaled_zoom
from napari_srma.inference.score_accumulator import ScoreAccumulator
from napari_srma.models.statistics import convert_to_embeddings, normalise_rows
from napari_srma.slides.slide import Slide

if TYPE_CHECKING:
    from napari_srma.inference.engine import ScoredTile
    from napari_srma.inference.pipeline import PreparedSlide
    from napari_srma.inference.predictors.dense import ConvolutionalPredictor
    from napari_srma.models.serialization import Model

logger = logging.getLogger(__name__)

_MIN_DESCRIPTOR_COUNT, _MAX_DESCRIPTOR_COUNT = 192, 4096
_SAMPLE_STRIDE = 6
"""One column of squares in this many is described, if the count stays within those limits."""
_MAX_FOCUS_MPP = 2.6
"""Coarser pixels hold too little of the detail that focus is judged by."""


@dataclass(frozen=True)
class ScreenedSlide:
    """A slide whose colours have been checked."""

    slide: Slide
    """With its colour cast corrected."""
    is_he: bool
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def _accepts_other_stains(model: "Model") -> bool:
    atlas = model.atlas
    return bool(atlas and atlas.he_fraction is not None and atlas.he_fraction[0] < MIN_HE_FRACTION)


def screen_slide(
    slide: Slide, get_predictor: Callable[[], Predictor], allow_unsuitable: bool
) -> ScreenedSlide:
    """Correct the colour cast of `slide`, and check its stain. `get_predictor` may not be called.

    Raises `UnsuitableSlideError` if the slide is certainly not H&E and the model's training data
    is, unless `allow_unsuitable` is set.
    """
    check = check_colours(slide)
    notes: tuple[str, ...] = ()
    if check.gains:
        slide = slide.with_channel_gains(check.gains)
        factors = "red ×{:.2f}, green ×{:.2f}, blue ×{:.2f}".format(*check.gains)
        notes = (f"The glass is not white, so colours were corrected for the model: {factors}.",)
    mismatch = check.mismatch
    if mismatch is None or _accepts_other_stains(get_predictor().model):
        return ScreenedSlide(slide, is_he=mismatch is None, notes=notes)
    if mismatch.is_certain and not allow_unsuitable:
        raise UnsuitableSlideError(slide.name, mismatch.cause)
    reason = f"The slide does not look like H&E: {mismatch.cause}."
    return ScreenedSlide(slide, is_he=False, reasons=(reason,), notes=notes)


class QualityCheck:
    """Collects evidence from the tiles of one run, and then judges the slide."""

    def __init__(
        self, screened: ScreenedSlide, prepared: "PreparedSlide", predictor: Predictor
    ) -> None:
        self._screened, self._prepared, self._predictor = screened, prepared, predictor
        self._model = model = predictor.model
        self._detail: np.ndarray | None = None
        subdivision = prepared.subdivision
        if max(model.spec.required_mpp, prepared.slide.mpp) <= _MAX_FOCUS_MPP:
            self._detail = np.zeros(prepared.window.scale_by(subdivision).shape, np.float32)
        square_count = (
            np.count_nonzero(prepared.tissue_mask & prepared.region_mask)
            * (model.spec.cell_px / model.spec.embedding_cell_px) ** 2
        )
        self.sample_stride = max(
            min(int(square_count / _MIN_DESCRIPTOR_COUNT), _SAMPLE_STRIDE),
            math.ceil(square_count / _MAX_DESCRIPTOR_COUNT),
            1,
        )
        self._cells: list[np.ndarray] = []
        self._descriptors: list[np.ndarray] = []

    @property
    def detail_subdivision(self) -> int:
        """The detail cells along one side of a map cell, or 0 if focus cannot be judged."""
        return 0 if self._detail is None else self._prepared.subdivision

    def add_tile(self, tile: "ScoredTile") -> None:
        prepared = self._prepared
        if self._detail is not None and tile.detail is not None:
            window = tile.window.relative_to(prepared.window).scale_by(prepared.subdivision)
            self._detail[window.slices] = tile.detail
        if tile.samples is not None:
            self._cells.append(tile.samples.cells)
            self._descriptors.append(tile.samples.descriptors)

    def _detect_artefacts(self, accumulator: ScoreAccumulator) -> DetectedArtefacts:
        prepared = self._prepared
        return detect_artefacts(
            prepared.detected,
            self._detail,
            accumulator.tissue_mask[prepared.window.slices],
            cell_um=prepared.grid.cell_um / prepared.subdivision,
            is_he=self._screened.is_he,
            output_shape=prepared.window.shape,
        )

    def _compare_with_training_data(self, clean_mask: np.ndarray) -> str | None:
        """Return the reason for a review that the features of `clean_mask` give, if any."""
        atlas, prepared = self._model.atlas, self._prepared
        if atlas is None or not self._cells:
            return None
        cells = np.concatenate(self._cells)
        is_clean = clean_mask[*cells.T]
        cells, descriptors = cells[is_clean], np.concatenate(self._descriptors)[is_clean]
        if atlas.statistics is None:
            is_embedding = self._model.spec.is_patch_wise
            embeddings = descriptors if is_embedding else convert_to_embeddings(descriptors)
            return reasons.explain_novelty(atlas, normalise_rows(embeddings))
        comparison = atlas.statistics.compare_slide(descriptors)
        if comparison is None:
            return None
        tissue_mm2 = np.count_nonzero(clean_mask) * prepared.grid.cell_mm2
        logger.info("Feature offset %.1f, zoom %.2f", comparison.offset, comparison.zoom)
        # Fat and mucin reveal no scale, so the fields are centred on the darker cells.
        green = prepared.colours[*cells.T, 1]
        points = prepared.grid.to_slide(cells[green <= green.mean(), ::-1] + 0.5)
        predictor = cast("ConvolutionalPredictor", self._predictor)
        measure_zoom = partial(
            measure_rescaled_zoom, prepared.slide, points, predictor, atlas.statistics
        )
        # A wrong scale makes any tissue unfamiliar, so it is the more useful reason.
        scale_reason = reasons.explain_scale(
            comparison, tissue_mm2, prepared.slide.mpp, measure_zoom
        )
        return scale_reason or reasons.explain_offset(
            comparison, tissue_mm2, self._model.spec.classes
        )

    def assess_run(
        self,
        accumulator: ScoreAccumulator,
        tissue_mask: np.ndarray,
        record: RunRecord,
        known_artefacts: np.ndarray | None = None,
    ) -> tuple[RunRecord, np.ndarray | None]:
        """Return `record` with its quality, and the artefact mask, or None if there is none.

        `tissue_mask` is what the result would count as tissue. Only ink is reported outside it.
        `known_artefacts`, on the same grid, replaces the detected ones.
        """
        prepared, screened = self._prepared, self._screened
        detected = self._detect_artefacts(accumulator)
        if known_artefacts is None:
            artefacts = np.zeros(prepared.grid.shape, np.uint8)
            artefacts[prepared.window.slices] = detected.kinds
            artefacts *= accumulator.region_mask & (tissue_mask | (artefacts == ArtefactKind.INK))
        else:
            artefacts = known_artefacts * accumulator.region_mask
        findings = [
            *screened.reasons,
            reasons.explain_metadata_conflict(prepared.slide),
            # Blur makes any tissue unfamiliar, and its cells larger.
            reasons.explain_blur(detected.blurred_fraction)
            or self._compare_with_training_data(tissue_mask & (artefacts == NO_ARTEFACT)),
            record.unreadable_tiles_warning,
        ]
        notes = screened.notes
        if self._model.atlas is None and self._model.spec.segments_tissue:
            notes += ("The model holds no sample of its training data to compare the tissue with.",)
        review_reasons = tuple(filter(None, findings))
        quality = Quality(
            status="review" if review_reasons else "ok",
            reasons=review_reasons,
            artefact_mm2=measure_artefact_areas(artefacts, prepared.grid.cell_mm2),
            notes=notes,
        )
        record = record.model_copy(update={"quality": quality})
        return record, artefacts if quality.artefact_mm2 else None
