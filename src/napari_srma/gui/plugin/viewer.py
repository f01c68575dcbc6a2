"""The launcher's viewer, which opens every file without asking for a reader."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import napari
from napari.layers import Layer
from napari.utils.notifications import show_warning
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QWidget

from napari_srma.core.errors import InputError
from napari_srma.gui.plugin.annotation_drop import is_annotation_file, read_annotations
from napari_srma.gui.plugin.reader import get_reader, read_layers
from napari_srma.gui.widgets.lifetime import get_viewer_context
from napari_srma.gui.widgets.panel import open_slide_list


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


class SlideViewer(napari.Viewer):
    """napari's reader preferences would do the same, but also change the user's plain napari."""

    def open(self, path: Any, *, plugin: str | None = "napari", **options: Any) -> list[Layer]:
        """Open `path` as napari does, but with this plugin if `plugin` is None.

        File > Open and drag and drop pass None.
        """
        if plugin is not None:
            return super().open(path, plugin=plugin, **options)
        paths = [path] if isinstance(path, str | Path) else path
        return self._open_paths(list(map(Path, paths)))

    def _open_paths(self, paths: Sequence[Path]) -> list[Layer]:
        if any(path.is_dir() and get_reader(str(path)) is not read_layers for path in paths):
            # A dialog during a drop would block the file manager.
            add_to_study = partial(open_slide_list(self).study_menu.open_paths, list(paths))
            get_viewer_context(self).session.scheduler.post_callback(add_to_study)
            return []
        layers = []
        # A mask is recognised only once its slide, which is the larger file, is open.
        for path in sorted(paths, key=_get_file_size, reverse=True):
            try:
                if is_annotation_file(path, self):
                    read_annotations(str(path))
                else:
                    layers += [self.add_layer(Layer.create(*data)) for data in read_layers(path)]
            except InputError as error:
                show_warning(str(error))
        return layers


class DropFilter(QObject):
    """Opens files that are dropped on any part of `window` that does not take them itself."""

    def __init__(self, viewer: SlideViewer, window: QWidget) -> None:
        super().__init__(window)
        self._viewer = viewer
        window.setAcceptDrops(True)
        window.installEventFilter(self)

    def eventFilter(self, source: QObject, event: QEvent) -> bool:
        if event.type() not in {QEvent.Type.DragEnter, QEvent.Type.Drop}:
            return False
        paths = [url.toLocalFile() for url in event.mimeData().urls() if url.isLocalFile()]
        if paths:
            event.setDropAction(Qt.DropAction.CopyAction)
            event.accept()
            if event.type() == QEvent.Type.Drop:
                self._viewer.open(paths, plugin=None)
        return bool(paths)
