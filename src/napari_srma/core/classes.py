"""Tissue classes. They match by name, never by index."""

import colorsys
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

NOT_ANALYSED = 0
"""The label of a failed tile or of area outside the region. Classes count from 1."""

_COLOURS = {
    "TUM": (225, 10, 0),
    "STR": (0, 190, 255),
    "CSTR": (30, 125, 105),
    "LYM": (40, 240, 140),
    "DEB": (55, 40, 25),
    "MUC": (255, 165, 70),
    "MUS": (0, 10, 160),
    "NORM": (255, 245, 0),
    "ADI": (255, 195, 230),
    "BACK": (153, 153, 153),
}
"""Chosen to differ in lightness as well as in hue, over H&E and with each kind of dichromacy."""
_LEGACY_CODE_BY_COLOUR = {
    (228, 26, 28): "TUM",
    (55, 126, 184): "STR",
    (77, 167, 77): "CSTR",
    (152, 78, 160): "LYM",
    (255, 255, 51): "DEB",
    (255, 127, 0): "MUC",
    (23, 190, 192): "MUS",
    (166, 86, 40): "NORM",
    (247, 129, 191): "ADI",
}
"""The colours in the results and models of version 0.4.0."""
CODE_BY_COLOUR = _LEGACY_CODE_BY_COLOUR | {colour: code for code, colour in _COLOURS.items()}
"""Every colour that identifies a colorectal class in a mask."""


@dataclass(frozen=True)
class TissueClass:
    """A class with a short `code` such as "TUM", a display `name` and an RGB `colour` (0-255)."""

    code: str
    name: str
    colour: tuple[int, int, int]
    synonyms: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(0 <= channel <= 255 for channel in self.colour):
            raise ValueError(f"Each channel of `colour` must be 0 to 255; got {self.colour}.")
        if _LEGACY_CODE_BY_COLOUR.get(self.colour) == self.code:
            object.__setattr__(self, "colour", _COLOURS[self.code])


def normalise_class_name(name: str) -> str:
    """Remove case, separators and a sorting prefix such as "01_" from `name`.

    Signs that change the meaning are kept, so "Tumor-" and "Tumor?" differ from "Tumor".
    """
    name = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", name))
    name = re.sub(r"^\d+[\s_.:)-]+(?=[^\W\d])", "", name)
    name = re.sub(r"(?<=\w)\s*-\s*(?=\w)", "", name)
    return re.sub(r"[^\w+\-?!*~%±¬<>≤≥≠]|_", "", name).casefold()


@dataclass(frozen=True)
class ClassSet:
    """An ordered set of classes. The label value of `members[index]` is `index + 1`."""

    members: tuple[TissueClass, ...]

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "ClassSet":
        """Use the colorectal class of each name that has one, and create a class for the rest."""
        classes = cls(())
        for name in names:
            known_class = COLORECTAL_CLASSES.find_class(name)
            if not classes.find_class(known_class.code if known_class else name):
                red, green, blue = colorsys.hsv_to_rgb(len(classes) * 0.382 % 1, 0.8, 220)
                colour = round(red), round(green), round(blue)
                classes = cls((*classes, known_class or TissueClass(name, name, colour)))
        return classes

    def __iter__(self) -> Iterator[TissueClass]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    @property
    def codes(self) -> list[str]:
        return [tissue_class.code for tissue_class in self]

    def find_class(self, name: str) -> TissueClass | None:
        """Match `name` to a code, name or synonym, including synonyms newer than the model."""
        if name in self.codes:
            return self.members[self.codes.index(name)]
        normalised_name = normalise_class_name(name)
        for tissue_class in (*self, *COLORECTAL_CLASSES):
            spellings = map(
                normalise_class_name, (tissue_class.code, tissue_class.name, *tissue_class.synonyms)
            )
            if tissue_class.code in self.codes and normalised_name in spellings:
                return self.members[self.codes.index(tissue_class.code)]
        return None

    def select_codes(self, *codes: str) -> list[str]:
        """Return the classes within `codes`. A merged class, such as "STR+MUS", needs all parts."""
        return [code for code in self.codes if code in codes or set(code.split("+")) <= set(codes)]

    @property
    def default_target(self) -> TissueClass:
        """Tumour, or the first class of a model without tumour."""
        return self.find_class("TUM") or self.members[0]

    def get_label_value(self, code: str) -> int:
        """Return the class's value in a label map. Raises `ValueError` if `code` is absent."""
        return self.codes.index(code) + 1

    def get_classes_by_value(self) -> dict[int, TissueClass]:
        return dict(enumerate(self, start=1))

    def with_background(self) -> "ClassSet":
        """Append the background class if absent: every map needs it for skipped glass."""
        return self if BACKGROUND_CLASS.code in self.codes else ClassSet((*self, BACKGROUND_CLASS))


_TUMOUR_SYNONYMS = (
    "tumor", "tumour", "tumor epithelium", "malignant", "cancer", "carcinoma", "adenocarcinoma",
    "metastasis", "metastases", "colorectal adenocarcinoma epithelium",
)  # fmt: skip
BACKGROUND_CLASS = TissueClass("BACK", "Background", _COLOURS["BACK"], ("empty", "glass"))

COLORECTAL_CLASSES = ClassSet(
    (
        TissueClass("TUM", "Tumour epithelium", _COLOURS["TUM"], _TUMOUR_SYNONYMS),
        TissueClass(
            "STR", "Stroma", _COLOURS["STR"], ("simple stroma", "cancer-associated stroma")
        ),
        TissueClass("CSTR", "Complex stroma", _COLOURS["CSTR"], ("complex",)),
        TissueClass(
            "LYM",
            "Lymphocytes",
            _COLOURS["LYM"],
            ("lympho", "lymphocyte", "immune", "immune cells", "lymphocytic infiltrate"),
        ),
        TissueClass(
            "DEB",
            "Debris and necrosis",
            _COLOURS["DEB"],
            ("debris", "necrosis", "necrosis or debris"),
        ),
        TissueClass("MUC", "Mucin", _COLOURS["MUC"], ("mucus",)),
        TissueClass("MUS", "Smooth muscle", _COLOURS["MUS"], ("muscle", "muscularis")),
        TissueClass(
            "NORM", "Normal mucosa", _COLOURS["NORM"], ("mucosa", "normal", "normal colon mucosa")
        ),
        TissueClass("ADI", "Fat", _COLOURS["ADI"], ("adipose",)),
        BACKGROUND_CLASS,
    )
)
