"""Slides, results and ground truth for tests of the GUI's state. Imports no Qt."""

import json

import numpy as np

from napari_srma import open_slide
from napari_srma.gui.state.entries import ResultEntry
from support.builders import make_background, make_segmentation

TUMOUR_STROMA_VALUES = np.tile([1] * 8 + [2] * 12, (10, 1))
"""A map of a 640 × 320 px slide at 0.5 µm/px, with tumour left of column 8."""


def write_annotations(path, geometry_by_name):
    features = [
        {"geometry": geometry.__geo_interface__, "properties": {"name": name}}
        for name, geometry in geometry_by_name.items()
    ]
    path.write_text(json.dumps(features))
    return path


def open_blank_slide(session, shade=240):
    """Open a slide for `TUMOUR_STROMA_VALUES`. Each `shade` has its own fingerprint."""
    return session.open_slide(open_slide(np.full_like(make_background(320, 640), shade), 0.5))


def add_result(session, entry=None, values=TUMOUR_STROMA_VALUES, **record):
    if entry is not None:
        record["slide_id"] = entry.slide.fingerprint
    return session.add_result(ResultEntry(make_segmentation(values, **record)), entry)


def paint_result(session, result, index, label_value):
    values = result.uncalibrated.labels.values
    values[index] = label_value
    session.record_edit(result, values)
