"""The figures that are derived from the saved work: rows, scores and the table."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from napari_srma.core.text import encode_file_name
from napari_srma.io.results.slide_record import EvaluationCounts, SlideSummary
from napari_srma.study.catalogue import SlideCatalogue
from napari_srma.study.slide_store import SlideStore, acquire_lock
from napari_srma.study.table import (
    serialise_summary,
    write_study_table,
)


class DerivedFiguresMixin(SlideCatalogue):
    def list_stale_slide_ids(self, verify: bool = False) -> list[str]:
        """List the rows to recompute. `verify` also finds files changed outside the study."""
        query = "SELECT slide_id, directory_name, is_stale, work_version FROM slides"
        with self._index.read() as transaction:
            records = transaction.execute(f"{query} WHERE is_stale OR ?", [verify]).fetchall()
        return [
            slide_id
            for slide_id, directory_name, is_stale, work_version in records
            if is_stale
            or SlideStore(
                self.directory / encode_file_name(directory_name), slide_id
            ).get_work_version()
            != work_version
        ]

    def record_summary(self, slide_id: str, summary: SlideSummary, work_version: str) -> None:
        """Store figures that were computed from the files at `work_version`."""
        with self.open_store(slide_id) as store:
            values = serialise_summary(summary) | {"work_version": work_version}
            values["is_stale"] = store.get_work_version() != work_version
            if values["is_stale"]:  # The newer edit has set it.
                del values["is_edited"]
            if summary.columns:
                values["reason"] = ""
            self._update(slide_id, **values)

    def record_failure(self, slide_id: str, reason: str) -> None:
        """Mark the row as failed. `reason` is exported, so it must not name directories."""
        with self.open_store(slide_id) as store:
            self._update(slide_id, reason=reason, is_stale=0, work_version=store.get_work_version())

    def get_truth_source(self, slide_id: str) -> dict[str, Any] | None:
        with self._index.read() as transaction:
            record = transaction.find_slide(slide_id=slide_id)
        return json.loads(record["truth"]) if record and record["truth"] else None

    def set_truth_sources(self, sources: dict[str, dict[str, Any]]) -> None:
        """Store the ground truth files and settings that each `slide_id` is scored with."""
        with self._index.write() as transaction:
            for slide_id, source in sources.items():
                transaction.update_slide(slide_id, truth=json.dumps(source))

    def list_evaluation_counts(self) -> list[EvaluationCounts]:
        """List the counts of each scored slide that is done and not excluded."""
        query = (
            "SELECT counts FROM slides WHERE counts NOT NULL AND reason = '' "
            "AND NOT is_replaced AND review_status != 'excluded'"
        )
        with self._index.read() as transaction:
            records = transaction.execute(query).fetchall()
        return [EvaluationCounts.model_validate_json(counts) for (counts,) in records]

    @contextmanager
    def lock_table(self) -> Iterator[None]:
        with acquire_lock(self.directory, "table"):
            yield

    def write_table(self) -> None:
        with self.lock_table():
            write_study_table(self.directory, self._index)
