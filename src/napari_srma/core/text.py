"""Formatting values and names for display."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_MAX_FILE_NAME_BYTES = 255
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_WINDOWS_DEVICE_NAME = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)


def replace_control_characters(text: str) -> str:
    """Replace each character that XML forbids or a font cannot draw with a space."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def build_file_name(stem: str, suffix: str = "") -> str:
    """Join `stem` and `suffix`. Over 255 bytes, a hash replaces the end of `stem`."""
    stem_bytes = stem.encode(errors="surrogateescape")
    max_stem_bytes = _MAX_FILE_NAME_BYTES - len(suffix.encode(errors="surrogateescape"))
    if len(stem_bytes) > max_stem_bytes:
        digest = f"-{zlib.crc32(stem_bytes):08x}"
        while stem and len((stem + digest).encode(errors="surrogateescape")) > max_stem_bytes:
            stem = stem[:-1]
        stem += digest
    return stem + suffix


def sanitise_file_stem(name: str) -> str:
    """Remove the extension of `name`, and make the rest a valid file name on every system."""
    stem = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "-", Path(name).stem)
    return build_file_name(_WINDOWS_DEVICE_NAME.sub(r"\1_", stem))


def _decode_escaped_bytes(match: re.Match[str]) -> str:
    content = match[0].encode(errors="surrogateescape")
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("latin-1")


def decode_file_name(name: str) -> str:
    """Return `name` as valid Unicode. Bytes that the locale left undecoded are UTF-8 or Latin-1."""
    return re.sub(r"[\udc80-\udcff]+", _decode_escaped_bytes, name)


def encode_file_name(name: str) -> str:
    """Return the path component that stores `name` as UTF-8, whatever the locale's encoding."""
    return os.fsdecode(name.encode(errors="surrogateescape"))


def remove_directory_names(text: str, paths: Iterable[Path] = ()) -> str:
    """Reduce each path in `text` to its last component, since directories may name patients.

    The parents of `paths` are removed exactly, so they may be relative or contain spaces.
    """
    parents = {
        str(parent)
        for path in paths
        for variant in (path, path.absolute(), path.resolve())
        for parent in variant.parents
        if parent.name
    }
    spellings = {spelling for parent in parents for spelling in (parent, repr(parent)[1:-1])}
    for parent in sorted(spellings, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(parent)}[\\/]+", "\0", text)
    # What remains of a path in a subdirectory, and any other absolute path.
    text = re.sub(r"(?:\0|(?<![\w:/.])(?:[A-Za-z]:)?[\\/]+)(?:[^\s\\/'\"]+[\\/]+)+", "", text)
    return decode_file_name(text.replace("\0", ""))


def format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value)) or "none"
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {format_value(item)}" for key, item in value.items()) or "none"
    return "undefined" if value is None else str(value)


def format_count(count: int, plural_phrase: str) -> str:
    """Return "2 cells" or "1 cell". Every word of `plural_phrase` that ends in s is a plural."""
    singular_phrase = re.sub(r"s\b", "", plural_phrase)
    return f"{count} {singular_phrase if count == 1 else plural_phrase}"


def format_validation_error(error: "ValidationError") -> str:
    """Return the path of the first invalid field, and what is wrong with it."""
    first_error = error.errors()[0]
    return f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}".removeprefix(": ")


def truncate_text(text: str, max_length: int = 16) -> str:
    """Return `text` as one line of at most `max_length` characters, shortened in the middle."""
    text = replace_control_characters(text)
    return text if len(text) <= max_length else f"{text[: max_length - 6]}…{text[-5:]}"
