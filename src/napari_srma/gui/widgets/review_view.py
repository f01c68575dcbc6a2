"""The verdict on a new model, its change per class, and the choice to keep it."""

from qtpy.QtWidgets import QCheckBox, QDialog, QDialogButtonBox, QLineEdit, QVBoxLayout, QWidget

from napari_srma.gui.state.candidate import CandidateController
from napari_srma.gui.state.formatting import join_sentences
from napari_srma.gui.widgets.controls import StatusLabel, create_button
from napari_srma.gui.widgets.dialogs import ask_confirmation
from napari_srma.gui.widgets.layout import create_row, set_column_layout
from napari_srma.gui.widgets.lifetime import subscribe
from napari_srma.gui.widgets.table import Table
from napari_srma.models.review import ModelReview

_DIALOG_WIDTH_PX = 420


class ReviewTable(Table):
    def __init__(self) -> None:
        super().__init__("Old → new, %", "Recognised", "Your slides")
        self.horizontalHeaderItem(1).setToolTip("How much of the reference tissue is right.")
        self.horizontalHeaderItem(2).setToolTip("The class's share of a sample of your tissue.")

    def set_review(self, review: ModelReview) -> None:
        self.set_rows(review.format_rows())
        self.set_row_colours(change.tissue_class for change in review.changes)
        self.setColumnHidden(1, review.false_tumour is None)
        self.setColumnHidden(2, not any(change.share for change in review.changes))
        self.setVisible(bool(review.changes))


class KeepModelDialog(QDialog):
    """Asks for a taught model's name, and whether to keep the part of it that does harm."""

    def __init__(self, parent: QWidget, name: str, review: ModelReview | None) -> None:
        super().__init__(parent)
        self.setWindowTitle("Keep as a model")
        self.setMinimumWidth(_DIALOG_WIDTH_PX)
        review = review or ModelReview()
        verdict_label, table = StatusLabel(), ReviewTable()
        self.name_edit = QLineEdit(name)
        self.keep_anyway_checkbox = QCheckBox("Keep all of it anyway")
        buttons = QDialogButtonBox.StandardButton
        button_box = QDialogButtonBox(buttons.Ok | buttons.Cancel)
        button_box.accepted.connect(self.accept)
        button_box.rejected.connect(self.reject)
        layout, name_row = QVBoxLayout(self), create_row("Name", self.name_edit)
        for widget in (verdict_label, table, self.keep_anyway_checkbox, name_row, button_box):
            layout.addWidget(widget)
        message = review.summary
        if review.is_harmful:
            message = (
                "Only the part of this fit that is safe for other slides will be kept. "
                f"All of it would do harm, as below. {review.describe_harms()}"
            )
        verdict_label.set_message(message, is_warning=review.needs_attention)
        table.set_review(review)
        self.keep_anyway_checkbox.setVisible(review.is_harmful)
        self.name_edit.setFocus()


class CandidateView(QWidget):
    """Hidden while `controller` has no candidate. `buttons` go beside Keep and Discard."""

    def __init__(self, controller: CandidateController, *buttons: QWidget) -> None:
        super().__init__()
        self._controller = controller
        self.verdict_label = StatusLabel()
        self.name_edit = QLineEdit()
        self.keep_button = create_button("Keep", self._register_candidate)
        self.discard_button = create_button("Discard", controller.discard_candidate)
        self.score_table = Table("Held-out Dice", "Slides", "Old", "New")
        self.score_table.setToolTip("From 0 to 1, on a sample of map pixels, before smoothing.")
        self.review_table = ReviewTable()
        set_column_layout(
            self,
            self.verdict_label,
            create_row("Name", self.name_edit),
            create_row(self.keep_button, self.discard_button, *buttons),
            self.score_table,
            self.review_table,
        )
        subscribe(self._refresh_widgets, controller.candidate_changed)
        self.hide()

    def _refresh_widgets(self) -> None:
        candidate = self._controller.candidate
        self.setVisible(candidate is not None)
        if candidate is None:
            return
        review = candidate.review
        self.verdict_label.set_message(
            join_sentences(review.summary, *review.notes), is_warning=review.needs_attention
        )
        self.name_edit.setText(self._controller.suggest_name())
        self.keep_button.setText("Keep anyway…" if review.is_harmful else "Keep")
        self.score_table.set_rows(candidate.score_rows)
        self.score_table.setVisible(bool(candidate.score_rows))
        self.review_table.set_review(review)

    def _register_candidate(self) -> None:
        candidate = self._controller.candidate
        keep_anyway = bool(
            candidate
            and candidate.review.is_harmful
            and ask_confirmation(self, f"{candidate.review.summary}\n\nKeep it anyway?")
        )
        self._controller.register_candidate(self.name_edit.text().strip(), keep_anyway=keep_anyway)
