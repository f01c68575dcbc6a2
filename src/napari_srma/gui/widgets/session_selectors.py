"""Combo boxes for the session's active slide and active result."""

from qtpy.QtCore import QSignalBlocker

from napari_srma.gui.state.session import Session
from napari_srma.gui.widgets.controls import CompactComboBox
from napari_srma.gui.widgets.lifetime import subscribe


class _SessionSelector(CompactComboBox):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def _set_items(self, names: list[str], current_index: int) -> None:
        with QSignalBlocker(self):
            if names != [self.itemText(index) for index in range(self.count())]:
                self.clear()
                self.addItems(names)
            self.setCurrentIndex(current_index)


class SlideSelector(_SessionSelector):
    """Lists the open slides, and the slides of which only results are open."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._refresh_widgets()
        subscribe(self._refresh_widgets, session.slides_changed)
        self.currentIndexChanged.connect(self._activate_slide)

    def _refresh_widgets(self) -> None:
        entries, active = self._session.slides, self._session.active_slide
        names = [entry.name if entry.slide else f"{entry.name} (not open)" for entry in entries]
        self._set_items(names, entries.index(active) if active else -1)

    def _activate_slide(self, index: int) -> None:
        self._session.activate_slide(self._session.slides[index])


class ResultSelector(_SessionSelector):
    """Lists the active slide's results."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._refresh_widgets()
        subscribe(self._refresh_widgets, session.results_changed)
        self.currentIndexChanged.connect(self._activate_result)

    def _refresh_widgets(self) -> None:
        results, active = self._session.results, self._session.active_result
        names = [result.name for result in results]
        self._set_items(names, results.index(active) if active else -1)

    def _activate_result(self, index: int) -> None:
        self._session.activate_result(self._session.results[index])
