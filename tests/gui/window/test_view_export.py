import io

import numpy as np
import pytest
from napari.layers import Layer, Shapes
from PIL import Image
from support.builders import TISSUE_RGB, make_segmentation
from support.documents import measure_scale_bar_px, read_report_text

from napari_srma import InputError, open_slide
from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import ResultExistsError
from napari_srma.gui.layers.overlay_layers import OverlayLayers
from napari_srma.gui.layers.overlays import create_map_overlay
from napari_srma.gui.layers.slide_layers import create_slide_layer_data
from napari_srma.gui.panels.measure.layers import BED, COLOUR_BY_NAME, MARGIN
from napari_srma.gui.state.entries import ResultEntry
from napari_srma.gui.widgets.dialogs import SaveTarget
from napari_srma.gui.window import view_export
from napari_srma.gui.window.view_capture import capture_view
from napari_srma.io.exports.map_rendering import DrawMode, MapStyle
from napari_srma.reports.document import Columns, Figure, Legend
from napari_srma.reports.view_figure import write_figure

CLASSES = ClassSet.from_names(["TUM", "间质 #1"]).with_background()
SLIDE_WIDTH_PX, FIGURE_WIDTH_PX = 1600, 2126
SCALE_BAR_HEIGHT_PX = 48
SCALE = FIGURE_WIDTH_PX / SLIDE_WIDTH_PX


def open_tissue_slide(context, mpp=0.5):
    slide = open_slide(np.full((800, SLIDE_WIDTH_PX, 3), TISSUE_RGB, np.uint8), mpp)
    context.viewer.add_layer(Layer.create(*create_slide_layer_data(slide)))
    context.viewer.reset_view()
    context.viewer.scene.camera.zoom *= 0.9
    return slide


@pytest.fixture
def result(context, scheduler):
    """A map with tumour left of x 640, drawn opaque."""
    slide = open_tissue_slide(context)
    values = np.tile([1] * 20 + [2] * 30, (25, 1))
    segmentation = make_segmentation(values, classes=CLASSES, slide_id=slide.fingerprint)
    entry = context.session.add_result(ResultEntry(segmentation), context.session.active_slide)
    context.result_layers.set_style(MapStyle(mode=DrawMode.FILL, opacity=1))
    scheduler.run_callbacks()
    return entry


def render_view(context):
    """Return the RGB of each panel, and the names in the legend."""
    blocks = capture_view(context)[1]().blocks
    cells = [cell for row in blocks if isinstance(row, Columns) for cell in row.columns if cell]
    names = [entry.name for block in blocks if isinstance(block, Legend) for entry in block.entries]
    return [np.array(Image.open(io.BytesIO(cell[-1].picture.source))) for cell in cells], names


def test_view_has_the_map_its_legend_and_a_true_scale_bar(context, result):
    [rgb], names = render_view(context)
    assert rgb.shape == (FIGURE_WIDTH_PX // 2 + SCALE_BAR_HEIGHT_PX, FIGURE_WIDTH_PX, 3)
    assert names == ["Tumour epithelium", "间质 #1"]
    is_tumour = (rgb[500] == CLASSES.members[0].colour).all(axis=1)
    assert is_tumour.sum() == pytest.approx(640 * SCALE, abs=4)
    assert measure_scale_bar_px(rgb) == pytest.approx(200 / 0.5 * SCALE, abs=1)


def test_view_follows_the_camera_and_the_overlay_key(context, result):
    camera = context.viewer.scene.camera
    camera.center, camera.zoom = (200, 600), 10 * camera.zoom
    [rgb], names = render_view(context)
    assert (names, tuple(rgb[100, 100])) == (["间质 #1"], CLASSES.members[1].colour)
    context.overlay_toggle.set_visible(False)
    [rgb], names = render_view(context)
    assert (names, tuple(rgb[100, 100])) == ([], TISSUE_RGB)
    camera.center = (5000, 5000)
    with pytest.raises(InputError, match="No part of the slide"):
        capture_view(context)


def test_other_layers_are_drawn_where_the_viewer_shows_them(context):
    open_tissue_slide(context)
    viewer, options = context.viewer, {"scale": (50, 50), "units": ("µm", "µm"), "opacity": 1}
    heat = viewer.add_image(
        np.array([[0.0, 1.0]]), name="Heat", colormap="green", translate=(124.75, 224.75), **options
    )
    heat.colorbar.visible = True
    viewer.add_shapes(
        [[(6, 1), (6, 9)]], shape_type="line", edge_color="red", name="Cut", **options
    )
    viewer.scene.camera.zoom /= 2
    [rgb], names = render_view(context)
    rows, columns = np.nonzero((rgb == (0, 255, 0)).all(axis=2))
    box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    assert box == pytest.approx(np.array((500, 200, 600, 300)) * SCALE, abs=1)
    assert (names, tuple(rgb[round(600.5 * SCALE), 600])) == (["Cut"], (255, 0, 0))
    blocks = capture_view(context)[1]().blocks
    assert [block.caption for block in blocks if isinstance(block, Figure)] == ["Heat"]


def test_layer_finer_than_the_figure_is_subsampled_in_position(context):
    open_tissue_slide(context)
    values = np.zeros((100, 6400), np.uint8)
    values[:, 3200:4800] = 1
    context.viewer.add_labels(values, name="Mine", scale=(0.125, 0.125), units=("µm", "µm"))
    context.viewer.reset_view()
    [rgb], names = render_view(context)
    columns = np.flatnonzero((rgb[10] != TISSUE_RGB).any(axis=1))
    assert names == ["Mine"]
    assert columns[[0, -1]] == pytest.approx(np.array((800, 1200)) * SCALE, abs=2)


def test_measured_zones_are_named_by_their_colour(context):
    open_tissue_slide(context)
    colours = [(*np.divide(COLOUR_BY_NAME[name], 255), 1) for name in (BED, MARGIN)]
    lines = [[(y, 50), (y, 500)] for y in (100, 200)]
    layer = Shapes(lines, shape_type="path", edge_color=np.array(colours), units=("µm", "µm"))
    context.registry.add_overlay(layer)
    assert render_view(context)[1] == [BED, MARGIN]


def test_side_by_side_views_become_panels(context, result):
    labels = result.segmentation.labels
    OverlayLayers(context).show_overlays(
        context.slide_layers.active_layer, [create_map_overlay(labels)] * 2
    )
    (first, second), names = render_view(context)
    np.testing.assert_array_equal(first, second)
    assert (first.shape[1] < FIGURE_WIDTH_PX / 2, "Tumour epithelium" in names) == (True, True)


def test_slide_without_resolution_gets_no_scale_bar(context, tmp_path):
    open_tissue_slide(context, mpp=None)
    [rgb], _ = render_view(context)
    assert (rgb == TISSUE_RGB).all()
    write_figure(tmp_path / "view.pdf", capture_view(context)[1](), overwrite=False)
    assert "The pixel size is unknown" in read_report_text(tmp_path / "view.pdf")


def test_files_have_print_resolution_and_unchanged_pixels(
    context, result, scheduler, tmp_path, monkeypatch
):
    [expected], _ = render_view(context)
    messages, path = [], tmp_path / "view.png"
    monkeypatch.setattr(view_export, "ask_save_target", lambda *_: SaveTarget(path, ""))
    monkeypatch.setattr(view_export, "show_info", messages.append)
    view_export.export_view(None, context)
    scheduler.run_until_idle()
    assert messages == [f"Saved {path}"]
    with Image.open(path) as image:
        assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
        np.testing.assert_array_equal(np.array(image)[: len(expected)], expected)
    figure = capture_view(context)[1]()
    write_figure(tmp_path / "view.pdf", figure, overwrite=False)
    assert "间质 #1" in read_report_text(tmp_path / "view.pdf")
    (tmp_path / "view.tif").write_bytes(b"earlier")
    with pytest.raises(ResultExistsError):
        write_figure(tmp_path / "view.tif", figure, overwrite=False)
    with pytest.raises(InputError, match=r"Use \.png"):
        write_figure(tmp_path / "view.gif", figure, overwrite=False)
