"""Reading the text and images of reports."""

import base64
import html
import io
import re

import numpy as np
import pypdfium2
from PIL import Image


def read_report_text(path):
    """Return the visible text of an HTML or PDF report, with single spaces between words."""
    if path.suffix == ".pdf":
        with pypdfium2.PdfDocument(path) as pdf:
            text = " ".join(page.get_textpage().get_text_range() for page in pdf)
    else:
        body = path.read_text("utf-8").partition("<body>")[2]
        text = html.unescape(re.sub("<[^>]*>", " ", body))
    return " ".join(text.split())


def read_html_images(path):
    """Return `(caption, width in mm, RGB)` for each embedded JPEG."""
    pattern = r'alt="([^"]*)" style="width:([\d.]+)mm" src="data:image/jpeg;base64,([^"]*)"'
    return [
        (
            html.unescape(caption),
            float(width),
            np.array(Image.open(io.BytesIO(base64.b64decode(data)))),
        )
        for caption, width, data in re.findall(pattern, path.read_text("utf-8"))
    ]


def measure_scale_bar_px(rgb):
    """Return the length of the scale bar in the lower left corner of a figure at 300 dpi."""
    is_dark = rgb[-24].max(axis=1) < 100
    start = is_dark.argmax()
    return int((~is_dark[start:]).argmax())
