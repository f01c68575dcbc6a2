import csv
import os
import subprocess
import sys

import pytest
from support.builders import write_slide


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux decodes names by the locale")
def test_cohort_runs_with_long_and_non_ascii_names_in_an_ascii_locale(tmp_path, dark_model):
    names = ["Müller.tif", "a" * 248 + ".svs", "a" * 248 + ".tif", "病理.tif"]
    slide_directory, output_directory = tmp_path / "Präparate", tmp_path / "Ergebnisse ü"
    slide_directory.mkdir()
    for index, name in enumerate(names):
        write_slide(slide_directory / name, 300 + 16 * index)
    arguments = ["segment", slide_directory, "--out", output_directory, "--model", dark_model]
    process = subprocess.run(
        [sys.executable, "-m", "napari_srma", *arguments, "--workers", "1"],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"},
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    assert "Müller.tif: " in process.stdout
    with (output_directory / "cohort.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["slide"] for row in rows) == names
    assert all((output_directory / row["result"] / "summary.json").is_file() for row in rows)
