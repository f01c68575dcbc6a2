from dataclasses import replace

import numpy as np
from qtpy.QtCore import Qt
from support.builders import make_segmentation
from support.gui import click_and_wait, get_table_rows, open_panel, run_panel
from support.session import TUMOUR_STROMA_VALUES, add_result, open_blank_slide

from napari_srma.core.errors import UnsuitableSlideError
from napari_srma.core.quality import ArtefactKind, Quality
from napari_srma.gui.panels.segment import controller
from napari_srma.gui.panels.segment.brush_tools import FILL, PAINT, PUT_BACK
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.study.study import Study

REVIEW = Quality(status="review", reasons=("Most of it is <b>out of focus</b>.",))


def get_pressed_tools(brush):
    return [tool for tool, button in brush.buttons.items() if button.isChecked()]


def test_legend_and_tools(viewer, segment_panel, qtbot):
    view, context = segment_panel.result_view, segment_panel.context
    add_result(context.session, open_blank_slide(context.session))
    brush, layer = view.tools.brush, context.result_layers.active_map_layer
    view.legend.item(1, 0).setCheckState(Qt.CheckState.Unchecked)
    view.legend.cellClicked.emit(1, 0)
    assert (context.result_layers.style.hidden_codes, layer.mode) == ({"STR", "BACK"}, "pan_zoom")

    for tool, label in (PUT_BACK, 255), (FILL, 2), (PAINT, 2):
        brush.buttons[tool].click()
        assert (get_pressed_tools(brush), layer.selected_label) == ([tool], label)
    assert view.legend.item(1, 0).checkState() == Qt.CheckState.Checked
    brush.size_spin_box.setValue(80)
    layer.paint((5, 10), 4)
    assert (layer.data[5] == 4).sum() * 16 == 80
    layer.brush_size = 7
    assert brush.size_spin_box.value() == 112

    view.display_selector.setCurrentText("Prediction without my corrections")
    assert (get_pressed_tools(brush), layer.mode) == ([], "pan_zoom")
    brush.buttons[PAINT].click()
    assert view.display_selector.currentText() == "Tissue map"
    context.overlay_toggle.set_visible(False)
    open_panel(viewer, "Measure")
    qtbot.wait(10)
    context.overlay_toggle.show_overlays()
    assert (get_pressed_tools(brush), layer.mode) == ([], "pan_zoom")


def test_acceptance_is_saved_and_artefacts_are_put_back(segment_panel, qtbot):
    session, view = segment_panel.session, segment_panel.result_view
    entry = open_blank_slide(session)
    artefacts = np.zeros(TUMOUR_STROMA_VALUES.shape, np.uint8)
    artefacts[:, :8] = ArtefactKind.INK
    segmentation = make_segmentation(
        TUMOUR_STROMA_VALUES * (artefacts == 0),
        scores=make_segmentation(TUMOUR_STROMA_VALUES).scores.values,
        slide_id=entry.slide.fingerprint,
        quality=REVIEW,
    )
    session.add_new_map(ResultEntry(replace(segmentation, artefacts=artefacts)), entry)
    assert REVIEW.reasons[0] in view.quality_view.flag_label.text()
    assert get_table_rows(view.legend)[-1] == ["Ink", "0.02", "left out"]

    def load_saved_map():
        session.recorder.flush_edits()
        wait_for_writes()
        with Study.open_default().open_store(entry.slide.fingerprint) as store:
            return store.load_map()

    for is_accepted in True, False:
        view.quality_view.accept_button.click()
        assert session.active_result.segmentation.record.quality.accepted == is_accepted
        assert load_saved_map().record.quality.accepted == is_accepted
    view.quality_view.put_back_button.click()
    qtbot.waitUntil(lambda: not view.quality_view.put_back_button.isVisible())
    assert get_table_rows(view.legend)[0][1] == "0.02"
    assert np.array_equal(load_saved_map().labels.values, TUMOUR_STROMA_VALUES)


def test_refused_slide_is_segmented_on_request_and_stays_accepted(
    segment_panel, qtbot, monkeypatch
):
    def run_segmentation(slide, settings, *_, **__):
        if not settings.allow_unsuitable:
            raise UnsuitableSlideError(slide.name, "it is grey")
        return make_segmentation(TUMOUR_STROMA_VALUES, slide_id=slide.fingerprint, quality=REVIEW)

    monkeypatch.setattr(controller, "run_segmentation", run_segmentation)
    panel, session = segment_panel, segment_panel.session
    open_blank_slide(session)
    for needs_acceptance in True, False:
        assert not panel.override_button.isVisible()
        assert "it is grey" in run_panel(qtbot, panel)
        assert panel.override_button.isVisible()
        click_and_wait(qtbot, panel.override_button, panel.job_bar)
        assert session.active_result.segmentation.needs_acceptance == needs_acceptance
        panel.result_view.quality_view.accept_button.click()
