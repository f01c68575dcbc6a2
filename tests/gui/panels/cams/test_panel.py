import gc
import shutil
import weakref

import numpy as np
import pytest
import shapely
import tifffile
from support.builders import make_texture, write_localiser, write_tiff
from support.gui import (
    click_and_wait,
    get_grid_layer_names,
    get_visible_layer_names,
    open_panel,
    open_path,
    run_panel,
    stub_directory_dialog,
    stub_save_dialog,
    wait_until,
)
from support.session import write_annotations

from napari_srma import cam, load_result, segment
from napari_srma.core.heatmap import Heatmap
from napari_srma.gui.panels.cams.view import (
    FIGURE_FILTER,
    HEATMAP_FILTER,
    HIDDEN,
    ON_THE_SLIDE,
    SIDE_BY_SIDE,
)
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.widgets.region_selector import WHOLE_SLIDE
from napari_srma.gui.window.docks import dock_panels


@pytest.fixture
def panel(viewer, qtbot, marker_slide_path, dark_model, tmp_path):
    """The panel with heatmaps of the models "dark" and "mine"."""
    dock_panels(viewer)
    panel = open_panel(viewer, "Compare CAMs")
    assert panel.primary_button.text() == "Open a slide first"
    for checkbox in panel.model_checklist.checkboxes.values():
        checkbox.setChecked(False)
    open_path(viewer, marker_slide_path)
    assert panel.primary_button.text() == "Tick a model first"
    panel.model_checklist.add_model(dark_model)
    panel.model_checklist.add_model(write_localiser(tmp_path / "mine.safetensors", "pixelcam"))
    panel.region_selector.setCurrentText(WHOLE_SLIDE)
    run_panel(qtbot, panel)
    return panel


def get_displayed_mask(layer):
    return layer.data >= np.mean(layer.contrast_limits)


def test_heatmaps_are_side_by_side_on_copies_of_the_slide(viewer, panel):
    assert [names[1] for names in get_grid_layer_names(viewer)] == ["dark", "mine"]
    assert (panel.target_selector.count(), panel.target_selector.currentData()) == (1, "TUM")
    assert panel.slide_selector.count() == 1
    layer = viewer.layers["dark"]
    assert layer.colorbar.visible
    assert layer.get_value((500, 400), world=True) > 0.9
    assert layer.get_value((500, 600), world=True) < 0.1
    assert panel.view.table.item(0, 1).text().startswith("Found")


def test_displayed_mask_equals_the_saved_mask(viewer, panel, qtbot, tmp_path, monkeypatch):
    panel.view.threshold_slider.setValue(0.2)
    stub_directory_dialog(monkeypatch, tmp_path / "out")
    click_and_wait(qtbot, panel.view.save_button, panel.view.job_bar)
    for name in ("dark", "mine"):
        saved = load_result(tmp_path / "out/marker" / name).labels
        assert np.array_equal(saved.values == 1, get_displayed_mask(viewer.layers[name]))
    assert panel.view.table.item(1, 2).text() == f"{saved.compute_tissue_fractions()['TUM']:.1%}"
    panel.view.difference_selector.setCurrentIndex(1)
    difference = viewer.layers[get_grid_layer_names(viewer)[2][1]].data
    expected = get_displayed_mask(viewer.layers["dark"]) != (saved.values == 1)
    assert np.array_equal(difference != 0, expected)
    reopened_layers = viewer.open(tmp_path / "out/marker", plugin="napari-srma")
    map_names = [layer.name for layer in reopened_layers[2::3]]
    assert map_names == ["dark mask: marker.tiff", "mine mask: marker.tiff"]


def test_single_files_are_exported(
    panel, qtbot, marker_slide_path, dark_model, tmp_path, monkeypatch
):
    for file_filter in (HEATMAP_FILTER, FIGURE_FILTER, "Outlines for QuPath (*.geojson)"):
        stub_save_dialog(monkeypatch, tmp_path / "export", file_filter)
        click_and_wait(qtbot, panel.view.export_button, panel.view.job_bar)
    [expected] = cam(marker_slide_path, models=[dark_model])
    assert np.array_equal(tifffile.imread(tmp_path / "export.ome.tif"), expected.values)
    assert (tmp_path / "export.png").read_bytes().startswith(b"\x89PNG")
    assert '"TUM"' in (tmp_path / "export.geojson").read_text()


def test_pxap_follows_the_annotations(viewer, panel, qtbot, tmp_path):
    boxes = {"Tumor": shapely.box(340, 180, 460, 900), "Stroma": shapely.box(900, 100, 1400, 700)}
    open_panel(viewer, "Annotate").import_file(write_annotations(tmp_path / "truth.json", boxes))
    qtbot.waitUntil(lambda: panel.view.table.item(0, 3).text() == "1.000", timeout=30_000)
    open_panel(viewer, "Compare CAMs")
    wait_until(qtbot, lambda: viewer.canvas.grid.enabled)
    views = get_grid_layer_names(viewer)
    assert [names[1] for names in views] == ["dark", "mine"]
    assert all(names[2].startswith("Annotations") for names in views)
    panel.context.annotations.edit_regions(())
    assert panel.view.table.item(0, 3).text() == ""


@pytest.mark.parametrize(("change", "expected_layer_count"), [("add", 2), ("remove", 1)])
def test_changing_the_layer_list_disables_the_grid(
    viewer, panel, qtbot, change, expected_layer_count
):
    if change == "add":
        viewer.add_points(name="points")
    else:
        viewer.layers.pop(0)
    qtbot.waitUntil(lambda: panel.view.display_selector.currentText() == HIDDEN)
    assert not viewer.canvas.grid.enabled
    assert get_visible_layer_names(viewer)[:1] == ["marker.tiff"]
    assert len(viewer.layers) == expected_layer_count
    panel.view.display_selector.setCurrentText(SIDE_BY_SIDE)
    assert len(get_grid_layer_names(viewer)) == 2


def test_heatmaps_leave_with_the_tab(viewer, panel, qtbot):
    for display, layer_count in ((SIDE_BY_SIDE, 5), (ON_THE_SLIDE, 2)):
        panel.view.display_selector.setCurrentText(display)
        open_panel(viewer, "Adapt")
        wait_until(qtbot, lambda: len(viewer.layers) == 1)
        assert get_visible_layer_names(viewer) == ["marker.tiff"]
        open_panel(viewer, "Compare CAMs")
        wait_until(qtbot, lambda count=layer_count: len(viewer.layers) == count)


def test_heatmap_on_the_slide_hides_the_map_until_it_leaves(viewer, panel, qtbot, dark_model):
    panel.view.display_selector.setCurrentText(ON_THE_SLIDE)
    panel.session.add_result(ResultEntry(segment(panel.session.slide, model=dark_model)))
    map_layer = panel.context.result_layers.active_map_layer
    wait_until(qtbot, lambda: "dark" in get_visible_layer_names(viewer) and not map_layer.visible)
    open_panel(viewer, "Segment")
    wait_until(qtbot, lambda: map_layer.visible)


def test_heatmaps_are_shown_only_with_their_slide(viewer, panel, qtbot, tmp_path):
    open_path(viewer, write_tiff(tmp_path / "b.tiff", make_texture(600, 600)))
    qtbot.waitUntil(lambda: len(viewer.layers) == 2)
    assert get_visible_layer_names(viewer) == ["b.tiff"]
    assert not panel.job_bar.status_label.text()
    panel.slide_selector.setCurrentIndex(0)
    assert not panel.view.isHidden()
    panel.view.display_selector.setCurrentText(ON_THE_SLIDE)
    assert get_visible_layer_names(viewer) == ["marker.tiff", "dark"]
    viewer.layers.clear()
    assert panel.primary_button.text() == "Open a slide first"
    qtbot.wait(50)
    assert not viewer.layers


def test_switching_models_leaks_no_layers_or_heatmaps(viewer, panel, qtbot):
    references = []
    viewer.layers.events.inserted.connect(lambda event: references.append(weakref.ref(event.value)))
    for _ in range(8):
        list(panel.model_checklist.checkboxes.values())[-1].toggle()
        run_panel(qtbot, panel)
    qtbot.wait(50)  # The scheduler releases a worker one event after its reply.
    gc.collect()
    removed_layers = [reference() for reference in references if reference() not in viewer.layers]
    assert len(removed_layers) == 16
    # napari may still reference the most recently removed layer.
    assert sum(layer is not None for layer in removed_layers) <= 1
    assert sum(type(instance) is Heatmap for instance in gc.get_objects()) == 2


def test_missing_model_leaves_the_earlier_heatmaps(viewer, panel, qtbot, tmp_path):
    shutil.move(tmp_path / "mine.safetensors", tmp_path / "moved")
    assert "no model" in run_panel(qtbot, panel)
    assert len(get_grid_layer_names(viewer)) == 2
