"""Edits to a study, in this process or another. Imports no torch, so children start quickly."""

import csv
import itertools
import multiprocessing
import os
from dataclasses import replace

from napari_srma.study.study import Study
from napari_srma.workflows.cohort.refresh import refresh_study

CRASH_EXIT_CODE = 9


def read_table_rows(directory):
    with (directory / "cohort.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len({row["result"] for row in rows}) == len(rows)
    return {row["result"]: row for row in rows}


def paint_slide(study, slide_id, selection, value):
    """Save a stroke as the window does."""
    before = study.load_map(slide_id)
    values = before.labels.values.copy()
    values[selection] = value
    after = replace(before, labels=replace(before.labels, values=values))
    study.save_corrections_change(slide_id, before.get_corrections(), after.get_corrections())


def _exclude_and_refresh(directory, slide_id, cells, crash_index):
    study = Study(directory)
    for cell in cells:
        paint_slide(study, slide_id, cell, 0)
    original_replace, call_counter = os.replace, itertools.count()

    def replace_or_exit(source, target):
        if next(call_counter) == crash_index:
            os._exit(CRASH_EXIT_CODE)
        original_replace(source, target)

    os.replace = os.rename = replace_or_exit
    refresh_study(study)


def start_editing_process(directory, slide_id, cells, crash_index=None):
    """Exclude `cells` and refresh in a new process, which dies at its `crash_index`th rename."""
    has_fork_server = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if has_fork_server else "spawn")
    context.set_forkserver_preload([__name__, "napari_srma.reports.measurement_report"])
    arguments = directory, slide_id, cells, crash_index
    process = context.Process(target=_exclude_and_refresh, args=arguments)
    process.start()
    return process
