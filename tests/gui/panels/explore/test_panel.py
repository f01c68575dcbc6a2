from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.backend_bases import MouseEvent
from napari.utils.interactions import mouse_press_callbacks
from support.builders import make_background, make_stripes, make_texture, save_images, write_tiff
from support.gui import open_panel, open_path, run_panel, wait_for_job
from support.settings import TINY_SRMA_OPTIONS

from napari_srma import Source
from napari_srma.gui.panels.explore.layers import MARKER_LAYER, NOVELTY_LAYER, SIMILARITY_LAYER
from napari_srma.gui.window.docks import dock_panels
from napari_srma.models.registry import find_model
from napari_srma.models.spec import read_spec
from napari_srma.training.srma import settings

MPP = 1.6


@pytest.fixture
def slide_layer(viewer, tmp_path):
    """Blotches on the left and stripes on the right, above background, with all panels docked."""
    rgb = make_background(448, 640)
    rgb[:256] = np.hstack([make_texture(256, 320), make_stripes(256, 320)])
    dock_panels(viewer)
    return open_path(viewer, write_tiff(tmp_path / "slide.tiff", rgb, MPP))


@pytest.fixture
def source(tmp_path):
    save_images(tmp_path / "source/TUM", [make_texture(96, 96, seed) for seed in range(1, 9)])
    save_images(tmp_path / "source/MUS", [make_stripes(height, 96) for height in range(96, 102)])
    return Source(folder=tmp_path / "source", mpp=MPP)


def click_slide(viewer, y, x, drag_px=0):
    event = SimpleNamespace(
        type="mouse_press",
        position=(MPP * y, MPP * x),
        pos=np.zeros(2),
        button=1,
        modifiers=(),
        is_dragging=False,
    )
    mouse_press_callbacks(viewer, event)
    for generator, persisted_event in list(viewer._persisted_mouse_event.items()):
        vars(persisted_event).update(vars(event), type="mouse_release", pos=np.array([drag_px, 0]))
        next(generator, None)
    viewer._mouse_drag_gen.clear()
    viewer._persisted_mouse_event.clear()


def test_selection_is_linked_between_plot_and_slide(viewer, qtbot, slide_layer, source):
    panel = open_panel(viewer, "Explore")
    panel.source_selector.set_source(source)
    run_panel(qtbot, panel)
    view = panel.view
    assert [layer.name for layer in viewer.layers] == ["slide.tiff", NOVELTY_LAYER]

    click_slide(viewer, 100, 500, drag_px=50)
    assert SIMILARITY_LAYER not in viewer.layers
    click_slide(viewer, 100, 500)
    assert [view.neighbour_list.item(row).text() for row in range(5)] == ["MUS"] * 5
    similarity = viewer.layers[SIMILARITY_LAYER].get_value((160, 800), world=True)
    assert similarity == pytest.approx(1, abs=1e-3)
    marker = viewer.layers[MARKER_LAYER]
    assert marker.data_to_world(marker.data[0]) == pytest.approx(MPP * np.array([111.5, 495.5]))

    canvas, embedding = view.plot.canvas, view.embedding
    canvas.draw()
    x, y = canvas.figure.axes[0].transData.transform(embedding.plot[3])
    canvas.callbacks.process("button_press_event", MouseEvent("", canvas, x, y, 1))
    tile_centre = np.subtract(embedding.get_tile_centre(embedding.plotted_indices[3]), 0.5)
    assert viewer.scene.camera.center[-2:] == pytest.approx(MPP * tile_centre[::-1])
    assert view.neighbour_list.item(0).text() == "TUM"

    open_panel(viewer, "Segment")
    qtbot.waitUntil(lambda: len(viewer.layers) == 1)
    open_panel(viewer, "Explore")
    qtbot.waitUntil(lambda: SIMILARITY_LAYER in viewer.layers)
    viewer.layers.remove(slide_layer)
    qtbot.waitUntil(lambda: not viewer.layers)
    assert not view.isVisible()


def test_model_adapted_with_labelled_patches_opens_in_explore(
    viewer, qtbot, slide_layer, source, models_directory, monkeypatch
):
    preset = settings._PRESETS["quick"] | TINY_SRMA_OPTIONS | {"dense_steps": 1, "steps": 2}
    monkeypatch.setitem(settings._PRESETS, "quick", preset)
    adapt_panel = open_panel(viewer, "Adapt")
    adapt_panel.labels_checkbox.click()
    assert adapt_panel.primary_button.text() == "Choose the labelled patches first"
    assert adapt_panel.minutes_spin_box.value == 15
    adapt_panel.source_selector.set_source(source)
    monkeypatch.setattr("napari_srma.gui.widgets.review_view.ask_confirmation", lambda *_: True)
    run_panel(qtbot, adapt_panel)
    assert "reference tissue" in adapt_panel.controller.candidate.review.checked_tissue
    wait_for_job(qtbot, adapt_panel.comparison_view.job_bar)
    assert "After" in viewer.layers

    adapt_panel.explore_button.click()
    panel = open_panel(viewer, "Explore")
    qtbot.waitUntil(panel.view.isVisible, timeout=60_000)
    selector = panel.view.embedding_selector
    assert [selector.itemText(0), selector.itemText(1)] == ["Before: colorectal", "After: adapted"]
    selector.setCurrentIndex(1)
    assert panel.view.embedding.classes.codes == read_spec(find_model("colorectal")).classes.codes
    adapt_panel.candidate_view.keep_button.click()
    assert panel.adapted_model_selector.model == "colorectal-adapted"
    assert panel.adapted_model_selector.findText("adapted.safetensors") == -1
    spec = read_spec(models_directory / "colorectal-adapted.safetensors")
    assert spec.history[-1]["method"] == "srma"
