"""The open slides and the directories to adapt to."""

from pathlib import Path

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QFileDialog, QListWidget, QListWidgetItem, QWidget

from napari_srma.gui.state.entries import SlideEntry
from napari_srma.gui.state.session import Session
from napari_srma.gui.widgets.controls import create_button
from napari_srma.gui.widgets.layout import set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.slides.slide import Slide

_LIST_HEIGHT_PX = 64


class TargetChecklist(QWidget):
    """A new slide or directory starts checked."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._directories: list[Path] = []
        self._items: dict[SlideEntry | Path, QListWidgetItem] = {}
        self.list_widget = QListWidget()
        self.list_widget.setFixedHeight(_LIST_HEIGHT_PX)
        add_button = create_button("Add a folder of slides or patches…", self._ask_directory)
        set_column_layout(self, self.list_widget, add_button)
        self.list_widget.itemChanged.connect(self.changed)
        subscribe(self._refresh_widgets, session.slides_changed)
        self._refresh_widgets()

    @property
    def checked_targets(self) -> list[Slide | Path]:
        targets = [
            target if isinstance(target, Path) else target.slide
            for target, item in self._items.items()
            if item.checkState() == Qt.CheckState.Checked
        ]
        return [target for target in targets if target is not None]

    def _ask_directory(self) -> None:
        directory = QFileDialog.getExistingDirectory(self, "Slides or patches")
        if directory and Path(directory) not in self._directories:
            self._directories.append(Path(directory))
            self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        check_states = {target: item.checkState() for target, item in self._items.items()}
        targets: list[SlideEntry | Path] = [entry for entry in self._session.slides if entry.slide]
        self._items = {}
        self.list_widget.clear()
        for target in targets + self._directories:
            item = self._items[target] = QListWidgetItem(target.name)
            item.setCheckState(check_states.get(target, Qt.CheckState.Checked))
            self.list_widget.addItem(item)
        self.changed.emit()
