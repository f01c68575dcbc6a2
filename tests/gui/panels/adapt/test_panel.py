import pytest
import shapely
from qtpy.QtCore import Qt
from support.builders import write_localiser
from support.gui import (
    TIMEOUT_MS,
    click_and_wait,
    get_grid_layer_names,
    get_table_rows,
    open_panel,
    open_path,
    run_panel,
    stub_open_dialog,
    wait_for_job,
)
from support.session import write_annotations

from napari_srma.gui.panels.cams.panel import CamPanel
from napari_srma.gui.state.session import Session
from napari_srma.gui.widgets.model_selector import ModelSelector
from napari_srma.gui.widgets.region_selector import WHOLE_SLIDE
from napari_srma.gui.window.docks import dock_panels
from napari_srma.models.spec import read_spec


@pytest.fixture
def panel(viewer, marker_slide_path, dark_model, monkeypatch):
    monkeypatch.setattr("napari_srma.training.sfda.method._MAX_BATCH_SIZE", 2)
    monkeypatch.setattr("napari_srma.gui.widgets.review_view.ask_confirmation", lambda *_: True)
    dock_panels(viewer)
    panel = open_panel(viewer, "Adapt")
    assert panel.primary_button.text() == "Open a slide, or add a folder"
    assert panel.minutes_spin_box.value == 2
    open_path(viewer, marker_slide_path)
    panel.model_selector.select_model(dark_model)
    panel.minutes_spin_box.min = panel.minutes_spin_box.value = 0.01
    panel.comparison_view.region_selector.setCurrentText(WHOLE_SLIDE)
    return panel


def adapt_and_compare(qtbot, panel):
    panel.criterion_selector.value = "last"
    message = run_panel(qtbot, panel)
    wait_for_job(qtbot, panel.comparison_view.job_bar)
    return message


def test_adapted_model_is_compared_scored_and_registered(
    viewer, panel, qtbot, models_directory, tmp_path, monkeypatch
):
    adapt_and_compare(qtbot, panel)
    assert [names[1] for names in get_grid_layer_names(viewer)] == ["Before", "After"]
    layer = viewer.layers["Before"]
    colours = [layer.colormap.map((value + 0.5) / 3)[0] for value in (1, 2)]
    assert [layer.get_value(point, world=True) for point in ((500, 400), (500, 700))] == [1, 2]
    assert (colours[0][:3] * 255).round().tolist() == [225, 10, 0]
    assert colours[1][3] == 0
    assert panel.curve_plot.isVisible()
    assert get_table_rows(panel.candidate_view.review_table)[0][::2] == [
        "Tumour epithelium",
        "100.0 → 100.0",
    ]

    boxes = {"Tumor": shapely.box(340, 200, 460, 900), "glass": shapely.box(900, 0, 1200, 600)}
    stub_open_dialog(monkeypatch, write_annotations(tmp_path / "truth.json", boxes))
    open_panel(viewer, "Evaluate").truth_selector.load_button.click()
    score_table = panel.comparison_view.score_table
    qtbot.waitUntil(lambda: not score_table.isHidden(), timeout=TIMEOUT_MS)
    assert "Before" not in viewer.layers
    open_panel(viewer, "Adapt")
    qtbot.waitUntil(lambda: "Before" in viewer.layers)
    assert get_table_rows(score_table)[0][:2] == ["Kappa", "1.000"]

    panel.candidate_view.name_edit.setText("colorectal")
    panel.candidate_view.keep_button.click()
    assert "already a model" in panel.job_bar.status_label.text()
    panel.candidate_view.name_edit.setText("ours")
    panel.candidate_view.keep_button.click()
    model_path = models_directory / "ours.safetensors"
    assert read_spec(model_path).history[-1]["method"] == "guided"
    assert not viewer.canvas.grid.enabled
    new_selector = ModelSelector(Session(panel.session.scheduler))
    for selector in (
        panel.model_selector,
        open_panel(viewer, "Segment").model_selector,
        new_selector,
    ):
        assert selector.findText("ours") > 0
    for cam_panel in (open_panel(viewer, "Compare CAMs"), CamPanel(viewer)):
        assert model_path in cam_panel.model_checklist.checkboxes


def test_discarded_localiser_leaves_no_layer_or_file(
    viewer, panel, qtbot, models_directory, tmp_path
):
    panel.model_selector.select_model(write_localiser(tmp_path / "mine.safetensors", "deepmil"))
    adapt_and_compare(qtbot, panel)
    assert viewer.layers["Before"].colorbar.visible
    assert (panel.candidate_view.name_edit.text(), panel.primary_button.isVisible()) == (
        "mine-adapted",
        False,
    )
    panel.candidate_view.discard_button.click()
    assert [layer.name for layer in viewer.layers] == ["marker.tiff"]
    assert (models_directory.exists(), panel.primary_button.isEnabled()) == (False, True)


def test_cancellation_invalid_method_and_unchecked_slide(viewer, panel, qtbot):
    panel.minutes_spin_box.value = 10
    panel.primary_button.click()
    qtbot.waitUntil(panel.curve_plot.isVisible, timeout=60_000)
    assert click_and_wait(qtbot, panel.job_bar.cancel_button, panel.job_bar) == "Cancelled."
    assert not panel.candidate_view.keep_button.isVisible()

    panel.model_selector.select_model("tscam")
    panel.method_selector.value = "adadsa"
    assert "TS-CAM has none" in adapt_and_compare(qtbot, panel)

    list_widget = panel.target_checklist.list_widget
    list_widget.item(0).setCheckState(Qt.CheckState.Unchecked)
    viewer.layers[0].name = "renamed"
    assert (list_widget.item(0).text(), panel.primary_button.isEnabled()) == ("renamed", False)
