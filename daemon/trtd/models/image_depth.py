"""How many bits a folder's 16-bit images use. No header says so, and it belongs in the key."""

import contextlib
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path

from trtd.base import disk
from trtd.base.sample_index import MOST_PIXELS, MOST_SAMPLES
from trtd.models.files import ModelFiles
from trtd.models.results import SourceFile

_DEPTHS = (8, 10, 12)  # A file of 14 bits cannot be told from a dim one of 16.
_PNG_DEPTH = 24  # Its place in the header.
_brightest: dict[str, int] = {}  # By digest.
_decoding = threading.Lock()  # One image at a time is in memory.


def bits_used(files: ModelFiles, images: Iterable[SourceFile]) -> int | None:
    """None if they use all 16, or if there are none. The brightest decides for the folder."""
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
