"""A sidecar's `[images]` table: how a folder of images becomes the model's input."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from trtd.config.decoding import Parse

LONGEST_SIDE = 8192


def parse_sides(value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, list) else [value, value]
    if len(sides) != 2 or not all(type(n) is int and 0 < n <= LONGEST_SIDE for n in sides):
        raise ValueError(f"it must be a side like 224, or [height, width], up to {LONGEST_SIDE}")
    return sides[0], sides[1]


def parse_per_channel(value: Any) -> tuple[float, ...]:
    numbers = value if isinstance(value, list) else [value]
    if not numbers or not all(type(n) in (int, float) and math.isfinite(n) for n in numbers):
        raise ValueError("it must be a number, or a list with one for each channel")
    return tuple(map(float, numbers))


def parse_scale(value: object) -> float:
    above, _, below = str(value).partition("/")
    try:
        scale = float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        scale = 0
    if not 0 < scale < math.inf:
        raise ValueError('it must be a number above 0, or a fraction in quotes like "1/255"')
    return scale


class Images(Struct, frozen=True):
    """None means "as the model's own files say"."""

    size: Annotated[tuple[int, int], Parse(parse_sides)] | None = None
    resize: Literal["stretch", "crop", "letterbox"] | None = None
    crop_fraction: Annotated[float, Meta(ge=0.25, le=1)] | None = None
    scale: Annotated[float, Parse(parse_scale)] | None = None
    mean: Annotated[tuple[float, ...], Parse(parse_per_channel)] | None = None
    std: Annotated[tuple[float, ...], Parse(parse_per_channel)] | None = None
    bits: Annotated[int, Meta(ge=8, le=16)] | None = None
    channels: Literal["rgb", "bgr"] | None = None

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std. With mean = 0 and std = 1, pixels are 0 to 1")
        if self.std and min(self.std) <= 0:
            raise ValueError("std must be above 0")
        if self.mean and self.std and self.scale is None and max(*self.mean, *self.std) > 2:
            raise ValueError("its mean and std are too large for pixels of 0 to 1. Add scale = 1")
        if self.crop_fraction and self.resize not in (None, "crop"):
            raise ValueError('crop_fraction needs resize = "crop"')
