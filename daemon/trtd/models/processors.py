"""The steps of transformers' image processors, from `preprocessor_config.json`.

A processor's class has steps that no key shows, so only the classes listed here are followed.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from trtd.base.image_sizes import to_multiple
from trtd.base.text import printable
from trtd.models import hints
from trtd.models.image_steps import (
    BICUBIC,
    BILINEAR,
    Fraction,
    Geometry,
    Normalisation,
    Side,
    Sides,
    Steps,
)

# Not a tuple: in a union with Side, that crashes msgspec 0.23.
_Pair = Annotated[list[Side], Meta(min_length=2, max_length=2)]
_Multiple = Annotated[int, Meta(ge=0, le=1024)]

_CONVNEXT_STRETCHES_FROM = 384
_YOLOS_MULTIPLE = 16
_DPT = ("DPT", "PromptDepthAnything")
# Keys about labels, other inputs, or a step that another key turns on.
_IDLE = re.compile(
    r"_.*|.*(label|annotation|mask|codebook|pan_and_scan_).*|(min|max|input_size)_patches"
    r"|processor_class|auto_map|transformers_version|do_convert_rgb|do_flip_channels|rescale"
    r"|(input_|)data_format|format|device|return_tensors|disable_grouping|ignore_index"
    r"|size_divisibility|image_seq_length|use_covering_area_grid|prompt_scale_to_meter"
    r"|class_info_file|metadata|num_text|repo_path"
)


class _Size(Struct):
    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None


class _Common(Struct):
    """The keys of every processor."""

    image_processor_type: str | None = None
    feature_extractor_type: str | None = None
    do_resize: bool | None = True
    size: Side | _Pair | _Size | None = None
    max_size: Side | None = None
    default_to_square: bool | None = None
    resample: Annotated[int, Meta(ge=0, le=5)] | None = None
    crop_pct: Fraction | None = None
    do_center_crop: bool | None = None
    crop_size: Side | _Pair | _Size | None = None
    do_pad: bool | None = True
    pad_size: int | _Size | None = None
    do_rescale: bool | None = None
    rescale_factor: float = 1 / 255
    rescale_offset: bool | None = False
    do_normalize: bool | None = None
    image_mean: float | tuple[float, ...] | None = None
    image_std: float | tuple[float, ...] | None = None
    include_top: bool | None = False
    do_flip_channel_order: bool | None = False


class _Keys(_Common):
    """With those that only some classes read."""

    do_thumbnail: bool | None = None
    do_align_long_axis: bool | None = None
    keep_aspect_ratio: bool | None = None
    ensure_multiple_of: _Multiple | None = None
    size_divisor: _Multiple | None = None


def _classes(names: str, **defaults: object) -> dict[str, dict[str, object]]:
    return dict.fromkeys(names.split(), defaults)


_BY_EDGE = {"default_to_square": False}  # A bare `size` is the shortest edge.
_DETR = {**_BY_EDGE, "max_size": 1333}
# For each class, its defaults where they differ from `_Keys`, and the further keys that it reads.
_CLASSES = {
    "": {},
    **_classes("ViT Segformer Sam Sam2 DINOv3ViT Gemma3 SuperPoint", do_center_crop=False),
    **_classes("DeiT Flava", resample=BICUBIC),
    **_classes(
        "Beit OwlViT Blip Siglip Pvt SegGpt GotOcr2 Ovis2 PPChart2Table",
        resample=BICUBIC,
        do_center_crop=False,
    ),
    **_classes("EfficientNet", resample=BICUBIC, do_center_crop=False, include_top=True),
    **_classes("CLIP ChineseCLIP Bit ConvNext Levit", **_BY_EDGE, resample=BICUBIC),
    **_classes("PoolFormer", **_BY_EDGE, resample=BICUBIC, crop_pct=0.9),
    **_classes("Llava", **_BY_EDGE, resample=BICUBIC, do_pad=False),
    **_classes("Chameleon", **_BY_EDGE, resample=1, rescale_factor=0.0078),
    **_classes("MobileNetV1 MobileNetV2", **_BY_EDGE),
    **_classes("MobileViT", **_BY_EDGE, resample=BICUBIC, do_flip_channel_order=True),
    **_classes("Eomt", **_BY_EDGE, do_pad=False),
    **_classes("Detr ConditionalDetr DeformableDetr GroundingDino OneFormer Yolos", **_DETR),
    **_classes("MaskFormer Mask2Former", **_DETR, size_divisor=32),
    **_classes("TextNet", **_BY_EDGE, do_center_crop=False, size_divisor=32),
    **_classes("RTDetr", **_BY_EDGE, do_pad=False, do_normalize=False),
    **_classes("Donut", do_thumbnail=True, do_align_long_axis=False),
    **_classes(
        "DPT PromptDepthAnything",
        resample=BICUBIC,
        do_center_crop=False,
        do_pad=False,
        keep_aspect_ratio=False,
        ensure_multiple_of=1,
        size_divisor=None,
    ),
}


def from_preprocessor(content: bytes) -> Steps:
    """Raises ValueError."""
    table = hints.table_in(content)
    kind = table.get("image_processor_type") or table.get("feature_extractor_type") or ""
    name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(kind))
    defaults = _CLASSES.get(name, {})
    known = {*_Common.__struct_fields__, *defaults}
    stated = {key: value for key, value in table.items() if key in known}
    given = msgspec.convert(defaults | stated, _Keys, strict=False)
    unfollowed = next(_unfollowed(name, table, known, given), None)
    geometry, bgr = _geometry(name, given), bool(given.do_flip_channel_order)
    return Steps(geometry, _normalisation(name, given), bgr, unfollowed)


def _unfollowed(name: str, table: dict[str, Any], known: set[str], given: _Keys) -> Iterator[str]:
    """The keys that ask for a step which trtd does not have."""
    for key, value in table.items():
        if value and key not in known and not _IDLE.fullmatch(key):
            yield printable(key[:80])
    if name not in _CLASSES:
        key = "image_processor_type" if given.image_processor_type else "feature_extractor_type"
        yield f"{key} = {printable(str(table[key])[:80])}"
    for key in ("size", "crop_size", "pad_size"):
        for part, value in table[key].items() if isinstance(table.get(key), dict) else ():
            if value and (
                part not in _Size.__struct_fields__ or (key != "size" and "edge" in part)
            ):
                yield f"{key}.{printable(part[:80])}"
    if given.do_pad and name in ("Llava", "Eomt"):
        yield "do_pad"
    if given.do_pad and isinstance(given.pad_size, int):
        yield "pad_size"
    # DPT pads to this multiple, where the others resize to it.
    if (
        name in _DPT
        and given.do_pad
        and (given.ensure_multiple_of or 1) % (given.size_divisor or 1)
    ):
        yield "size_divisor"


def _sides(size: int | list[int] | _Size | None) -> Sides | None:
    if isinstance(size, _Size):
        return (size.height, size.width) if size.height and size.width else None
    if isinstance(size, list):
        return size[0], size[1]
    return (size, size) if size else None


def _geometry(name: str, given: _Keys) -> Geometry:
    resample = BILINEAR if given.resample is None else given.resample
    crop = _sides(given.crop_size) if given.do_center_crop is not False else None
    if name == "Donut":
        return structs.replace(_donut(given), resample=resample, crop=crop)
    size = given.size if given.do_resize is not False else None
    if isinstance(size, int) and (given.max_size or given.default_to_square is False):
        size = _Size(shortest_edge=size, longest_edge=given.max_size)
    edges = size if isinstance(size, _Size) else _Size()
    stretch, shortest = _sides(size), edges.shortest_edge
    if name == "PoolFormer" and stretch and given.crop_pct:
        tall, wide = (int(side / given.crop_pct) for side in stretch)
        stretch, shortest = (None, tall) if tall == wide else ((tall, wide), None)
    elif shortest and name == "ConvNext" and shortest >= _CONVNEXT_STRETCHES_FROM:
        stretch, shortest = (shortest, shortest), None
    elif shortest and (given.crop_pct or name in ("ConvNext", "Levit")):
        crop, shortest = crop or (shortest, shortest), int(shortest / (given.crop_pct or 0.875))
    pad = _sides(given.pad_size) if given.do_pad and isinstance(given.pad_size, _Size) else None
    geometry = Geometry(stretch, shortest, edges.longest_edge, None, resample, crop, pad)
    return _rounded(name, given, geometry) if size else geometry


def _donut(given: _Keys) -> Geometry:
    # Alone among the processors, it reads a list as a width and a height.
    if not (size := _sides(given.size[::-1] if isinstance(given.size, list) else given.size)):
        raise ValueError("its size has no height and width")
    return Geometry(
        align=size if given.do_align_long_axis else None,
        shortest_edge=min(size) if given.do_resize is not False else None,
        thumbnail=size if given.do_thumbnail else None,
        frame=size if given.do_pad else None,
    )


def _rounded(name: str, given: _Keys, geometry: Geometry) -> Geometry:
    if given.keep_aspect_ratio:
        geometry = structs.replace(geometry, stretch=None, near=geometry.stretch)
    if name == "Yolos":
        multiple, rounding = (1 if geometry.stretch else _YOLOS_MULTIPLE), "down"
    elif name in _DPT:
        multiple, rounding = given.ensure_multiple_of or 1, "nearest"
    else:
        multiple, rounding = given.size_divisor or 1, "up"
    if geometry.stretch:
        height, width = (to_multiple(side, multiple, rounding) for side in geometry.stretch)
        return structs.replace(geometry, stretch=(height, width))
    if multiple == 1:
        return geometry
    return structs.replace(geometry, multiple=multiple, rounding=rounding)


def _normalisation(name: str, given: _Keys) -> Normalisation | None:
    """None where the file leaves it to its processor's defaults, which trtd does not know."""
    scale = 1.0 if given.do_rescale is False else given.rescale_factor
    offset = float(bool(given.rescale_offset))
    normalises = given.do_normalize is not False and name != "MobileViT"
    if normalises and None not in (given.image_mean, given.image_std):
        mean, std = _numbers(given.image_mean), _numbers(given.image_std)
        std = tuple(n * n for n in std) if given.include_top else std  # It divides twice.
        return Normalisation(scale, tuple(n + offset for n in mean), std)
    is_mobile_vit = given.do_normalize is None and given.do_flip_channel_order
    if not normalises or (is_mobile_vit and given.image_mean is None):
        return Normalisation(scale, (offset,))
    return None


def _numbers(given: float | tuple[float, ...] | None) -> tuple[float, ...]:
    return given if isinstance(given, tuple) else (given or 0.0,)
