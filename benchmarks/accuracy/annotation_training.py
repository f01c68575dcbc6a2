"""Train on my annotations: held-out Dice, and the time that it takes.

python -m benchmarks.accuracy.annotation_training SLIDES [MODEL]

SLIDES is a directory of slides with annotation files beside them.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import get_data_directory, print_result
from napari_srma import Source, Study, open_slide
from napari_srma.datasets.tiles.discovery import list_annotated_slides
from napari_srma.io.annotations.drawn import Annotations
from napari_srma.io.annotations.reader import read_ground_truth
from napari_srma.study.ground_truth import save_annotation_change
from napari_srma.workflows.annotations.importing import convert_to_regions
from napari_srma.workflows.annotations.train import train_on_annotations


def create_study(slide_directory: Path, study_directory: Path) -> Study:
    study = Study(study_directory)
    for annotated in list_annotated_slides(Source(folder=slide_directory)):
        if annotated.annotation_path:
            with open_slide(annotated.slide_path) as slide:
                imported = convert_to_regions(read_ground_truth(annotated.annotation_path), slide)
            [row] = study.add_slides([annotated.slide_path])
            with study.edit_slide(row.slide_id) as store:
                annotations = Annotations(imported.regions)
                save_annotation_change(store.directory, Annotations(), annotations)
    return study


def main() -> None:
    with TemporaryDirectory() as directory:
        study = create_study(get_data_directory(), Path(directory))
        start_time = time.perf_counter()
        training = train_on_annotations(study, model=(*sys.argv[2:], "colorectal")[0])
        seconds = time.perf_counter() - start_time
    print_result(f"Training on {len(training.slide_names)} slides", f"{seconds:.0f} s")
    for label, scores in training.scores.items():
        print_result(
            f"Dice of {label} ({scores.slide_count} slides, {scores.area_mm2:.2f} mm²)",
            f"{scores.old_dice:.3f} to {scores.new_dice:.3f}",
        )
    print(training.review.summary, *training.review.notes, *training.notes, sep="\n")


if __name__ == "__main__":
    main()
