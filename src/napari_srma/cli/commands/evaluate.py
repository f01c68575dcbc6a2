"""`napari-srma evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_srma.cli.options import JsonOption, OverwriteOption, UnannotatedNegativeOption
from napari_srma.cli.slide_labels import MatchOption, parse_matches
from napari_srma.cli.terminal import print_report, print_warning
from napari_srma.core.slide_frame import CoordinateOrigin
from napari_srma.workflows.settings import EvaluateSettings

_UNPRINTED_FIELDS = {"format_version", "curve", "per_region", "notes"}


def run_evaluate(
    results: Annotated[list[Path], Argument(help="Result directories of one slide.")],
    truth: Annotated[Path, Option(help="An annotation file or a mask.")],
    classes: Annotated[Path | None, Option(help="A class table saved from the panel.")] = None,
    match: MatchOption = None,
    mask_codes: Annotated[Path | None, Option(help="A CSV of group and GT_code.")] = None,
    target: Annotated[
        str | None, Option("--class", help=EvaluateSettings.get_help("target"))
    ] = None,
    origin: Annotated[
        CoordinateOrigin | None, Option(help=EvaluateSettings.get_help("origin"))
    ] = None,
    unannotated_negative: UnannotatedNegativeOption = False,
    complex_stroma: Annotated[
        bool, Option("--complex-stroma", help=EvaluateSettings.get_help("complex_stroma"))
    ] = False,
    out: Annotated[list[Path] | None, Option(help="A .csv, .json or .html file to write.")] = None,
    overwrite: OverwriteOption = False,
    json: JsonOption = False,
) -> None:
    """Score results against ground truth."""
    from napari_srma.analysis.evaluation.class_matching import (
        check_overrides_used,
        find_unused_overrides,
    )
    from napari_srma.io.annotations.class_table import read_class_table, read_mask_codes
    from napari_srma.io.annotations.reader import read_ground_truth
    from napari_srma.io.results.result_directory import list_result_directories
    from napari_srma.reports.score_report import export_scores, serialise_evaluations
    from napari_srma.workflows.evaluate import evaluate

    matches = read_class_table(classes) if classes else {}
    matches |= parse_matches(match)
    settings = EvaluateSettings(
        matches=matches,
        mask_codes=read_mask_codes(mask_codes) if mask_codes else {},
        target=target,
        origin=origin,
        unannotated_negative=unannotated_negative,
        complex_stroma=complex_stroma,
    )
    ground_truth = read_ground_truth(truth)
    directories = [
        directory for result in results for directory in list_result_directories(result) or [result]
    ]
    evaluations = [evaluate(directory, ground_truth, **dict(settings)) for directory in directories]
    truth_names = {name: None for evaluation in evaluations for name in evaluation.matches}
    for key, similar_name in find_unused_overrides(truth_names, parse_matches(match)).items():
        if similar_name:  # Otherwise one command line may serve files with different classes.
            check_overrides_used(truth_names, {key: matches[key]}, ground_truth.source)
        print_warning(f"--match '{key}' names nothing in {ground_truth.source}.")
    names = [evaluation.name for evaluation in evaluations]
    evaluations = [  # Results of one model are told apart by their position.
        replace(evaluation, name=f"{name} ({index})") if names.count(name) > 1 else evaluation
        for index, (name, evaluation) in enumerate(zip(names, evaluations, strict=True), start=1)
    ]
    for path in out or []:
        export_scores(evaluations, path, overwrite=overwrite)
    if json:
        print_report(serialise_evaluations(evaluations), as_json=True)
    for evaluation in evaluations:
        if not json:
            fields = evaluation.as_dict().items()
            report = {name: value for name, value in fields if name not in _UNPRINTED_FIELDS}
            print_report(report, as_json=False)
        for note in evaluation.notes:
            print_warning(note)
