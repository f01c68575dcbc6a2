"""The kinds of GeoJSON that the save dialogs offer."""

from napari_srma.core.slide_frame import SlideFrame

_MAP_OPTIONS_BY_TEXT: dict[str, dict[str, bool]] = {
    "Outlines for QuPath": {},
    "Outlines with QuPath's class names": {"qupath_names": True},
    "Smoothed outlines with QuPath's class names": {"qupath_names": True, "smooth": True},
}


def list_outline_filters(
    frame: SlideFrame, options_by_text: dict[str, dict[str, bool]] = _MAP_OPTIONS_BY_TEXT
) -> dict[str, dict[str, bool]]:
    """Map each file filter to its options of `export`. Scan bounds add uncropped variants."""
    filters = {f"{text} (*.geojson)": options for text, options in options_by_text.items()}
    if any(frame.scan_offset):
        for text, options in options_by_text.items():
            filters[f"{text} with --no-crop (*.geojson)"] = options | {"uncropped": True}
    return filters
