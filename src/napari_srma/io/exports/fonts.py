"""The fonts of plots, figures and PDF files. They are dependencies, so every system has them.

DejaVu Sans covers Latin, Greek, Cyrillic and symbols, and Noto Sans CJK covers Chinese, Japanese
and Korean.
"""

import unicodedata
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from noto_cjk_sans_jp_regular import FONT_PATH
from PIL import ImageFont

# Located without importing matplotlib, which every saved overview would otherwise wait for.
_DEJAVU_DIRECTORY = Path(
    str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf"))
)
REGULAR_FONT_PATH = _DEJAVU_DIRECTORY / "DejaVuSans.ttf"
BOLD_FONT_PATH = _DEJAVU_DIRECTORY / "DejaVuSans-Bold.ttf"
CJK_FONT_PATH = Path(str(FONT_PATH))


@cache
def _register_font_families() -> list[str]:
    from matplotlib import font_manager

    font_manager.fontManager.addfont(CJK_FONT_PATH)
    return [font_manager.get_font(path).family_name for path in (REGULAR_FONT_PATH, CJK_FONT_PATH)]


def get_text_style(size_pt: float) -> dict[str, Any]:
    """Return the matplotlib `Text` properties for users' text: all scripts, and no mathtext."""
    return {"fontfamily": _register_font_families(), "fontsize": size_pt, "parse_math": False}


def load_font(text: str, size_px: float) -> ImageFont.FreeTypeFont:
    """Return the Pillow font that has the glyphs of `text`, since Pillow has no font fallback."""
    has_cjk = any(unicodedata.east_asian_width(character) in {"W", "F", "H"} for character in text)
    return ImageFont.truetype(CJK_FONT_PATH if has_cjk else REGULAR_FONT_PATH, size_px)
