"""`napari-srma accept`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_accept(
    results: Annotated[list[Path], Argument(help="Result directories, one for each slide.")],
    withdraw: Annotated[bool, Option("--withdraw", help="Mark them for review again.")] = False,
) -> None:
    """Accept results that the quality check marked for review, after looking at the slides."""
    from napari_srma.workflows.accept import accept_result

    for result in results:
        accept_result(result, accepted=not withdraw)
