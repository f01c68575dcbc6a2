import numpy as np
import pytest
import shapely
import tifffile
from support.builders import make_background, make_marker_image, write_tiff
from support.gui import (
    click_and_wait,
    get_table_rows,
    open_panel,
    open_path,
    run_panel,
    segment_slide,
    stub_directory_dialog,
)

from napari_srma import load_result
from napari_srma.core.grid import Window
from napari_srma.gui.panels.measure.layers import BED
from napari_srma.gui.widgets import job_bar
from napari_srma.gui.widgets.region_selector import CURRENT_VIEW, DRAWN_SHAPES

MARKER = shapely.box(320, 160, 480, 960) | shapely.box(320, 800, 800, 960)
MAP_PIXEL_UM = 16


@pytest.fixture
def panel(segment_panel):
    return segment_panel


def save_active_result(qtbot, panel, monkeypatch, directory):
    stub_directory_dialog(monkeypatch, directory)
    click_and_wait(qtbot, panel.result_view.save_button, panel.result_view.job_bar)


def capture_red_mask(viewer, qtbot, *shown_layers):
    """Return the screen pixels where `shown_layers` alone are strongly red or purple."""
    for layer in viewer.layers:
        layer.visible = layer in shown_layers
    viewer.screenshot(flash=False)
    qtbot.wait(100)
    red, green, _, _ = viewer.screenshot(flash=False).astype(int).transpose(2, 0, 1)
    return red - green > 35


def get_tumour_row(panel):
    return get_table_rows(panel.result_view.legend)[0]


@pytest.mark.parametrize("mpp", [1, 0.504])
def test_marker_is_aligned_on_screen_and_in_both_exports(
    viewer, panel, qtbot, tmp_path, monkeypatch, mpp
):
    path = write_tiff(tmp_path / "marker.tiff", make_marker_image(), mpp, levels=(1, 4))
    slide_layer, step = open_path(viewer, path), MAP_PIXEL_UM / mpp
    map_layer = segment_slide(qtbot, panel)
    outline_layer = panel.context.result_layers.active_map_view.outline_layer
    panel.result_view.display.mode_selector.setCurrentText("Fill")

    tissue_mask = capture_red_mask(viewer, qtbot, slide_layer)
    map_mask = capture_red_mask(viewer, qtbot, map_layer, outline_layer)
    offsets = np.subtract(Window.from_mask(tissue_mask), Window.from_mask(map_mask))
    assert np.abs(offsets).max() <= MAP_PIXEL_UM * viewer.scene.camera.zoom
    assert (tissue_mask & map_mask).sum() / (tissue_mask | map_mask).sum() > 0.85

    save_active_result(qtbot, panel, monkeypatch, tmp_path)
    outlines = shapely.from_geojson((tmp_path / "marker/annotations.geojson").read_text())
    assert shapely.hausdorff_distance(outlines.geoms[0], MARKER) <= step
    rows, columns = np.nonzero(tifffile.imread(tmp_path / "marker/labels.ome.tif") == 1)
    raster = shapely.union_all(shapely.box(columns, rows, columns + 1, rows + 1))
    raster = shapely.transform(raster, lambda points: points * step)
    assert shapely.hausdorff_distance(raster, MARKER) <= step


def test_map_is_coarse_editable_and_aligned_with_the_slide(viewer, panel, marker_layer, qtbot):
    map_layer, corner = segment_slide(qtbot, panel), (-0.5, -0.5)
    assert (map_layer.editable, map_layer.data.shape) == (True, (75, 100))
    assert map_layer.data_to_world(corner) == pytest.approx(marker_layer.data_to_world(corner))
    assert {str(unit) for layer in viewer.layers for unit in layer.units} == {"micrometer"}


def test_corrections_reach_legend_exports_and_reopened_result(
    viewer, panel, marker_layer, qtbot, tmp_path, monkeypatch
):
    map_layer = segment_slide(qtbot, panel)
    assert get_tumour_row(panel) == ["Tumour epithelium", "0.18", "100.0"]
    map_layer.paint_polygon([(0, 60), (0, 99), (39, 99), (39, 60)], 1)
    qtbot.waitUntil(lambda: get_tumour_row(panel)[1] == "0.59")
    save_active_result(qtbot, panel, monkeypatch, tmp_path)
    map_layer.save(str(tmp_path / "menu.geojson"), plugin="napari-srma")
    saved_outlines = (tmp_path / "marker/annotations.geojson").read_text()
    assert (tmp_path / "menu.geojson").read_text() == saved_outlines
    corrected_values = map_layer.data.copy()
    map_layer.undo()
    qtbot.waitUntil(lambda: get_tumour_row(panel)[1] == "0.18")

    for answer, expected_values in ((False, corrected_values), (True, map_layer.data)):
        monkeypatch.setattr(job_bar, "ask_confirmation", lambda *_, answer=answer: answer)
        save_active_result(qtbot, panel, monkeypatch, tmp_path)
        reopened_layer = open_path(viewer, tmp_path / "marker")
        assert (reopened_layer.data == expected_values).all()
        assert reopened_layer.translate == pytest.approx(map_layer.translate)
        viewer.layers.remove(reopened_layer)


def test_hover_readout_probabilities_and_uncertainty(viewer, panel, marker_layer, qtbot):
    segment_slide(qtbot, panel)
    viewer.cursor.position = (500, 400)
    assert panel.result_view.hover_label.text() == "Tumour epithelium, confidence 100%"
    for name, expected_value in (
        ("Probability: Background", 0),
        ("Probability: Tumour epithelium", 1),
        ("Uncertainty", 0),
    ):
        panel.result_view.display_selector.setCurrentText(name)
        [shown] = [layer for layer in viewer.layers if layer.visible and layer is not marker_layer]
        assert (shown.name, shown.data[31, 25]) == (name, expected_value)


def test_unknown_resolution_disables_the_button(viewer, panel, qtbot, tmp_path):
    button = panel.primary_button
    assert (button.isEnabled(), button.text()) == (False, "Open a slide first")
    open_path(viewer, write_tiff(tmp_path / "a.tif", make_marker_image(), None))
    assert (button.isEnabled(), "µm per pixel" in button.text()) == (False, True)
    panel.resolution_editor.spin_box.setValue(0.5)
    assert "set by you" in panel.resolution_editor.source_label.text()
    assert segment_slide(qtbot, panel).scale.tolist() == [16, 16]


def test_map_legend_and_measure_follow_the_resolution(viewer, panel, marker_layer, qtbot):
    map_layer = segment_slide(qtbot, panel)
    measure_panel = open_panel(viewer, "Measure")
    run_panel(qtbot, measure_panel)
    qtbot.waitUntil(lambda: measure_panel.controller.measurement is not None, timeout=30_000)
    measure_panel.edit_buttons[BED].click()
    panel.resolution_editor.spin_box.setValue(0.25)
    expected_position = marker_layer.data_to_world((159.5, 319.5))
    assert map_layer.data_to_world((9.5, 19.5)) == pytest.approx(expected_position)
    bed_layer = viewer.layers[BED]
    assert bed_layer.data_to_world((9.5, 19.5)) == pytest.approx(expected_position)
    assert get_tumour_row(panel)[1] == "0.01"
    qtbot.waitUntil(measure_panel.view.isEnabled, timeout=30_000)
    assert get_table_rows(measure_panel.view.composition_table)[0][1] == "0.01"


def test_second_slide_hides_the_legend_message_and_save_button(
    viewer, panel, marker_layer, qtbot, tmp_path
):
    segment_slide(qtbot, panel)
    widgets = panel.result_view.legend, panel.result_view.save_button, panel.job_bar.status_label
    assert all(widget.isVisible() for widget in widgets)
    open_path(viewer, write_tiff(tmp_path / "b.tif", make_background(500, 500)))
    assert not any(widget.isVisible() for widget in widgets)
    panel.slide_selector.setCurrentIndex(0)
    assert (panel.result_view.legend.isVisible(), get_tumour_row(panel)[1]) == (True, "0.18")


def test_layer_of_another_plugin_is_segmented(viewer, panel, qtbot):
    image = viewer.add_image(
        make_marker_image(), scale=(0.001, 0.001), units="mm", translate=(5, -2), rotate=30
    )
    assert panel.resolution_editor.spin_box.value() == 1
    map_layer = segment_slide(qtbot, panel)
    assert map_layer.data_to_world((9.5, 19.5)) == pytest.approx(
        image.data_to_world((159.5, 319.5))
    )


def test_region_is_the_current_view(viewer, panel, marker_layer, qtbot):
    viewer.scene.camera.center, viewer.scene.camera.zoom = (800, 500), 4
    panel.region_selector.setCurrentText(CURRENT_VIEW)
    view_size = np.divide(viewer.canvas.size, 4)
    window = Window.from_mask(segment_slide(qtbot, panel).data > 0).scale_by(MAP_PIXEL_UM)
    centre = (window.top + window.bottom) / 2, (window.left + window.right) / 2
    assert centre == pytest.approx((800, 500), abs=MAP_PIXEL_UM)
    assert window.shape == pytest.approx(view_size, abs=MAP_PIXEL_UM)


def test_region_is_the_drawn_shapes(viewer, panel, marker_layer, qtbot):
    panel.region_selector.setCurrentText(DRAWN_SHAPES)
    assert segment_slide(qtbot, panel) is None
    assert "Draw" in panel.job_bar.status_label.text()
    viewer.layers["Regions"].add_ellipses([np.array([(400, 400), (160, 320)])])
    analysed_mask = segment_slide(qtbot, panel).data > 0
    assert Window.from_mask(analysed_mask) == (15, 5, 35, 45)
    assert analysed_mask.sum() == pytest.approx(np.pi * 10 * 20, rel=0.03)


def test_polygon_with_a_spike_is_a_valid_region(viewer, panel, marker_layer, qtbot):
    panel.region_selector.setCurrentText(DRAWN_SHAPES)
    vertices = [(200, 340), (200, 460), (200, 460), (200, 700), (200, 460), (600, 460), (600, 340)]
    viewer.layers["Regions"].add_polygons([np.array(vertices)])
    assert run_panel(qtbot, panel).startswith("0.05 mm²")


def test_slide_without_tissue_leaves_a_message_and_a_usable_panel(viewer, panel, qtbot):
    viewer.add_image(make_background(300, 300), units="µm")
    assert segment_slide(qtbot, panel) is None
    assert "No tissue" in panel.job_bar.status_label.text()
    assert panel.primary_button.isEnabled()


def test_result_opened_before_its_slide_calibrates_it(
    viewer, panel, qtbot, tmp_path, run_cli, dark_model
):
    path = write_tiff(tmp_path / "a.tif", make_marker_image(), None)
    run_cli("segment", path, "--mpp", 0.5, "--out", tmp_path, "--model", dark_model)
    map_layer = open_path(viewer, tmp_path / "a/summary.json")
    slide_layer = open_path(viewer, path)
    qtbot.waitUntil(lambda: viewer.layers[0] is slide_layer)
    assert (slide_layer.scale.tolist(), map_layer.visible) == ([0.5, 0.5], True)
    assert (map_layer.data == load_result(tmp_path / "a").labels.values).all()


def test_new_labels_layer_on_a_large_slide_is_coarse(viewer, panel, tmp_path):
    slide_layer = open_path(viewer, write_tiff(tmp_path / "a.tif", make_background(512, 32768)))
    viewer._new_labels()
    labels_layer = viewer.layers[-1]
    assert labels_layer.data.shape == (128, 8192)
    expected_corner = slide_layer.data_to_world((511.5, 32767.5))
    assert labels_layer.data_to_world((127.5, 8191.5)) == pytest.approx(expected_corner)
