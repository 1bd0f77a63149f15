"""What a model's own files say about preparing an image."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from trtd.config.schema import LONGEST_SIDE
from trtd.models import hints

Sides = tuple[int, int]  # A height and a width.
Side = Annotated[int, Meta(gt=0, le=LONGEST_SIDE)]
Fraction = Annotated[float, Meta(ge=0.25, le=2)]

BILINEAR, BICUBIC = 2, 3
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By Pillow's numbers.


class Geometry(Struct, frozen=True):
    """`sample_index.ImagePreparation` explains the fields."""

    stretch: Sides | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    letterbox: Sides | None = None
    resample: int = BILINEAR
    crop: Sides | None = None
    pad: Sides | None = None
    align: Sides | None = None
    near: Sides | None = None
    multiple: int | None = None
    rounding: str | None = None
    thumbnail: Sides | None = None
    frame: Sides | None = None

    @classmethod
    def cropping(cls, size: Sides, fraction: float, resample: int = BILINEAR) -> "Geometry":
        return cls(shortest_edge=int(max(size) / fraction), crop=size, resample=resample)

    @property
    def size(self) -> Sides | None:
        """Of the result, unless that depends on the image."""
        return self.pad or self.crop or self.frame or self.letterbox or self.stretch


class Normalisation(Struct, frozen=True):
    """(pixel * scale - mean) / std, for pixels of 0 to 255."""

    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


class Steps(Struct, frozen=True):
    geometry: Geometry = Geometry()
    normalisation: Normalisation | None = None
    bgr: bool = False
    unfollowed: str | None = None  # A key that asks for a step which trtd does not have.


class _Timm(Struct):
    input_size: tuple[int, Side, Side]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: Fraction = 0.875
    crop_mode: str | None = None
    interpolation: str = "bilinear"


class _ModelConfig(Struct):
    pretrained_cfg: _Timm | None = None


def from_timm(content: bytes) -> Steps | None:
    """From `config.json`. Raises ValueError."""
    if b"pretrained_cfg" not in content.replace(b"\0", b""):  # In any of JSON's encodings.
        return None
    if not (given := msgspec.convert(hints.table_in(content), _ModelConfig).pretrained_cfg):
        return None
    size, mode = given.input_size[1:], given.crop_mode or "center"
    resample = _FILTERS.index(given.interpolation) if given.interpolation in _FILTERS else BILINEAR
    geometry, unfollowed = Geometry.cropping(size, given.crop_pct, resample), None
    if mode == "squash":
        height, width = (int(side / given.crop_pct) for side in size)
        geometry = Geometry(stretch=(height, width), resample=resample, crop=size)
    elif mode != "center" or size[0] != size[1]:
        unfollowed = "pretrained_cfg." + ("input_size" if mode == "center" else "crop_mode")
    return Steps(geometry, Normalisation(mean=given.mean, std=given.std), unfollowed=unfollowed)


def from_ultralytics(metadata: Mapping[str, str]) -> Steps | None:
    sides = list(hints.metadata_numbers(metadata).values())
    if not sides or "task" not in metadata or not all(0 < n <= LONGEST_SIDE for n in sides):
        return None
    size = (sides[0], sides[-1])
    if metadata["task"] == "classify":
        return Steps(Geometry.cropping(size, 1), Normalisation())
    if "RTDETR" in metadata.get("head", "") or "RT-DETR" in metadata.get("description", ""):
        return Steps(Geometry(stretch=size), Normalisation())
    return Steps(Geometry(letterbox=size), Normalisation())
