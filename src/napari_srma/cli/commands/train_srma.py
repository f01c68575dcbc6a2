"""`napari-srma train srma`."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from napari_srma.cli.options import DEFAULT_SETTINGS, DeviceOption, JsonOption, OverwriteOption
from napari_srma.cli.review import KeepAnywayOption, StudyOption, print_review
from napari_srma.cli.terminal import print_report, print_warning, show_progress_bar
from napari_srma.cli.train_options import OutputModelOption, RecipeOption, build_settings
from napari_srma.core.errors import InputError
from napari_srma.datasets.recipe import Preset, Source
from napari_srma.training.srma.settings import Pairing, SrmaMethod, SrmaSettings, Unlabelled

_get_help = SrmaSettings.get_help
_MULTI_VALUE_OPTIONS = {
    "--source",
    "--target",
    "--test",
    "--mpp",
    "--target-mpp",
    "--labels",
    "--ratios",
}


class MultiValueCommand(TyperCommand):
    """Lets one option take several values, as in `--target *.svs`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        option = ""
        for argument in args:
            if argument.startswith("-"):
                option = argument
            elif option in _MULTI_VALUE_OPTIONS and expanded[-1] != option:
                expanded.append(option)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


def _create_sources(
    paths: Sequence[Path], mpps: Sequence[float] | None, option: str
) -> list[Source]:
    if mpps and len(mpps) not in {1, len(paths)}:
        raise InputError(f"Give {option} once for all, or once for each of the {len(paths)} paths.")
    return [Source(folder=path, mpp=mpp) for path, mpp in zip(paths, cycle(mpps or [None]))]


def _parse_merges(pairs: list[str]) -> dict[str, str]:
    if invalid_pairs := [pair for pair in pairs if not all(pair.rpartition("="))]:
        raise InputError(f"--merge '{invalid_pairs[0]}' is not CLASS=CLASS, such as MUS=STR.")
    return dict(pair.rpartition("=")[::2] for pair in pairs)


def run_train_srma(
    source: Annotated[
        list[Path],
        Option(
            help="Directories of labelled patches or annotated slides; with --recipe, their parent."
        ),
    ],
    out: OutputModelOption,
    target: Annotated[
        list[Path] | None, Option(help="Slides, slide directories or patch directories.")
    ] = None,
    preset: Annotated[Preset, Option(help="paper needs a GPU.")] = "quick",
    method: Annotated[SrmaMethod | None, Option(help=_get_help("method"))] = None,
    mpp: Annotated[
        list[float] | None, Option(help="µm per pixel of the sources: one for all, or one each.")
    ] = None,
    target_mpp: Annotated[
        list[float] | None, Option(help="µm per pixel of the targets, in place of the files' own.")
    ] = None,
    test: Annotated[
        list[Path] | None, Option(help="Labelled directories of the target, only to score on.")
    ] = None,
    merge: Annotated[list[str] | None, Option(help="CLASS=CLASS; may be repeated.")] = None,
    labels: Annotated[list[float] | None, Option(help=_get_help("labels"))] = None,
    runs: Annotated[int | None, Option(help=_get_help("runs"))] = None,
    ratios: Annotated[list[float] | None, Option(help=_get_help("ratios"))] = None,
    in_domain: Annotated[Pairing | None, Option(help=_get_help("in_domain"))] = None,
    cross_domain: Annotated[Pairing | None, Option(help=_get_help("cross_domain"))] = None,
    pretrained: Annotated[str | None, Option(help=_get_help("pretrained"))] = None,
    minutes: Annotated[float | None, Option(help=_get_help("minutes"))] = None,
    steps: Annotated[
        int | None, Option(help="Encoder steps. Without --minutes, there is no time limit.")
    ] = None,
    dense_steps: Annotated[int | None, Option(help=_get_help("dense_steps"))] = None,
    recipe: RecipeOption = None,
    study: StudyOption = None,
    keep_anyway: KeepAnywayOption = False,
    seed: int | None = None,
    device: DeviceOption = DEFAULT_SETTINGS.device,
    overwrite: OverwriteOption = False,
    json: JsonOption = False,
) -> None:
    """Train a tissue model from labelled sources and your own unlabelled slides (SRMA).
    Run it again to resume after a stop."""
    from napari_srma.workflows.train.srma import train_srma

    options: dict[str, Any] = {
        "method": method,
        "merge": _parse_merges(merge) if merge else None,
        "labels": labels,
        "runs": runs,
        "ratios": ratios,
        "in_domain": in_domain,
        "cross_domain": cross_domain,
        "pretrained": pretrained,
        "minutes": minutes,
        "steps": steps,
        "dense_steps": dense_steps,
        "seed": seed,
        "device": device,
    }
    settings = build_settings(
        partial(SrmaSettings.of, preset), source, mpp[0] if mpp else None, recipe, options
    )
    if steps and not minutes:
        settings = settings.with_options(minutes=None)
    if not recipe:
        settings = settings.with_options(sources=_create_sources(source, mpp, "--mpp"))
    target_sources = _create_sources(target or [], target_mpp, "--target-mpp")
    targets = [Unlabelled(entry.folder, entry.mpp) for entry in target_sources]
    test_mpp = target_mpp[0] if target_mpp else settings.source_mpp
    tests = [Source(folder=directory, mpp=test_mpp) for directory in test or []]
    with show_progress_bar() as progress:
        result = train_srma(
            settings,
            targets,
            out,
            tests=tests,
            overwrite=overwrite,
            study=study,
            keep_anyway=keep_anyway,
            progress=progress,
        )
    if not result.is_main_process:
        return
    for note in result.notes:
        print_warning(note)
    codes = result.model.spec.classes.codes
    f1_by_directory = {
        str(test_source.folder): scores.summarise_f1()
        for test_source, scores in zip(tests, result.scores, strict=True)
    }
    if json:
        report: dict[str, Any] = {
            "model": str(out),
            "classes": codes,
            "f1_mean_and_sd": f1_by_directory,
        }
        if result.review:
            report["review"] = result.review.model_dump(mode="json")
        print_report(report, as_json=True)
        return
    print(f"Wrote {out}, with the classes {', '.join(codes)}.")
    if result.review:
        print_review(result.review)
    for directory, f1 in f1_by_directory.items():
        rows = {name: f"{mean:.3f} ± {deviation:.3f}" for name, (mean, deviation) in f1.items()}
        print_report({f"F1 on {directory}, over {settings.runs} linear runs": rows}, as_json=False)
