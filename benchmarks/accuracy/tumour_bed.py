"""The default tumour bed of saved results. Arguments: RESULTS

RESULTS has one result directory for each slide, named as in recipes/colorectal/slides.tsv. Exits
with status 1 if a bed has 3% of normal mucosa or more, or if a tumour-free slide has a bed or an
area to dissect. Normal mucosa is counted on the model's own map.
"""

import csv
import sys
from pathlib import Path

from benchmarks.common import LIPOMA_SLIDE, get_data_directory, print_result
from napari_srma import measure
from napari_srma.io.results.result_directory import SUMMARY_FILENAME, load_result

MAX_MUCOSA_FRACTION = 0.03
SLIDE_TABLE_PATH = Path(__file__).parents[2] / "recipes/colorectal/slides.tsv"
OTHER_BENIGN_SLIDES = {"BS10__HE1", "BS15__HE", Path(LIPOMA_SLIDE).stem}
"""A granular cell tumour, endometriosis and a lipoma: none has neoplastic epithelium."""


def list_tumour_free_slides() -> set[str]:
    with SLIDE_TABLE_PATH.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, dialect="excel-tab"))
    return {row["name"] for row in rows if row["tumour_free"] == "yes"} | OTHER_BENIGN_SLIDES


def run_benchmark(results_directory: Path) -> bool:
    """Print each slide's bed, and return whether all slides pass."""
    tumour_free_names = list_tumour_free_slides()
    paths = sorted(results_directory.glob(f"*/{SUMMARY_FILENAME}"))
    mucosa_fractions, false_bed_names, missing_bed_names = [], [], []
    for path in paths:
        name = path.parent.name
        # Accepted, so that a slide under review does not pass by having its outline withheld.
        metrics = measure(load_result(path.parent).with_acceptance(True)).figures
        text = f"tumour {metrics.composition.area_mm2['TUM']:7.3f} mm², "
        if bed := metrics.zones.get("tumour_bed"):
            mucosa_fractions.append(bed.area_mm2["NORM"] / bed.tissue_mm2)
            text += (
                f"bed {bed.tissue_mm2:6.2f} mm² with {mucosa_fractions[-1]:.1%} normal mucosa "
                f"and {bed.area_mm2['TUM'] / metrics.composition.area_mm2['TUM']:.0%} of the tumour"
            )
        else:
            text += "no bed"
        if name in tumour_free_names and metrics.zones:
            false_bed_names.append(name)
        if name not in tumour_free_names and not metrics.zones:
            missing_bed_names.append(name)
        print_result(f"{name}{' (tumour-free)' * (name in tumour_free_names)}", text)
    max_fraction = max(mucosa_fractions, default=0)
    tumour_free_count = sum(path.parent.name in tumour_free_names for path in paths)
    print_result(f"Most normal mucosa in {len(mucosa_fractions)} beds", f"{max_fraction:.1%}")
    print_result(f"Of {tumour_free_count} tumour-free slides, with a bed", str(false_bed_names))
    print_result("Slides with tumour but no bed", str(missing_bed_names))
    return bool(paths) and max_fraction < MAX_MUCOSA_FRACTION and not false_bed_names


if __name__ == "__main__":
    sys.exit(0 if run_benchmark(get_data_directory()) else 1)
