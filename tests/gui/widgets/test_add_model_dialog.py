from support.external_models import write_timm_directory
from support.gui import click_and_wait, open_panel, run_panel

from napari_srma.gui.widgets.add_model_dialog import AddModelDialog


def test_imported_model_is_selected_and_listed(
    viewer, segment_panel, marker_layer, qtbot, tmp_path
):
    panel = segment_panel
    write_timm_directory(tmp_path / "theirs", label_names=list("abcdefghi"))
    panel.model_selector.select_model("colorectal")
    assert not panel.stride_spin_box.isVisible()
    panel.model_selector.setCurrentText("Add model…")
    dialog = panel.findChild(AddModelDialog)
    dialog.model_edit.setText(str(tmp_path / "theirs"))
    assert "resolution" in click_and_wait(qtbot, dialog.primary_button, dialog.job_bar)
    assert panel.model_selector.currentText() == "colorectal"
    dialog.mpp_spin_box.setValue(2)
    dialog.primary_button.click()
    qtbot.waitUntil(lambda: panel.model_selector.model == "theirs", timeout=30_000)
    assert (panel.stride_spin_box.isVisible(), panel.stride_spin_box.value()) == (True, 32)
    panel.stride_spin_box.setValue(50)
    run_panel(qtbot, panel)
    assert tuple(panel.context.result_layers.active_map_layer.scale) == (100, 100)
    checkboxes = open_panel(viewer, "Compare CAMs").model_checklist.checkboxes
    assert "theirs" in [path.stem for path in checkboxes]
