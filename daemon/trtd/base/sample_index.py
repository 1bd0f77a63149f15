"""What a set of samples is made of. The SHA-256 of this JSON stands for the set in a key.

In a job, the set is a folder that holds the index and each of its files, named by its digest.
Names are kept apart, so that renaming a sample builds nothing.
"""

from __future__ import annotations

from typing import Literal, TypedDict

INDEX = "index.json"
NAMES = "names.json"  # What errors call each file, by digest.
# The suffix of a file beside the samples, if their graph has lost inputs. It has `FixedInputs`.
FIXED = ".fixed"

REVISION = 1
MOST_SAMPLES = 10_000
MOST_PIXELS = 80_000_000
RATES = (1_000, 384_000)  # The least and the most of a sound, in Hz.

Kind = Literal["npz", "text", "images", "audio"]


class TextPreparation(TypedDict):
    tokenizer: str  # Its digest.
    most_tokens: int | None  # Where the model's configuration says.
    pad_id: int | None


class RareSteps(TypedDict, total=False):
    """Left out unless they apply, so that they are in the keys of those models alone."""

    bits: int  # How many of its 16 bits an image uses.
    align: tuple[int, int]  # First turn it, if its longer side is not this size's.
    near: tuple[int, int]  # Scale it to this height or this width, whichever changes it less.
    multiple: int  # Resize to sides that are multiples of this,
    rounding: str  # rounded "up", "down" or to the "nearest".
    thumbnail: tuple[int, int]  # Then shrink it to this,
    frame: tuple[int, int]  # and centre it on black of this size.


class ImagePreparation(RareSteps):
    """The steps, in their order. Each size is a height and a width."""

    input: str
    channels: int
    channels_last: bool
    stretch: tuple[int, int] | None
    shortest_edge: int | None
    longest_edge: int | None
    letterbox: tuple[int, int] | None
    resample: int  # As Pillow numbers its filters.
    crop: tuple[int, int] | None
    bgr: bool
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad: tuple[int, int] | None  # With zeros, below and on the right.


class Spectrum(TypedDict):
    kind: Literal["whisper", "kaldi"]
    bands: int
    frames: int
    window: int  # Values in a frame,
    hop: int  # and from one to the next.
    mean: float  # A feature is (logarithm - mean) / spread.
    spread: float


class AudioPreparation(TypedDict):
    input: str
    sampling_rate: int | None  # None for that of the files, which must all have the same.
    scale: float  # What the loudest possible value becomes.
    normalises: bool  # Each sound, to a mean of 0 and a variance of 1.
    padding: float
    spectrum: Spectrum | None


class _OfAudio(TypedDict, total=False):
    """Left out of other sets, so that their keys are as they were."""

    audio: AudioPreparation


class SampleIndex(_OfAudio):
    files: dict[str, int]  # The size of each, by digest.
    kind: Kind
    revision: int
    libraries: dict[str, str]  # The versions of those that prepare the samples.
    samples: list[str]  # Digests, in the order of use.
    text: TextPreparation | None
    images: ImagePreparation | None
