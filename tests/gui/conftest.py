"""Fixtures of the GUI tests. Only those that depend on `viewer` need Qt and a display."""

import gc
import threading

import pytest
from support.scheduler import ManualScheduler

from napari_srma.gui.panels.segment import controller as segment_controller
from napari_srma.gui.state.session import Session
from napari_srma.gui.state.study_link import wait_for_writes


@pytest.fixture
def scheduler():
    return ManualScheduler()


@pytest.fixture
def session(scheduler, corrections_directory):
    session = Session(scheduler)
    yield session
    session.close()
    wait_for_writes()


@pytest.fixture
def context(scheduler, corrections_directory):
    """A `ViewerContext` on a `ViewerModel` without a window."""
    from napari.components import ViewerModel

    from napari_srma.gui.layers.context import ViewerContext

    context = ViewerContext(ViewerModel(), scheduler)
    yield context
    context.session.close()
    wait_for_writes()


@pytest.fixture
def viewer(make_napari_viewer, npe2pm, corrections_directory):
    from napari_srma.gui.widgets.lifetime import close_sessions

    npe2pm.register("napari")
    npe2pm.register("napari-srma")
    # napari runs a full collection whenever a layer is removed. Exempt all earlier objects.
    gc.collect()
    gc.freeze()
    viewer = make_napari_viewer(show=True)
    viewer.window.resize(1366, 768)
    yield viewer
    close_sessions()
    wait_for_writes()


@pytest.fixture
def segment_panel(viewer, dark_model):
    """The Segment panel with `dark_model`, docked with all other panels."""
    from napari_srma.gui.window.docks import dock_panels

    panel = dock_panels(viewer)
    panel.model_selector.select_model(dark_model)
    return panel


@pytest.fixture
def marker_layer(viewer, segment_panel, marker_slide_path):
    return viewer.open(marker_slide_path, plugin="napari-srma")[0]


@pytest.fixture
def resume_event(monkeypatch):
    """Blocks a segmentation job after its first tile, until it is set or the job is cancelled."""
    event, run_segmentation = threading.Event(), segment_controller.run_segmentation

    def run_blocking(slide, settings, region, progress, on_tile, **options):
        def publish_and_block(labels):
            on_tile(labels)
            while not event.wait(0.01):
                progress.advance(0)

        return run_segmentation(
            slide, settings, region, progress, on_tile=publish_and_block, **options
        )

    monkeypatch.setattr(segment_controller, "run_segmentation", run_blocking)
    yield event
    event.set()
