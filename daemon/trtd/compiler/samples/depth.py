"""Images with 16 bits for each value, of which a camera may use only 10 or 12."""

import re

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from trtd.runtime.arrays import Array

FULL = 16
_MOST_GUESSED = 12  # Bits. Only a value past these can be a hot pixel.
# One value in so many may be a hot pixel, and more if they stand far above all the others.
_RARE, _RARE_IF_APART = 100_000, 200
_WIDE_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")


def brightest(image: ImageFile) -> int | None:
    """None unless it has 16 bits and leaves their range open. Call it before it is loaded."""
    if _is_wide_colour(image):  # Pillow keeps only the high bytes.
        return _without_hot_pixels(np.asarray(image)[..., :3], _MOST_GUESSED - 8) << 8 | 0xFF
    if _is_wide_grey(image) and not _states_its_range(image):
        return _without_hot_pixels(np.asarray(image), _MOST_GUESSED)
    return None


def _without_hot_pixels(values: Array, bits: int) -> int:
    """The largest value. The highlights of a dim picture, such as stars, fade down to the rest."""
    lit, above = int(np.count_nonzero(values)), int(np.count_nonzero(values >= 1 << bits))
    is_apart = above == np.count_nonzero(values >= 2 << bits)
    if above < lit and above <= max(3, lit // (_RARE_IF_APART if is_apart else _RARE)):
        return int(values.max(initial=0, where=values < 1 << bits))
    return int(values.max())


def in_8_bits(image: ImageFile, bits: int, again: ImageFile) -> Image.Image:
    """Call it before `image` is loaded. `again` is the same file, opened once more."""
    if _is_wide_grey(image):
        bits = FULL if _states_its_range(image) else bits
        values = np.asarray(image)
    elif _is_wide_colour(image) and bits < FULL:
        values = np.asarray(image)[..., :3].astype(np.uint16) << 8
        values |= np.asarray(_low_bytes(again))[..., :3]
    else:
        return image
    table = np.round(np.arange(1 << FULL) * 255 / (2**bits - 1)).clip(max=255).astype(np.uint8)
    narrow = Image.fromarray(table[values])
    narrow.info = image.info  # It holds the rotation.
    return narrow


def _is_wide_grey(image: ImageFile) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _is_wide_colour(image: ImageFile) -> bool:
    return any(_WIDE_COLOUR.fullmatch(str(args[0])) for args in _arguments(image)[:1])


def _states_its_range(image: ImageFile) -> bool:
    """Pillow scales a PGM file by the largest value that its header allows."""
    largest = _arguments(image)[0][-1] if image.format == "PPM" else None
    return isinstance(largest, int) and 1 < largest < 0xFFFF


def _arguments(image: ImageFile) -> list[tuple[object, ...]]:
    """Of the decoder, for each tile. The first is the layout of a pixel."""
    return [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]


def _low_bytes(image: ImageFile) -> Image.Image:
    """Told that the byte order is the other one, Pillow keeps the other byte."""
    tiles = image.tile
    for index, (layout, *rest) in enumerate(_arguments(image)):
        swapped = str(layout)[:-1] + ("L" if str(layout).endswith("B") else "B")
        tiles[index] = tiles[index]._replace(args=(swapped, *rest))
    return image
