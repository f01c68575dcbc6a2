"""Selecting a directory of labelled patches, and its resolution."""

from qtpy.QtWidgets import QWidget

from napari_srma.datasets.recipe import PATCH_UM, Source
from napari_srma.gui.widgets.controls import PathEdit, create_mpp_spin_box
from napari_srma.gui.widgets.layout import create_row, set_column_layout


class SourceSelector(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.directory_edit = PathEdit(tooltip="A folder with one subfolder of images per class.")
        self.mpp_spin_box = create_mpp_spin_box(
            "unknown", tooltip=f"If unknown, each patch is assumed to span {PATCH_UM} µm."
        )
        mpp_row = create_row("Their µm per pixel", self.mpp_spin_box.native)
        set_column_layout(self, create_row("Labelled patches", self.directory_edit.native), mpp_row)
        mpp_row.hide()
        self.directory_edit.changed.connect(lambda: mpp_row.setVisible(self.source is not None))

    @property
    def source(self) -> Source | None:
        if self.directory_edit.path is None:
            return None
        return Source(folder=self.directory_edit.path, mpp=self.mpp_spin_box.value or None)

    def set_source(self, source: Source) -> None:
        self.directory_edit.value = source.folder
        self.mpp_spin_box.value = source.mpp or 0
