"""Matching the names in ground truth to a model's classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches

from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.ground_truth import MASK_BACKGROUND, MASK_FOREGROUND
from napari_srma.core.label_sets import get_label_codes, is_ignored_name

IGNORE_LABEL = "ignore"
_QUALIFIER_PATTERN = re.compile(r"^mostly[\s_-]|( - |[\s_-])(areas?|regions?|tissue)$", re.I)
_MASK_VALUES = {MASK_FOREGROUND: ("1", "255", "65535"), MASK_BACKGROUND: ("0",)}
_MAX_LISTED_NAMES = 12


def format_class_label(codes: frozenset[str], classes: ClassSet) -> str:
    """Format `codes` as the shorter of "A+B" and "not C+D"."""
    included = [code for code in classes.codes if code in codes]
    excluded = [code for code in classes.codes if code not in codes]
    is_short = len(included) <= max(len(excluded), 1) or not excluded
    return "+".join(included) if is_short else "not " + "+".join(excluded)


def parse_class_label(text: str, classes: ClassSet) -> str | None:
    """Return the canonical label for `text`, `IGNORE_LABEL`, or None if no class matches."""
    if is_ignored_name(text.strip()):
        return IGNORE_LABEL
    for spelling in (text, _QUALIFIER_PATTERN.sub("", text)):
        with suppress(InputError):
            return format_class_label(get_label_codes(spelling, classes), classes)
    return None


def _fold_case(name: str) -> str:
    """Normalise case but keep punctuation, since "Tumor+" differs from "Tumor-"."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _find_override(name: str, overrides: Mapping[str, str]) -> str | None:
    spellings = {_fold_case(name), *_MASK_VALUES.get(name, ())}
    equivalents = (label for key, label in overrides.items() if _fold_case(key) in spellings)
    return overrides.get(name) or next(equivalents, None)


def format_names(names: Collection[str]) -> str:
    """Return the first of `names` in quotes, and the count of the rest."""
    text = ", ".join(f"'{name}'" for name in list(names)[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text


def find_unused_overrides(
    names: Collection[str], overrides: Mapping[str, str]
) -> dict[str, str | None]:
    """Map each key of `overrides` that is none of `names` to a similar name without an override."""
    free_names = {_fold_case(name): name for name in names if not _find_override(name, overrides)}
    unused = {}
    for key in overrides:
        if not any(_find_override(name, {key: IGNORE_LABEL}) for name in names):
            similar_names = get_close_matches(_fold_case(key), free_names, n=1, cutoff=0.7)
            unused[key] = free_names[similar_names[0]] if similar_names else None
    return unused


def check_overrides_used(names: Collection[str], overrides: Mapping[str, str], source: str) -> None:
    """Raise `InputError` if a key of `overrides` is none of the `names` in `source`."""
    for key, similar_name in find_unused_overrides(names, overrides).items():
        suggestion = f"Did you mean '{similar_name}'?" if similar_name else "Correct or remove it."
        raise InputError(
            f"The match '{key}={overrides[key]}' names nothing in {source}, which has "
            f"{format_names(names) or 'no names'}. {suggestion}"
        )


def match_class_name(
    name: str, classes: ClassSet, target: str, overrides: Mapping[str, str]
) -> str | None:
    """Return the label for `name`. `overrides` come first; a binary mask outlines `target`."""
    if override := _find_override(name, overrides):
        return parse_class_label(override, classes)
    if name != MASK_BACKGROUND:
        return parse_class_label(target if name == MASK_FOREGROUND else name, classes)
    foreground_label = match_class_name(MASK_FOREGROUND, classes, target, overrides)
    if foreground_label is None or foreground_label == IGNORE_LABEL:
        return foreground_label
    background_codes = frozenset(classes.codes) - get_label_codes(foreground_label, classes)
    return format_class_label(background_codes, classes)


def match_class_names(
    names: Iterable[str], classes: ClassSet, target: str, overrides: Mapping[str, str]
) -> dict[str, str | None]:
    """Map each name to a label, `IGNORE_LABEL` or None. A bad override raises `InputError`."""
    matches = {name: match_class_name(name, classes, target, overrides) for name in names}
    for name, label in matches.items():
        override = _find_override(name, overrides)
        if label is None and override:
            raise InputError(
                f"'{name}' is matched to '{override}', which is not a class of this result. "
                f"Use {', '.join(classes.codes)}, several joined by +, or {IGNORE_LABEL}."
            )
    return matches
