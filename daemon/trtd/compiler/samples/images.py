"""A folder of images."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from trtd.base import image_sizes as sizing
from trtd.base.sample_index import MOST_PIXELS, ImagePreparation
from trtd.compiler.graph.inputs import Input
from trtd.compiler.samples import depth
from trtd.compiler.samples.source import Case, Fitting, Shapes
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

# Not all that Pillow knows: some of its other formats run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LETTERBOX_GREY = 114
_CHEAP_PIXELS = 4_000_000
_MOST_UNRESIZED = 9_000_000  # Pixels, as in a 4K frame. A run needs about 100 bytes for each.
_SIDEWAYS = (5, 6, 7, 8)  # EXIF's orientations


@dataclass(frozen=True)
class ImageFiles:
    files: Sequence[tuple[Path, str]]  # each with what errors call it
    steps: ImagePreparation
    pixels: Input
    masks: Sequence[Input]

    @classmethod
    def open(
        cls, files: Sequence[tuple[Path, str]], steps: ImagePreparation, inputs: Sequence[Input]
    ) -> "ImageFiles":
        others = [each for each in inputs if each.name != steps["input"]]
        for each in others:
            if "mask" not in each.name.lower() or len(each.dims or ()) < 3:
                raise Refused(
                    f'its samples are images, and input "{each.name}" cannot be made from one. '
                    "Give the samples as .npz files, or set that input under `fixed`."
                )
        for file in files:
            with _opened(*file) as image:
                is_cheap = image.width * image.height <= _CHEAP_PIXELS
            if is_cheap:  # The others are decoded only once their pixels are needed.
                _check(*file)
        return cls(files, steps, next(each for each in inputs if each not in others), others)

    def __len__(self) -> int:
        return len(self.files)

    def shapes(self) -> Iterator[Shapes]:
        step, channels = self._batch_size({}), self.steps["channels"]
        for start in range(0, len(self), step):
            sizes = [_upright_size(*file) for file in self.files[start : start + step]]
            size = np.max([sizing.final(size, self.steps) for size in sizes], axis=0).tolist()
            shape = (*size, channels) if self.steps["channels_last"] else (channels, *size)
            yield {self.pixels.name: (step, *shape) if len(self.pixels.dims or ()) == 4 else shape}
            if self._has_one_size:
                return

    def _batch_size(self, batches: Mapping[str, int]) -> int:
        dims = self.pixels.dims or ()
        return (dims[0] or batches.get(self.pixels.name, 1)) if len(dims) == 4 else 1

    def _check_size(self, path: Path, title: str) -> None:
        size = _upright_size(path, title)
        is_own = sizing.final(size, self.steps) == size and not self._has_one_size
        if is_own and size[0] * size[1] > _MOST_UNRESIZED:
            raise Refused(
                f"{title} has over {_MOST_UNRESIZED:,} pixels, and nothing resizes it, so it is "
                "too large to run on the CPU. Shrink it, or set `size` under [images]."
            )

    @property
    def _has_one_size(self) -> bool:
        return any(self.steps.get(name) for name in ("stretch", "letterbox", "crop", "pad"))

    def cases(self, fitting: Fitting) -> Iterator[Case]:
        for file in self.files:  # The gate takes only the first few.
            self._check_size(*file)
            _check(*file)
        dims, step = self.pixels.dims or (), self._batch_size(fitting.batches)
        channels, is_last = self.steps["channels"], self.steps["channels_last"]
        values = _normalised(self.steps).astype(self.pixels.dtype)
        for start in range(0, len(self), step):
            images = [_pixels(*file, self.steps) for file in self.files[start : start + step]]
            sizes = [image.shape[:2] for image in images] + [self.steps["pad"] or (0, 0)]
            size = np.max(sizes, axis=0)
            shape = (step, *size, channels) if is_last else (step, channels, *size)
            batch, shown = np.zeros(shape, self.pixels.dtype), np.zeros((step, *size), bool)
            planes = np.moveaxis(batch, -1, 1) if is_last else batch
            for row in range(step):
                image = images[row % len(images)]
                height, width = image.shape[:2]
                for channel in range(channels):
                    source = (
                        2 - channel if self.steps["bgr"] and channel < 3 <= channels else channel
                    )
                    planes[row, channel, :height, :width] = values[image[..., source], channel]
                shown[row, :height, :width] = True
            masks = {each.name: _mask(shown, each) for each in self.masks}
            yield {self.pixels.name: batch if len(dims) == 4 else batch[0], **masks}


def _normalised(steps: ImagePreparation) -> Array:
    """What each value of a pixel becomes, by channel."""
    values = np.tile(np.arange(256.0)[:, None], steps["channels"])
    return (values * steps["scale"] - steps["mean"]) / steps["std"]


def _pixels(path: Path, title: str, steps: ImagePreparation) -> Array:
    """Height, width and channels, from 0 to 255."""
    image = _upright(path, title, steps)
    if sizing.is_turned((image.height, image.width), steps):
        image = image.transpose(Image.Transpose.ROTATE_270)
    size = sizing.resized((image.height, image.width), steps)
    if size[0] * size[1] > MOST_PIXELS:
        raise Refused(f"{title} is too narrow to resize. Remove it.")
    for height, width in (size, sizing.shrunk(size, steps)):
        if (width, height) != image.size:
            image = image.resize((width, height), steps["resample"])
    for box, shade in ((steps["letterbox"], _LETTERBOX_GREY), (steps.get("frame"), 0)):
        if box:
            canvas = Image.new(image.mode, (box[1], box[0]), (shade,) * steps["channels"])
            canvas.paste(image, ((box[1] - image.width) // 2, (box[0] - image.height) // 2))
            image = canvas
    if crop := steps["crop"]:
        top, left = (image.height - crop[0]) // 2, (image.width - crop[1]) // 2
        image = image.crop((left, top, left + crop[1], top + crop[0]))
    return np.atleast_3d(np.asarray(image))


def _upright(path: Path, title: str, steps: ImagePreparation) -> Image.Image:
    with _opened(path, title) as file, _opened(path, title) as again:
        image = depth.in_8_bits(file, steps.get("bits", depth.FULL), again)
        if image.mode in ("I", "F"):
            raise Refused(
                f"{title} has 32-bit pixels, whose range is unknown. Save it with 8 or 16."
            )
        ImageOps.exif_transpose(image, in_place=True)
        mode = _MODES[steps["channels"]]
        return image if image.mode == mode else image.convert(mode)


def _upright_size(path: Path, title: str) -> sizing.Sides:
    with _opened(path, title) as image:
        # Pillow has already turned the size of a TIFF file.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            return image.width, image.height
        return image.height, image.width


def _mask(shown: Array, wanted: Input) -> Array:
    *_, height, width = wanted.dims or ()
    for axis, size in ((1, height), (2, width)):  # Some exports fix it at another size.
        if size:
            shown = shown.take(np.arange(size) * shown.shape[axis] // size, axis)
    return (shown[:, None] if len(wanted.dims or ()) == 4 else shown).astype(wanted.dtype)


@functools.cache
def _check(path: Path, title: str) -> None:
    with _opened(path, title) as image:
        image.draft(None, (1, 1))  # A JPEG file then decodes at an eighth of its size.
        image.load()


@contextmanager
def _opened(path: Path, title: str) -> Iterator[ImageFile]:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except (Refused, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise Refused(f"{title} has over {MOST_PIXELS:,} pixels. Shrink it.") from None
        except UnidentifiedImageError:
            raise Refused(
                f"{title} is not an image that trtd reads. Save it as JPEG or PNG, or remove it."
            ) from None
        except Exception as error:  # Each decoder raises its own kinds.
            raise Refused(f"{title} is damaged: {error}. Copy it again, or remove it.") from None
