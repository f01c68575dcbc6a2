"""Any interleaving of edits, runs, file moves, processes and crashes keeps a study consistent."""

import json
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from support.builders import write_darkness_model, write_slide
from support.study import CRASH_EXIT_CODE, paint_slide, read_table_rows, start_editing_process

from napari_srma import Study, cohort, load_result, measure, refresh_study, teach

EXAMPLE_COUNT = int(os.environ.get("NAPARI_SRMA_STUDY_EXAMPLES", "2"))
MAX_SLIDE_COUNT = 3
slide_indices = st.integers(0, MAX_SLIDE_COUNT - 1)
tissue_cells = st.tuples(st.integers(6, 17), st.integers(6, 10))


@dataclass
class ExpectedSlide:
    path: Path
    slide_id: str
    model: str | None = None
    strokes: dict[tuple[int, int], str | None] = field(default_factory=dict)
    """The class code of each painted cell, or None if it is excluded."""
    field_centre: tuple[float, float] | None = None


class StudyMachine(RuleBasedStateMachine):
    def __init__(self, root, model_paths):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=root))
        self.model_paths = model_paths
        self.study = Study(self.root / "study")
        self.slides = []
        self.move_count = 0

    def run_cohort(self, slides, model_path, **options):
        paths = [slide.path for slide in slides]
        return cohort(paths, self.study.directory, model=model_path, smooth=False, **options)

    def get_model_path(self, slide):
        names = {path.stem: path for path in self.model_paths}
        return names[slide.model.removesuffix("-taught")] if slide.model else self.model_paths[0]

    def get_segmented_slide(self, index):
        slide = self.slides[index % len(self.slides)]
        if slide.model is None:
            self.segment_slide(index)
        return slide

    @initialize()
    def add_first_slide(self):
        self.add_slide()

    @rule()
    def add_slide(self):
        if (index := len(self.slides)) < MAX_SLIDE_COUNT:
            path = write_slide(self.root / f"slides/p{index}/HE.tiff", 128 + 64 * index)
            self.slides.append(ExpectedSlide(path, self.study.add_slides([path])[0].slide_id))

    @rule(index=slide_indices, is_renamed=st.booleans())
    def move_slide(self, index, is_renamed):
        slide = self.slides[index % len(self.slides)]
        self.move_count += 1
        if is_renamed:
            slide.path = slide.path.rename(slide.path.with_stem(f"00{self.move_count}"))
        else:
            directory = slide.path.parent.rename(self.root / f"slides/moved-{self.move_count}")
            slide.path = directory / slide.path.name
        self.study.add_slides([self.root / "slides"])

    @rule(index=slide_indices)
    def segment_slide(self, index):
        slide = self.slides[index % len(self.slides)]
        assert not self.run_cohort([slide], self.get_model_path(slide)).failed
        slide.model = slide.model or self.model_paths[0].stem

    @rule(index=slide_indices)
    def overwrite_with_other_model(self, index):
        slide = self.get_segmented_slide(index)
        [other_path] = set(self.model_paths) - {self.get_model_path(slide)}
        assert not self.run_cohort([slide], other_path, overwrite=True).failed
        history = self.study.list_history(slide.slide_id)
        assert f"Map by {slide.model}" in [entry.description for entry in history]
        slide.model = other_path.stem

    @rule(index=slide_indices, cell=tissue_cells)
    def paint_cell(self, index, cell):
        slide = self.get_segmented_slide(index)
        result = self.study.load_map(slide.slide_id)
        value = result.labels.classes.get_label_value("BACK")
        if result.predicted[cell] != value:  # Painting the predicted class erases a stroke.
            paint_slide(self.study, slide.slide_id, cell, value)
            slide.strokes[cell] = "BACK"

    @rule(index=slide_indices)
    def teach_model(self, index):
        slide = self.get_segmented_slide(index)
        if slide.model.endswith("-taught"):
            return
        self.paint_cell(index, (12, 8))
        result = self.study.load_map(slide.slide_id)
        refit = teach(result, slide.path, model=self.get_model_path(slide), device="cpu")
        self.study.save_map(slide.slide_id, refit.result, taught_model=refit.model_bytes)
        assert self.study.load_taught_model(slide.slide_id) == refit.model_bytes
        slide.model += "-taught"

    @rule(index=slide_indices, x=st.integers(100, 180))
    def place_field(self, index, x):
        slide = self.get_segmented_slide(index)
        slide.field_centre = (x, 200)
        outlines = replace(self.study.load_outlines(slide.slide_id), field=slide.field_centre)
        self.study.save_outlines(slide.slide_id, outlines)

    @rule(index=slide_indices, row=st.integers(6, 16))
    def edit_in_two_processes(self, index, row):
        slide = self.get_segmented_slide(index)
        own_cells, other_cells = ([(row + offset, 6), (row + offset, 7)] for offset in (0, 1))
        process = start_editing_process(self.study.directory, slide.slide_id, other_cells)
        for cell in own_cells:
            paint_slide(self.study, slide.slide_id, cell, 0)
            refresh_study(self.study)
        process.join()
        assert process.exitcode == 0
        slide.strokes |= dict.fromkeys(own_cells + other_cells)

    @rule(index=slide_indices, cell=tissue_cells, crash_index=st.integers(0, 10))
    def crash_while_saving(self, index, cell, crash_index):
        slide = self.get_segmented_slide(index)
        process = start_editing_process(self.study.directory, slide.slide_id, [cell], crash_index)
        process.join()
        assert process.exitcode == CRASH_EXIT_CODE
        slide.strokes[cell] = None
        self.study = Study(self.study.directory)

    @invariant()
    def check_each_slide_has_one_row(self):
        paths = {row.slide_id: row.path for row in self.study.list_rows()}
        assert paths == {slide.slide_id: slide.path for slide in self.slides}

    @invariant()
    def check_no_edit_is_lost(self):
        for slide in self.slides:
            assert self.study.load_outlines(slide.slide_id).field == slide.field_centre
            result = self.study.load_map(slide.slide_id)
            assert (result and result.record.model) == slide.model
            if result:
                expected = result.predicted.copy()
                for cell, code in slide.strokes.items():
                    expected[cell] = result.labels.classes.get_label_value(code) if code else 0
                np.testing.assert_array_equal(result.labels.values, expected)

    @rule()
    def check_table_equals_fresh_computation(self):
        refresh_study(self.study)
        table = read_table_rows(self.study.directory)
        assert len(table) == len(self.slides)
        for slide in self.slides:
            directory = self.study.get_row(slide.slide_id).directory
            cells = table[directory.name]
            assert cells["slide"] == slide.path.name
            assert cells["status"] == ("done" if slide.model else "pending")
            if slide.model is None:
                continue
            result = load_result(directory)
            assert (cells["model"], cells["edited"]) == (slide.model, str(bool(slide.strokes)))
            for code, area in result.labels.area_mm2().items():
                assert float(cells[f"{code}_mm2"]) == pytest.approx(area)
            if slide.field_centre:
                figures = measure(result, field=slide.field_centre).figures
                for name, value in figures.get_summary_metrics().items():
                    expected = round(value, 6) if isinstance(value, float) else value
                    assert cells.get(name, "") == ("" if expected is None else str(expected))
                report = json.loads((directory / "measurements.json").read_bytes())
                assert report == figures.model_dump(mode="json")
                assert measure(directory).figures == figures

    def teardown(self):
        if self.slides:
            self.check_table_equals_fresh_computation()


def test_study_stays_consistent_under_any_interleaving(tmp_path):
    model_paths = [
        write_darkness_model(tmp_path / "first.safetensors", ("TUM", "BACK")),
        write_darkness_model(tmp_path / "second.safetensors", ("STR", "BACK")),
    ]
    machine_settings = settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=25,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(
        lambda: StudyMachine(tmp_path, model_paths), settings=machine_settings
    )

    # Few examples need not reach every rule, so one fixed sequence does.
    machine = StudyMachine(tmp_path, model_paths)
    for step, *arguments in [
        (machine.add_slide,),
        (machine.add_slide,),
        (machine.place_field, 0, 120),
        (machine.teach_model, 0),
        (machine.crash_while_saving, 0, (7, 7), 3),
        (machine.move_slide, 0, True),
        (machine.segment_slide, 0),
        (machine.move_slide, 1, False),
        (machine.edit_in_two_processes, 1, 8),
        (machine.overwrite_with_other_model, 0),
        (machine.teardown,),
    ]:
        step(*arguments)
        machine.check_each_slide_has_one_row()
        machine.check_no_edit_is_lost()
