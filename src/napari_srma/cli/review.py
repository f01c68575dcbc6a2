"""The options and output of the commands that check a changed model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from napari_srma.cli.terminal import print_warning

if TYPE_CHECKING:
    from napari_srma.models.review import ModelReview

KeepAnywayOption = Annotated[
    bool, Option("--keep-anyway", help="Write the new model even if it is found to do harm.")
]
StudyOption = Annotated[
    Path | None, Option(help="A results directory, whose slides the new model is checked on too.")
]


def print_review(review: "ModelReview") -> None:
    """Print the verdict and the change of each class."""
    print(review.summary)
    if rows := review.format_rows():
        width = max(len(name) for name, _, _ in rows)
        for name, recognised, share in [("", "Reference, % right", "Your slides, %"), *rows]:
            print(f"{name:<{width}}  {recognised:>18}  {share:>14}".replace("→", "to"))
    for note in review.notes:
        print_warning(note)
    if review.held_back_path:
        print_warning(
            f"The output holds the original model. The new one is {review.held_back_path}: "
            "use that file, or --keep-anyway, to keep it."
        )
