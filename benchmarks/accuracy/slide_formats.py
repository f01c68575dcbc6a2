"""Check that `napari-srma segment` gives one tissue the same map in every file format.

Run `python -m benchmarks.accuracy.slide_formats DIRECTORY`. DIRECTORY holds `plain.tif` and the
variants of it that are named below. The exit status is 1 if any check fails.
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile

from napari_srma import load_result

MIN_AGREEMENT = 0.95
CROP_PX = 768
EQUAL_TO_REFERENCE = (
    "dicom_padded", "dicom_jpeg_tagged_rgb", "dicom_no_extension", "dicom_bad_icc", "he.qptiff",
    "z_stack.ome.tif", "jpegxr.czi", "left.bif",
)  # fmt: skip
SPLIT_COLUMNS = {"two_scenes.ome.tif": 1100, "dissimilar.scn": 1024}
"""The column of the reference at which each file's second scene starts."""
DEEP, PLANAR, PREVIEW = "brightfield_12bit.ome.tif", "bf_cmu_jpeg.ome.tif", "lonely.mrxs"


def write_references(directory: Path, output_directory: Path) -> dict[str, Path]:
    """Write the reference's pixels for each slide, losslessly where it shows only a part."""
    rgb = tifffile.imread(directory / "plain.tif")
    crops = {DEEP: rgb[:CROP_PX, :CROP_PX]}
    for name, column in SPLIT_COLUMNS.items():
        crops |= {f"{name}#scene-1": rgb[:, :column], f"{name}#scene-2": rgb[:, column:]}
    references = dict.fromkeys(EQUAL_TO_REFERENCE, directory / "plain.tif")
    for index, (name, crop) in enumerate(crops.items()):
        references[name] = output_directory / f"reference-{index}.tif"
        tifffile.imwrite(references[name], crop, resolution=(1e4 / 0.504,) * 2, resolutionunit=3)
    return references


def segment_slides(paths: list[Path], output_directory: Path) -> dict[str, dict[str, str]]:
    """Return the rows of the table by slide name."""
    command = [sys.executable, "-m", "napari_srma", "segment", *paths, "--out", output_directory]
    subprocess.run(command, stdout=subprocess.DEVNULL)
    with (output_directory / "cohort.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return {row["slide"]: row | {"result": str(output_directory / row["result"])} for row in rows}


def check_slides(directory: Path, work_directory: Path) -> list[tuple[str, bool, str]]:
    """Return each slide's name, whether it passed, and its outcome."""
    references = write_references(directory, work_directory)
    names = [*EQUAL_TO_REFERENCE, *SPLIT_COLUMNS, DEEP, PLANAR, PREVIEW]
    # Its pixels equal those of another directory, with which it would share a row.
    names.remove("dicom_bad_icc")
    rows = segment_slides([directory / name for name in names], work_directory / "slides")
    other_paths = [directory / "dicom_bad_icc", *dict.fromkeys(references.values())]
    rows |= segment_slides(other_paths, work_directory / "references")

    checks = []
    for name, reference in references.items():
        if rows[name]["status"] != "done":
            checks.append((name, False, rows[name]["reason"]))
            continue
        actual, expected = (
            load_result(rows[key]["result"]).labels.values for key in (name, reference.name)
        )
        agreement = np.mean(actual == expected)
        outcome = f"{agreement:.1%} of the map agrees; quality {rows[name].get('quality')}"
        checks.append((name, bool(agreement >= MIN_AGREEMENT), outcome))
    planar, preview = rows[PLANAR], rows[PREVIEW]
    is_read = (planar["status"], planar["unreadable_tiles"]) == ("done", "0")
    checks.append((PLANAR, is_read, planar["reason"] or "read, with no unreadable tile"))
    checks.append(
        (PREVIEW, "directory 'lonely' is missing" in preview["reason"], preview["reason"])
    )
    return checks


def main() -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        checks = check_slides(Path(sys.argv[1]), Path(work_directory))
    for name, is_passed, outcome in checks:
        print(f"{'pass' if is_passed else 'FAIL'}  {name}: {outcome}")
    sys.exit(not all(is_passed for _, is_passed, _ in checks))


if __name__ == "__main__":
    main()
