from dataclasses import replace

import numpy as np
import pytest
from support.measurement import CELL_MM2
from support.session import add_result, open_blank_slide, paint_result

from napari_srma import open_slide, segment
from napari_srma.analysis.measurement.rulers import Ruler
from napari_srma.gui.panels.measure.controller import MeasureController
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.slides.resolution import Resolution


@pytest.fixture
def controller(session):
    return MeasureController(session)


def get_tissue_mm2(controller):
    return controller.measurement.result.labels.compute_tissue_mm2()


def test_new_resolution_is_measured_again(
    controller, session, scheduler, marker_slide_path, dark_model
):
    entry = session.open_slide(open_slide(marker_slide_path))
    session.add_result(ResultEntry(segment(marker_slide_path, model=dark_model)), entry)
    controller.start_job()
    scheduler.run_until_idle()
    assert get_tissue_mm2(controller) == pytest.approx(0.18, rel=0.01)
    session.set_resolution(entry, Resolution.from_override(0.5))
    assert controller.measurement is None
    scheduler.run_until_idle()
    assert get_tissue_mm2(controller) == pytest.approx(0.045, rel=0.01)


def test_measurement_follows_the_active_result_but_not_to_another_slide(
    controller, session, scheduler
):
    entry = open_blank_slide(session)
    small_result = add_result(session, entry, np.eye(10, 20))
    add_result(session, entry)
    controller.start_job()
    scheduler.run_workers()
    session.activate_result(small_result)
    scheduler.run_until_idle()
    assert get_tissue_mm2(controller) == pytest.approx(10 * CELL_MM2)
    add_result(session, open_blank_slide(session, shade=200))
    scheduler.run_until_idle()
    assert (controller.result, controller.measurement) == (None, None)


def test_ruler_is_measured_without_a_job(controller, session, scheduler):
    add_result(session)
    controller.start_job()
    scheduler.run_until_idle()
    ruler = Ruler(name="Depth", start=(0, 0), end=(300, 400))
    controller.set_outlines(replace(controller.outlines, rulers=(ruler,)))
    assert [ruler.length_um for ruler in controller.measurement.figures.rulers] == [250]


def test_edit_while_paused_is_measured_on_resuming(controller, session, scheduler):
    result = add_result(session)
    controller.start_job()
    scheduler.run_workers()
    controller.set_paused(True)
    paint_result(session, result, np.s_[1:], 0)
    scheduler.run_until_idle()
    assert controller.measurement is None
    controller.set_paused(False)
    scheduler.run_until_idle()
    assert get_tissue_mm2(controller) == pytest.approx(20 * CELL_MM2)
