"""Settles how images become a model's input: by the sidecar's keys, over the model's own files."""

import contextlib
import math
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import structs

from trtd.base import disk
from trtd.base.errors import ModelError
from trtd.base.sample_index import MOST_PIXELS, MOST_SAMPLES, ImagePreparation, RareSteps
from trtd.config.schema import Images
from trtd.models import image_steps, processors
from trtd.models.files import ModelFiles
from trtd.models.image_steps import Geometry, Normalisation, Sides, Steps
from trtd.models.info import ModelInfo, Tensor
from trtd.models.results import SourceFile

_CHANNELS = (1, 3, 4)  # Grey, RGB and RGBA.
_FILES = {
    "preprocessor_config.json": processors.from_preprocessor,
    "config.json": image_steps.from_timm,
}
_IMAGENET = "\n    mean = [0.485, 0.456, 0.406]\n    std = [0.229, 0.224, 0.225]"
_DEPTHS = (8, 10, 12)  # A file of 14 bits cannot be told from a dim one of 16.
_PNG_DEPTH = 24  # Its place in the header.
_brightest: dict[str, int] = {}  # By digest.
_decoding = threading.Lock()  # One image at a time is in memory.


class ImageKeys(NamedTuple):
    """A model's [images], and where a user would change them."""

    table: Images
    place: str
    heading: str = "[images]"


def preparation(
    files: ModelFiles, info: ModelInfo, given: ImageKeys, images: Iterable[SourceFile]
) -> tuple[ImagePreparation, str]:
    """Also says it in words."""
    tensor, (keys, place, heading) = _image_input(info), given
    axes = [axis if isinstance(axis, int) else None for axis in (tensor.shape or ())[-3:]]
    is_last = _has_channels_last(tensor)
    channels, height, width = (axes[2], *axes[:2]) if is_last else axes
    steps, sources = _stated(files, info)
    if steps.unfollowed and not (keys.resize or keys.crop_fraction):
        raise ModelError(
            f'trtd cannot follow {steps.unfollowed} in "{sources[0]}". Give the samples as .npz '
            f"files, or choose the steps yourself: set resize under {heading} in {place}."
        )
    sources += [place] * (keys != Images())

    normalisation = _normalisation(steps.normalisation, keys, tensor)
    if not normalisation:
        raise ModelError(
            f'nothing says how images are normalised for input "{tensor.name}". Put its '
            f"preprocessor_config.json beside it, or say so in {place}. "
            f"For ImageNet:\n    {heading}{_IMAGENET}"
        )
    if not all(map(math.isfinite, (normalisation.scale, *normalisation.mean, *normalisation.std))):
        raise ModelError(f'"{sources[0]}" normalises images by NaN or infinity. Correct it.')
    counts = {len(normalisation.mean), len(normalisation.std)}
    channels = channels or (max(counts) if max(counts) > 1 else 3)
    if channels not in _CHANNELS or counts - {1, channels} or min(normalisation.std) <= 0:
        raise ModelError(
            f'input "{tensor.name}" has {channels} channels, which images with mean '
            f"{list(normalisation.mean)} and std {list(normalisation.std)} do not fit. "
            f"Correct {heading} in {place}, or give the samples as .npz files."
        )
    geometry = _geometry(steps.geometry, keys, (height, width), f"{heading} in {place}")
    bgr = keys.channels == "bgr" if keys.channels else steps.bgr
    fields = {"input": tensor.name, "channels": channels, "channels_last": is_last, "bgr": bgr}
    fields |= structs.asdict(geometry) | structs.asdict(normalisation)
    bits = keys.bits or bits_used(files, images)
    fields["bits"] = None if bits == 16 else bits
    unused = {name for name in RareSteps.__annotations__ if fields[name] is None}
    fields = {name: value for name, value in fields.items() if name not in unused}
    by = f", by {' and '.join(sources)}" if sources else ""
    words = ", ".join(_words(geometry, normalisation, "grey" if channels == 1 else "", bgr))
    words += f", 16-bit files read as {bits} bits" if "bits" in fields else ""
    return msgspec.convert(fields, ImagePreparation), f"images are prepared{by}: {words}"


def _image_input(info: ModelInfo) -> Tensor:
    found = [
        t for t in info.inputs if len(t.shape or ()) in (3, 4) and "mask" not in t.name.lower()
    ]
    if len(found) != 1:
        raise ModelError(
            f"its samples are images, and {len(found) or 'none'} of its inputs could take one. "
            "Give the samples as .npz files."
        )
    return found[0]


def _has_channels_last(tensor: Tensor) -> bool:
    first, _, last = (tensor.shape or ())[-3:]
    if first in _CHANNELS or "channel" in str(first).lower():
        return False
    return last in _CHANNELS or "channel" in str(last).lower() or last in ("c", "C")


def _stated(files: ModelFiles, info: ModelInfo) -> tuple[Steps, list[str]]:
    # First, since it is inside the model, and a file beside it may be another model's.
    if steps := image_steps.from_ultralytics(info.metadata):
        return steps, ["its Ultralytics metadata"]
    for name, parse in _FILES.items():
        try:
            if (content := files.content_beside(name)) is not None and (steps := parse(content)):
                return steps, [name]
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise ModelError(f'"{name}" cannot be used: {error}. Correct or remove it.') from None
    return Steps(), []


def _normalisation(
    stated: Normalisation | None, keys: Images, tensor: Tensor
) -> Normalisation | None:
    if "int" in tensor.dtype:  # Such a graph normalises for itself.
        if keys.mean or keys.scale:
            raise ModelError(
                f'input "{tensor.name}" is {tensor.dtype}, so it takes pixels as they are. '
                "Remove scale, mean and std from [images]."
            )
        return Normalisation(scale=1.0)
    if keys.mean and keys.std:
        return Normalisation(keys.scale or 1 / 255, keys.mean, keys.std)
    if keys.scale:
        return structs.replace(stated or Normalisation(), scale=keys.scale)
    return stated


def _geometry(
    stated: Geometry, keys: Images, fixed: tuple[int | None, int | None], where: str
) -> Geometry:
    def fits(size: Sides | None) -> bool:
        return all(side in (None, got) for side, got in zip(fixed, size or (0, 0), strict=True))

    if not (keys.size or keys.resize or keys.crop_fraction) and fits(stated.size):
        return stated
    likely = stated.size or stated.near or (None, None)
    height, width = (a or b for a, b in zip(fixed, likely, strict=True))
    size = keys.size or ((height, width) if height and width else None)
    if not size or not fits(size):
        sides = " x ".join(str(side or "any") for side in fixed)
        raise ModelError(f"it takes images of {sides}. Set size under {where}.")
    if stated.frame and not (keys.resize or keys.crop_fraction):
        boxes = {step: size for step in ("align", "thumbnail", "frame") if getattr(stated, step)}
        return structs.replace(stated, shortest_edge=min(size), crop=None, **boxes)
    resize = "letterbox" if stated.letterbox else "crop" if stated.crop else "stretch"
    resize = keys.resize or ("crop" if keys.crop_fraction else resize)
    if resize == "letterbox":
        return Geometry(letterbox=size, resample=stated.resample)
    if resize == "stretch":
        return Geometry(stretch=size, resample=stated.resample)
    kept = max(stated.crop) / stated.shortest_edge if stated.crop and stated.shortest_edge else 1
    return Geometry.cropping(size, keys.crop_fraction or kept, stated.resample)


def _words(geometry: Geometry, values: Normalisation, colours: str, bgr: bool) -> Iterator[str]:
    yield colours or ("BGR" if bgr else "RGB")
    steps = {
        "turned to lie like": geometry.align,
        "stretched to": geometry.stretch,
        "scaled towards": geometry.near,
        "shortest edge": geometry.shortest_edge,
        "longest edge up to": geometry.longest_edge,
        "letterboxed to": geometry.letterbox,
        "sides in multiples of": geometry.multiple,
        "shrunk to": geometry.thumbnail,
        "centred on black of": geometry.frame,
        "cropped to": geometry.crop,
        "padded to": geometry.pad,
    }
    for step, size in steps.items():
        if size:
            yield f"{step} {size if isinstance(size, int) else f'{size[0]}x{size[1]}'}"
    yield f"scale 1/{1 / values.scale:g}" if 0 < values.scale < 1 else f"scale {values.scale:g}"
    for name, numbers in (("mean", values.mean), ("std", values.std)):
        yield f"{name} {' '.join(f'{number:g}' for number in numbers)}"


def bits_used(files: ModelFiles, images: Iterable[SourceFile]) -> int | None:
    """None if they use all 16, or if there are none. The brightest decides for the folder.

    No header says how many bits a 16-bit image uses, and it belongs in the key.
    """
    most = -1
    for image in images:
        most = max(most, _brightest_in(files, image))
        if most >= 1 << _DEPTHS[-1]:
            return None
    return None if most < 0 else next(bits for bits in _DEPTHS if most < 1 << bits)


def _brightest_in(files: ModelFiles, image: SourceFile) -> int:
    """-1 unless the image has 16 bits."""
    disk.stop_if_abandoned()
    with _decoding:
        if len(_brightest) > 4 * MOST_SAMPLES:
            _brightest.clear()
        if image.sha256 not in _brightest:
            value = _look(files, Path(image.path))
            _brightest[image.sha256] = -1 if value is None else value
        return _brightest[image.sha256]


def _look(files: ModelFiles, path: Path) -> int | None:
    with files.open(path, "the sample") as (file, _):
        start = file.read(_PNG_DEPTH + 1)
        is_wide_png = start.startswith(b"\x89PNG") and start[_PNG_DEPTH:] == b"\x10"
        if not is_wide_png and not start.startswith((b"II", b"MM", b"P2", b"P5")):
            return None
        from PIL import Image  # Most folders need no decoder in the daemon.

        from trtd.compiler.samples import depth

        # Each decoder raises its own kinds. The job that reads the image reports it.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            image = Image.open(file, formats=("PNG", "TIFF", "PPM"))
            if image.width * image.height <= MOST_PIXELS:
                return depth.brightest(image)
    return None
