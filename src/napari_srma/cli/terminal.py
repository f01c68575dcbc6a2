"""Terminal output. Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from napari_srma.core.errors import InputError
from napari_srma.core.progress import Progress
from napari_srma.core.text import decode_file_name, format_value


def print_warning(message: object) -> None:
    print(decode_file_name(str(message)), file=sys.stderr)


def print_error(error: InputError) -> None:
    """Print the message, followed by the command-line flag of `error.setting` if it has one."""
    if error.setting is None:
        print_warning(error)
        return
    option = f"--{error.setting.replace('_', '-')}"
    if error.setting_value is not None:
        option += f" {error.setting_value}"
    print_warning(f"{error} (Option: {option})")


def print_report(report: Any, as_json: bool) -> None:
    """Print `report` as JSON, or a mapping as `name: value` lines with one level of nesting."""
    if as_json:
        print(json.dumps(report, indent=1, allow_nan=False))
        return
    for name, value in report.items():
        if isinstance(value, Mapping) and value:
            print(f"{name}:")
            for key, item in value.items():
                print(f"  {key}: {format_value(item)}")
        else:
            print(f"{name}: {format_value(value)}")


@contextmanager
def show_progress_bar() -> Iterator[Progress]:
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(
        *rich.progress.Progress.get_default_columns()[:3],
        rich.progress.TextColumn("{task.fields[time_left]}"),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("Starting", total=1, time_left="")

        def update_bar(progress: Progress) -> None:
            bar.update(
                task,
                description=progress.stage,
                completed=progress.fraction,
                time_left=progress.time_left,
            )

        yield Progress(update_bar)
