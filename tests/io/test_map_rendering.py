from dataclasses import replace

import numpy as np
import pytest
from support.builders import make_segmentation, paint_labels

from napari_srma.core.classes import COLORECTAL_CLASSES, ClassSet
from napari_srma.core.grid import Grid
from napari_srma.core.quality import ArtefactKind
from napari_srma.io.exports.map_rendering import (
    DrawMode,
    MapContent,
    MapStyle,
    draw_map,
    list_drawn_classes,
    render_map,
)

TUMOUR, STROMA = COLORECTAL_CLASSES.members[:2]
BOUNDARY_X = 320


@pytest.fixture
def result():
    """Tumour left of `BOUNDARY_X`, then stroma, then glass."""
    return make_segmentation(np.tile([1] * 10 + [2] * 10 + [10] * 10, (20, 1)))


def make_view(magnification):
    """Make a view of 40 × 60 px that is centred on the boundary."""
    step = 20 / magnification
    return Grid(BOUNDARY_X - 30 * step, 320 - 20 * step, step, (40, 60), 0.5)


def render_whole_map(result, **style):
    """Render at 4 px per cell."""
    return render_map(result, result.labels.grid.subdivide_cells(4), MapStyle(**style))


@pytest.mark.parametrize("magnification", [5, 10, 40, 400])
def test_outlines_keep_their_width_and_side_at_any_zoom(result, magnification):
    row = render_map(result, make_view(magnification), MapStyle(mode=DrawMode.OUTLINE))[20]
    assert np.flatnonzero(row[:, 3] > 127).tolist() == [28, 29, 30, 31]
    assert row[28, :3].tolist() == pytest.approx(TUMOUR.colour, abs=3)
    assert row[31, :3].tolist() == pytest.approx(STROMA.colour, abs=3)


def test_fill_fades_with_zoom_only_in_the_automatic_mode(result):
    def get_alphas(mode):
        style = MapStyle(mode=mode)
        return [render_map(result, make_view(zoom), style)[20, 22, 3] for zoom in (1, 5, 10, 40)]

    alphas = get_alphas(DrawMode.AUTO)
    assert alphas[0] == 128 > alphas[1] > 25 > alphas[2] > alphas[3] == 0
    assert get_alphas(DrawMode.BOTH) == get_alphas(DrawMode.FILL) == [128] * 4
    assert get_alphas(DrawMode.OUTLINE) == [0] * 4


def test_hidden_classes_glass_and_zero_opacity_leave_the_slide_unchanged(result):
    view = result.labels.grid.subdivide_cells(4)
    rgb = np.full((*view.shape, 3), 200, np.uint8)
    style = MapStyle(hidden_codes=frozenset({"TUM", "BACK"}))
    is_changed = (draw_map(rgb, result, view, style) != rgb).any(axis=2)
    assert is_changed[40, [20, 60, 100]].tolist() == [False, True, False]
    assert list_drawn_classes(result, view, style) == [STROMA]
    assert np.array_equal(draw_map(rgb, result, view, MapStyle(opacity=0)), rgb)


def test_corrections_are_drawn_with_the_prediction_or_apart_from_it(result):
    corrected = paint_labels(result, np.s_[5:15, 2:8], 2)

    def render_cells(result, content):
        return render_whole_map(result, content=content)[[40, 4], 20]

    stroma, tumour = render_cells(corrected, MapContent.MAP)
    assert stroma[:3].tolist() == pytest.approx(STROMA.colour, abs=2)
    assert np.array_equal(render_cells(corrected, MapContent.PREDICTION), [tumour, tumour])
    assert np.array_equal(render_cells(corrected, MapContent.CORRECTIONS), [stroma, [0] * 4])
    taught = make_segmentation(corrected.labels.values)
    taught = taught.apply_corrections(corrected.get_corrections())
    assert np.array_equal(render_cells(taught, MapContent.CORRECTIONS), [stroma, [0] * 4])


def test_artefacts_and_excluded_areas_are_hatched_until_they_are_put_back(result):
    artefacts = np.zeros_like(result.predicted)
    artefacts[:10, :10] = ArtefactKind.FOLD
    values = result.predicted * (artefacts == 0)
    result = make_segmentation(values, scores=result.scores.values)
    result = paint_labels(replace(result, artefacts=artefacts), np.s_[:, 12:18], 0)
    rgba = render_whole_map(result)
    assert np.ptp(rgba[20, 5:35, 3]) > 100 < np.ptp(rgba[20, 52:68, 3])
    names = [item.name for item in list_drawn_classes(result, result.labels.grid)]
    assert names == [TUMOUR.name, STROMA.name, "Fold", "Excluded by you"]
    assert np.ptp(render_whole_map(result.restore_artefacts())[20, 5:35, 3]) == 0


def test_map_with_the_most_classes_and_view_outside_the_map():
    classes = ClassSet.from_names([f"class {index}" for index in range(253)]).with_background()
    result = make_segmentation([[253, 0, 254]], classes=classes)
    rgba = render_map(result, result.labels.grid.subdivide_cells(9), MapStyle(mode=DrawMode.FILL))
    assert rgba[4, 4::9, 3].tolist() == [128, 0, 0]
    assert not render_map(result, Grid(5000, 0, 1, (8, 8), 0.5)).any()
