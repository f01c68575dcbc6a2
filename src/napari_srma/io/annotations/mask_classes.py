"""Converting a mask's pixel values to named classes."""

from typing import NamedTuple

import numpy as np

from napari_srma.core.classes import CODE_BY_COLOUR
from napari_srma.core.ground_truth import MASK_BACKGROUND, MASK_FOREGROUND, UNANNOTATED
from napari_srma.io.annotations.mask_reader import (
    MAX_MASK_CLASSES,
    MaskReader,
    Polarity,
    format_channel_name,
    pack_colours,
)

_TRANSPARENT = np.iinfo(np.int32).min
_BLACK, _WHITE = 0, 0xFFFFFF
_QUPATH_UNANNOTATED_NAME = "*Background*"
_MIN_BORDER_FRACTION = 0.9
"""A value with this fraction of the image's border is probably the background."""
_CLUSTER_TOLERANCE = 40
_UNIFORM_TOLERANCE = 6
_TOO_MANY_VALUES_MESSAGE = "it has too many values for a mask, so it looks like a photograph"


class MaskClasses(NamedTuple):
    """The fields of a `GroundTruthMap` that a mask's pixels determine."""

    names: tuple[str, ...]
    values: np.ndarray
    notes: tuple[str, ...] = ()
    foreground_value: str = "1"


def _denoise_mask(pixels: np.ndarray) -> np.ndarray:
    """Snap JPEG noise and blended edges to the colours of the uniform areas."""
    pixels = pixels.astype(np.int16)
    is_uniform = np.ones(pixels.shape[:2], bool)
    for axis, shift in np.ndindex(2, 2):
        neighbours = np.roll(pixels, 2 * shift - 1, axis)
        is_uniform &= np.abs(pixels - neighbours).max(axis=2) <= _UNIFORM_TOLERANCE
    if is_uniform.mean() < 0.25:
        raise ValueError(_TOO_MANY_VALUES_MESSAGE)
    uniform_pixels = pixels[is_uniform]
    colours, counts = np.unique(
        uniform_pixels[:: len(uniform_pixels) // 200_000 + 1], axis=0, return_counts=True
    )
    cluster_colours: list[np.ndarray] = []
    while len(colours):
        cluster_colours.append(colours[counts.argmax()])
        is_distinct = np.abs(colours - cluster_colours[-1]).max(axis=1) > _CLUSTER_TOLERANCE
        colours, counts = colours[is_distinct], counts[is_distinct]
    if len(cluster_colours) > MAX_MASK_CLASSES:
        raise ValueError(_TOO_MANY_VALUES_MESSAGE)
    if (
        len(cluster_colours) == 1
        and uniform_pixels.min() < uniform_pixels.max() < _CLUSTER_TOLERANCE
    ):
        raise ValueError("its values are too close together for JPEG compression; save it as PNG")
    known_colours = np.array([(0,) * 3, (255,) * 3, *CODE_BY_COLOUR])
    known_colours = known_colours if pixels.shape[2] == 3 else known_colours[:2, :1]
    snapped, min_distance = np.empty_like(pixels), np.full(is_uniform.shape, 256)
    for cluster_colour in cluster_colours:
        distance = np.abs(pixels - cluster_colour).max(axis=2)
        is_match = np.abs(known_colours - cluster_colour).max(axis=1) <= _UNIFORM_TOLERANCE
        colour = known_colours[is_match][0] if is_match.any() else cluster_colour
        snapped[distance < min_distance] = colour
        min_distance = np.minimum(min_distance, distance)
    return snapped


def _has_class_in_alpha(pixels: np.ndarray) -> bool:
    """Detect one channel per class in a file whose header calls the last channel alpha."""
    if pixels.shape[2] not in (2, 4) or not pixels[..., -1].any():
        return False
    hidden_pixels = pixels[pixels[..., -1] == 0]
    return bool(
        (np.count_nonzero(pixels, axis=2) <= 1).all() and (hidden_pixels != hidden_pixels[:1]).any()
    )


def _assign_channel_names(pixels: np.ndarray, channel_names: tuple[str, ...]) -> MaskClasses:
    """Read each channel as a binary mask. Where they overlap, the smaller has precedence."""
    masks: dict[str, np.ndarray] = {}
    for name, channel in zip(channel_names, np.moveaxis(pixels, 2, 0), strict=True):
        mask = channel != 0
        if (channel[mask] != channel.max()).any():
            raise ValueError(
                f"its channel '{name}' has more than two values, so it is not a mask of one class"
            )
        if name != _QUPATH_UNANNOTATED_NAME and mask.any():
            masks[name] = mask | masks.get(name, False)
    values = np.full(pixels.shape[:2], UNANNOTATED, np.uint16)
    for value, mask in sorted(enumerate(masks.values(), 1), key=lambda item: -item[1].sum()):
        values[mask] = value
    return MaskClasses(tuple(masks), values, ("The mask is read as one class for each channel.",))


def _split_alpha(pixels: np.ndarray, reader: MaskReader) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels without alpha, and a mask of the transparent ones."""
    if pixels.shape[2] not in (2, 4):
        return pixels, np.isin(pixels[..., 0], reader.transparent_indices)
    colours, alpha = pixels[..., :-1], pixels[..., -1]
    if not alpha.any() and (colours != colours[0, 0]).any():  # An unused last sample.
        return colours, np.zeros(alpha.shape, bool)
    is_transparent = alpha == 0
    if not colours[~is_transparent].any():  # Alpha alone holds the mask, with soft edges.
        is_transparent = alpha <= alpha.max() / 2
    return np.where(is_transparent[..., None], 0, colours), is_transparent


def _reduce_to_grey_or_rgb(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "f" and not (np.isfinite(pixels) & (pixels == pixels.round())).all():
        raise ValueError("it holds fractions, so it looks like a heatmap")
    if (pixels == pixels[..., :1]).all():
        return pixels[..., :1].astype(np.int32)
    return pixels >> 8 if pixels.dtype == np.uint16 else pixels


def _pack_pixels(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 3:
        return pack_colours(pixels)
    return pixels[..., 0].astype(np.int32, copy=False)


def _fills_border(mask: np.ndarray) -> bool:
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return bool(border.mean() >= _MIN_BORDER_FRACTION and not mask.all())


def _assign_binary_names(keys: np.ndarray, foreground_key: int, reader: MaskReader) -> MaskClasses:
    is_foreground, notes = keys == foreground_key, []
    palette = [] if reader.palette is None else pack_colours(reader.palette[:2]).tolist()
    is_uncertain = reader.polarity is Polarity.UNCERTAIN or palette == [_WHITE, _BLACK]
    if _fills_border(is_foreground) and _TRANSPARENT not in keys:
        if is_uncertain:
            is_foreground = ~is_foreground
            notes.append("The mask is read as white on black, since black fills its border.")
        else:
            notes.append("The mask's foreground fills its border, so it may be inverted.")
    masks = {MASK_BACKGROUND: ~is_foreground, MASK_FOREGROUND: is_foreground}
    names = tuple(name for name, mask in masks.items() if mask.any())
    values = np.where(is_foreground, len(names), 1).astype(np.uint16)
    return MaskClasses(names, values, tuple(notes), str(max(foreground_key, 1)))


def _name_keys(keys: list[int], reader: MaskReader, is_colour: bool) -> dict[int, str]:
    """Return the names that the file's own table, or the standard colours, give to `keys`."""
    if reader.names:
        return reader.names | {0: ""}
    codes = {int(pack_colours(np.array(colour))): code for colour, code in CODE_BY_COLOUR.items()}
    if is_colour:
        return {key: codes.get(key, f"#{key:06X}") for key in keys}
    if reader.palette is None:
        return {}
    colours = pack_colours(reader.palette[keys]).tolist()
    # A colour that two indices share cannot name either of them.
    return {
        key: codes[colour]
        for key, colour in zip(keys, colours, strict=True)
        if colour in codes and colours.count(colour) == 1
    }


def assign_class_names(pixels: np.ndarray, reader: MaskReader, exact: bool) -> MaskClasses:
    """Return the class names, and each pixel's 1-based index into them.

    Transparency, or else 0, is unannotated. In a binary mask it is the negative class.
    """
    if reader.channel_names or _has_class_in_alpha(pixels):
        default_names = tuple(map(format_channel_name, range(pixels.shape[2])))
        return _assign_channel_names(pixels, reader.channel_names or default_names)
    pixels, is_transparent = _split_alpha(pixels, reader)
    pixels = _reduce_to_grey_or_rgb(pixels)
    # Without any black, the stored values are labels under a wrong tag.
    if reader.polarity is Polarity.MAXIMUM_IS_BACKGROUND and pixels.max() == reader.max_value:
        pixels = reader.max_value - pixels
    has_too_many_values = len(np.unique(_pack_pixels(pixels))) > MAX_MASK_CLASSES
    if reader.is_lossy or (has_too_many_values and not reader.names):
        if exact:
            raise ValueError(_TOO_MANY_VALUES_MESSAGE)
        pixels = _denoise_mask(pixels)

    keys = np.where(is_transparent, _TRANSPARENT, _pack_pixels(pixels))
    unique_keys, is_colour = np.unique(keys), pixels.shape[2] == 3
    opaque_keys = [key for key in unique_keys.tolist() if key != _TRANSPARENT]
    # On transparency, black is paint, except beside grey values, which count from 0.
    is_zero_painted = is_transparent.any() and (
        is_colour or reader.palette is not None or opaque_keys == [0]
    )
    names = _name_keys(opaque_keys, reader, is_colour)
    painted_keys = [key for key in opaque_keys if key or is_zero_painted]
    if not names and painted_keys in ([0], [1], [255], [65535], []):
        return _assign_binary_names(keys, next(iter(painted_keys), 1), reader)

    names[_TRANSPARENT] = ""
    if not is_zero_painted and (is_colour or 0 not in names):
        names[0] = ""
    key_names = [names.get(key, str(key)) for key in unique_keys.tolist()]
    unique_names = tuple(dict.fromkeys(filter(None, key_names)))
    name_indices = np.array(
        [unique_names.index(name) + 1 if name else UNANNOTATED for name in key_names], np.uint16
    )
    return MaskClasses(unique_names, name_indices[unique_keys.searchsorted(keys)])
