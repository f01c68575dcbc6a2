"""Constructed maps for the measurement tests, in 16 µm cells of 32 px. Imports no Qt."""

import numpy as np
import shapely

TUM, STR, CSTR, LYM, DEB, MUC, MUS, NORM, ADI, BACK = range(1, 11)
CELL_MM2, CELL_PX = 0.016**2, 32


def make_box(top, left, bottom, right):
    return shapely.box(left * CELL_PX, top * CELL_PX, right * CELL_PX, bottom * CELL_PX)


def make_bowel_wall():
    """Make labels, from the top: lumen, 200 rows of tumour with inclusions, muscle and fat."""
    values = np.full((400, 300), MUS)
    values[:50], values[50:250], values[330:] = BACK, TUM, ADI
    values[100:150, 100:200], values[160:180, 100:200] = STR, CSTR
    values[60:80, 20:50], values[60:70, 250:280] = MUC, DEB
    values[230:240, 50:100], values[260:270, 50:150] = LYM, LYM
    return values


def compute_stroma_fraction(values, row, column, stroma=(STR, CSTR)):
    """Count a field of 2 mm directly."""
    rows, columns = np.indices(values.shape)
    field_values = values[np.hypot(rows - row, columns - column) * 16 <= 1000]
    return np.isin(field_values, stroma).sum() / np.isin(field_values, (TUM, *stroma)).sum()
