"""Rendering the Jinja2 templates in templates/ as self-contained HTML pages."""

import base64
from functools import cache
from typing import TYPE_CHECKING

from napari_srma.core.text import format_value

if TYPE_CHECKING:
    from jinja2 import Environment


@cache
def _get_environment() -> "Environment":
    import jinja2  # Imported here so that commands without a report start faster.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("napari_srma.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["class_name"] = lambda value: type(value).__name__
    environment.filters["format_value"] = format_value
    return environment


def render_template(template_name: str, **context: object) -> str:
    """Render a template, escaping every value in `context`."""
    return _get_environment().get_template(template_name).render(context)
