import csv

import pytest
from support.study import read_table_rows

from napari_srma import InputError, Study
from napari_srma.io.results.slide_record import SlideSummary

NAMES = ["007.svs", "1-2.svs", "-é.svs"]
EXCEL_TEXT = (
    "Âge;result;slide;status;kappa\r\n"
    "-0,05;7;007.svs;done;-0,05\r\n"
    '"côlon; droit";02-Jan;1-2.svs;done;-0,05\r\n'
    "61;-é;-é.svs;done;-0,05\r\n"
)


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path)
    for index, name in enumerate(NAMES):
        study.add_slide(f"a{index}", name)
        study.record_summary(f"a{index}", SlideSummary(headline="", columns={"kappa": -0.05}), "")
    study.write_table()
    return study


@pytest.mark.parametrize(
    ("encoding", "delimiter", "prefix"),
    [("cp1252", ";", ""), ("utf-16", "\t", ""), ("utf-8-sig", ";", "sep=;\r\n")],
)
def test_table_saved_by_excel_keeps_its_rows_and_added_column(study, encoding, delimiter, prefix):
    with (study.directory / "cohort.csv").open("w", encoding=encoding, newline="") as file:
        file.write(prefix)
        lines = csv.reader(EXCEL_TEXT.splitlines(), delimiter=";")
        csv.writer(file, delimiter=delimiter).writerows(lines)
    for _ in range(2):
        study.write_table()
        rows = read_table_rows(study.directory)
        assert {name: (row["kappa"], row["Âge"]) for name, row in rows.items()} == {
            "007": ("-0.05", "-0,05"),
            "1-2": ("-0.05", "côlon; droit"),
            "'-é": ("-0.05", "61"),
        }


def test_unmatched_rows_are_backed_up_and_a_foreign_table_is_untouched(study, caplog):
    path = study.directory / "cohort.csv"
    path.write_text("result,slide,age\nunknown,unknown.svs,61\n")
    study.write_table()
    [backup_path] = study.directory.glob(".study/earlier-tables/*")
    assert "unknown.svs,61" in backup_path.read_text()
    assert backup_path.name in caplog.text
    path.write_text("patient,age\n1,61\n")
    with pytest.raises(InputError, match="not a table of this study"):
        study.write_table()
    assert path.read_text() == "patient,age\n1,61\n"


def test_header_in_another_case_and_spaces_after_commas_are_read(study):
    (study.directory / "cohort.csv").write_text("RESULT, Slide, KAPPA, Age\n7, 007.svs, 1, 61\n")
    study.write_table()
    row = read_table_rows(study.directory)["007"]
    assert list(row.items())[4:] == [("kappa", "-0.05"), ("Age", "61")]
