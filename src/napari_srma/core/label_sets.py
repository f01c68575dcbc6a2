"""Labels that denote a set of classes, because public datasets differ in their classes."""

import re

from napari_srma.core.classes import BACKGROUND_CLASS, COLORECTAL_CLASSES, ClassSet
from napari_srma.core.errors import InputError

# Kather-16's stroma includes muscle and its debris includes mucus.
_DATASET_LABELS = {"02_stroma": "STR+MUS", "05_debris": "DEB+MUC", "benign": "not TUM"}
_IGNORED_NAME = re.compile(
    r"(ignored?\*?|exclu(de|ded|sions?)|art[ei]facts?)([\s_-](areas?|regions?)|:.*)?", re.IGNORECASE
)


def is_ignored_name(name: str) -> bool:
    """Return whether regions named `name`, such as QuPath's "Ignore*", mark area to leave out."""
    return bool(_IGNORED_NAME.fullmatch(name))


def parse_label(label: str) -> tuple[list[str], bool]:
    """Parse "A", "A+B" or "not A+B" into `(class_names, is_negated)`."""
    label = _DATASET_LABELS.get(label.casefold(), label)
    names, is_negated = re.subn(r"^no[tn][\W_]", "", label, flags=re.IGNORECASE)
    # A final "+" is part of a name, as in "CD8+" and "Tumor (+)".
    return [name.strip() for name in re.split(r"\+(?=\s*[^\s+)])", names)], bool(is_negated)


def _get_fallback_codes(classes: ClassSet) -> frozenset[str]:
    """Return the codes of a class such as "benign" that covers tissue the model cannot name."""
    for code in classes.codes:
        names, is_negated = parse_label(code)
        # Stroma is always "not tumour", but may or may not be "not grade 2".
        if is_negated and all(
            classes.find_class(name) and COLORECTAL_CLASSES.find_class(name) for name in names
        ):
            return get_label_codes(code, classes)
    return frozenset()


def get_label_codes(label: str, classes: ClassSet) -> frozenset[str]:
    """Return the codes in `classes` that are a correct prediction for `label`.

    Raises `InputError` if `label` names an unknown class.
    """
    names, is_negated = parse_label(label)
    codes = frozenset(match.code for match in map(classes.find_class, names) if match)
    unknown_names = [name for name in names if not classes.find_class(name)]
    exact_class = classes.find_class(label)
    if is_negated and not unknown_names:
        complement = frozenset(classes.codes) - codes
        # If "benign" is itself a class, it excludes other non-tumour classes such as "adenoma".
        return complement & {exact_class.code, BACKGROUND_CLASS.code} if exact_class else complement
    # A dataset label such as Kather-16's may name a class that this model lacks.
    is_dataset_label = label.casefold() in _DATASET_LABELS and bool(codes)
    if exact_class and not is_dataset_label:
        return frozenset([exact_class.code])
    if unknown_names and not is_negated and all(map(COLORECTAL_CLASSES.find_class, unknown_names)):
        fallback_codes = _get_fallback_codes(classes)
        if fallback_codes:
            return codes | fallback_codes
    if unknown_names and not is_dataset_label:
        raise InputError(
            f"The label '{label}' names something that is not one of the model's classes "
            f"({', '.join(classes.codes)}). Use one of those."
        )
    return codes
