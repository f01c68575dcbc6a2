"""The menu that opens studies and adds slides to them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QFileDialog, QMenu, QWidget

from napari_srma.core.errors import ResultExistsError
from napari_srma.core.progress import Progress
from napari_srma.gui.state.slide_list import SlideList
from napari_srma.gui.state.study_link import wait_for_writes
from napari_srma.gui.widgets.dialogs import ask_confirmation, ask_save_target
from napari_srma.study.recent import list_recent_studies
from napari_srma.study.study import is_study_directory
from napari_srma.workflows.cohort.study_report import export_study_report

DEFAULT_STUDY_TITLE = "Slides outside any study"
_SUFFIX_BY_FILTER = {"Report (*.pdf)": ".pdf", "Report (*.html)": ".html"}


def _open_in_desktop(path: Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(path)))


def add_menu_action(
    menu: QMenu, text: str, callback: Callable[[], object], *, is_enabled: bool = True
) -> None:
    action = menu.addAction(text.replace("&", "&&"))
    action.setEnabled(is_enabled)
    action.triggered.connect(lambda *_: callback())


class StudyMenu(QMenu):
    def __init__(self, slide_list: SlideList, parent: QWidget) -> None:
        super().__init__(parent)
        self._slide_list = slide_list
        self._link = slide_list.session.study_link
        self.aboutToShow.connect(self._populate_menu)

    def open_paths(self, paths: list[Path]) -> None:
        """Open a study, or add slides and directories to the open study or else to a new one."""
        if len(paths) == 1 and is_study_directory(paths[0]):
            self._slide_list.open_study(paths[0])
        elif self._link.named_study:
            self._slide_list.add_slides(paths)
        else:
            self._create_study(paths)

    def _populate_menu(self) -> None:
        self.clear()
        study = self._link.named_study
        add_menu_action(self, "New study from a folder of slides…", self._ask_new_study)
        add_menu_action(self, "Open a study…", self._ask_existing_study)
        self.addSeparator()
        add_menu_action(self, "Add slides…", self._ask_slides)
        add_menu_action(self, "Add a folder…", self._ask_slide_directory)
        add_menu_action(self, "Find missing slides…", self._ask_relink_directory)
        add_menu_action(
            self, "Show the results folder", self._show_directory, is_enabled=bool(study)
        )
        self.addSeparator()
        add_menu_action(self, "Show the study report", self._show_report)
        add_menu_action(self, "Save the study report…", self._save_report)
        self.addSeparator()
        open_study = self._slide_list.open_study
        for directory in list_recent_studies():
            text = f"{directory.name} (in {directory.parent.name})"
            add_menu_action(self, text, partial(open_study, directory))
        add_menu_action(
            self, DEFAULT_STUDY_TITLE, partial(open_study, None), is_enabled=bool(study)
        )

    def _ask_directory(self, title: str, initial: Path | str = "") -> Path | None:
        directory = QFileDialog.getExistingDirectory(self.parentWidget(), title, str(initial))
        return Path(directory) if directory else None

    def _create_study(self, paths: list[Path]) -> None:
        title = "Choose or create a folder for the study's results"
        if directory := self._ask_directory(title, paths[0].parent):
            self._slide_list.open_study(directory, paths)

    def _ask_new_study(self) -> None:
        if directory := self._ask_directory("Choose the folder of slides"):
            self._create_study([directory])

    def _ask_existing_study(self) -> None:
        directory = self._ask_directory("Choose the study's results folder")
        if directory and is_study_directory(directory):
            self._slide_list.open_study(directory)
        elif directory:
            self._slide_list.job.set_status(
                f"{directory.name} holds no study. Choose the folder with cohort.csv, "
                "or start a new study.",
                is_warning=True,
            )

    def _ask_slides(self) -> None:
        if paths := QFileDialog.getOpenFileNames(self.parentWidget(), "Add slides")[0]:
            self.open_paths(list(map(Path, paths)))

    def _ask_slide_directory(self) -> None:
        if directory := self._ask_directory("Add a folder of slides"):
            self.open_paths([directory])

    def _ask_relink_directory(self) -> None:
        if directory := self._ask_directory("Choose the folder that the slides are in now"):
            self._slide_list.relink_slides(directory)

    def _show_directory(self) -> None:
        _open_in_desktop(self._link.get_study().directory)

    def _show_report(self) -> None:
        self._export_report(None, _open_in_desktop)

    def _save_report(self) -> None:
        title = "Save the study report"
        if target := ask_save_target(self.parentWidget(), title, "Study report", _SUFFIX_BY_FILTER):
            self._export_report(target.path, self._show_saved_status)

    def _show_saved_status(self, path: Path) -> None:
        self._slide_list.job.set_status(f"Saved {path}")

    def _export_report(
        self, path: Path | None, on_written: Callable[[Path], None], overwrite: bool = False
    ) -> None:
        """Write the report in the background, after the edits that are still queued."""
        job = self._slide_list.job

        def run_task(progress: Progress) -> Path:
            wait_for_writes()
            study = self._link.get_study()
            return export_study_report(study, path, overwrite=overwrite, progress=progress)

        def on_error(error: Exception) -> None:
            if not isinstance(error, ResultExistsError):
                job.report_error(error)
            elif ask_confirmation(self.parentWidget(), f"Replace {error.target}?"):
                self._export_report(path, on_written, overwrite=True)

        self._slide_list.session.recorder.flush_edits()
        job.submit_request(run_task, on_written, on_error=on_error)
