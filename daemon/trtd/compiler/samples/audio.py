"""A folder of sound files."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from trtd.base.patterns import is_mask
from trtd.base.sample_index import RATES, AudioPreparation
from trtd.compiler.graph.inputs import Input
from trtd.compiler.samples import spectra
from trtd.compiler.samples.source import Case, Fitting, Shapes
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

_MOST_SECONDS = 30  # Of a file, where the model takes any length.
_MOST_CHANNELS = 32
_VARIANCE_FLOOR = 1e-7  # As in transformers.
_RATE, _LENGTH = re.compile(r"^sr$|rate$"), re.compile("length|lens?$")
_INSTEAD = "Give the samples as .npz files, or set that input under `fixed`."


@dataclass(frozen=True)
class _Clip:
    path: Path
    title: str  # what errors call it
    rate: int
    length: int  # at that rate


@dataclass(frozen=True)
class AudioFiles:
    clips: Sequence[_Clip]
    steps: AudioPreparation
    rate: int
    sound: Input
    others: Sequence[Input]

    @classmethod
    def open(
        cls, files: Sequence[tuple[Path, str]], steps: AudioPreparation, inputs: Sequence[Input]
    ) -> "AudioFiles":
        others = [each for each in inputs if each.name != steps["input"]]
        for each in others:
            name, rank = each.name.lower(), len(each.dims or ())
            is_count = each.dtype.kind in "iu" and (_RATE.search(name) or _LENGTH.search(name))
            if not (rank == 2 if is_mask(name) else is_count and rank <= 1):
                raise Refused(
                    f'its samples are sound, and input "{each.name}" cannot be made from it. '
                    + _INSTEAD
                )
        first, *_ = clips = [_clip(*file) for file in files]
        odd = next((each for each in clips if each.rate != first.rate), None)
        if odd and not steps["sampling_rate"]:
            raise Refused(
                f"{first.title} is at {first.rate} Hz and {odd.title} at {odd.rate} Hz. "
                "To say which the model takes, set sampling_rate under [audio] in its sidecar."
            )
        sound = next(each for each in inputs if each not in others)
        return cls(clips, steps, steps["sampling_rate"] or first.rate, sound, others)

    def __len__(self) -> int:
        return len(self.clips)

    def shapes(self) -> Iterator[Shapes]:
        if self.steps["spectrum"]:
            yield {self.sound.name: next(self.cases(Fitting({}, {})))[self.sound.name].shape}
            return
        step, (least, most) = self._batch_size(Fitting({}, {})), self._limits(Fitting({}, {}))
        for start in range(0, len(self), step):
            longest = max(map(self._length, self.clips[start : start + step]))
            yield {self.sound.name: self._shape(step, min(max(longest, least), most))}

    def cases(self, fitting: Fitting) -> Iterator[Case]:
        step, (least, most) = self._batch_size(fitting), self._limits(fitting)
        for start in range(0, len(self), step):
            read = [self._read(clip, most) for clip in self.clips[start : start + step]]
            rows = [read[index % len(read)] for index in range(step)]
            lengths = np.array([len(row) for row in rows])
            if spectrum := self.steps["spectrum"]:
                batch = np.stack([spectra.features(row, spectrum, self.rate) for row in rows])
                lengths, width = -(-lengths // spectrum["hop"]), spectrum["frames"]
            else:
                width = max(least, int(lengths.max()))
                batch = np.full((step, width), self.steps["padding"])
                batch[np.arange(width) < lengths[:, None]] = np.concatenate(rows)
                batch = batch.reshape(self._shape(step, width))
            case = {each.name: self._other(each, lengths, width) for each in self.others}
            yield {self.sound.name: _as_type(batch, self.sound), **case}

    def _other(self, wanted: Input, lengths: Array, width: int) -> Array:
        if is_mask(wanted.name):
            return (np.arange(width) < lengths[:, None]).astype(wanted.dtype)
        values = np.minimum(lengths, width)
        if _RATE.search(wanted.name.lower()):
            values = np.full((wanted.dims or [1])[0] or len(lengths), self.rate)
        return np.asarray(values if wanted.dims else values[0], wanted.dtype)

    @property
    def _axis(self) -> int:
        """That of time."""
        dims = self.sound.dims or ()
        return next((axis for axis in range(1, len(dims)) if dims[axis] != 1), 0)

    def _shape(self, rows: int, length: int) -> tuple[int, ...]:
        shape = [rows, *[1] * (len(self.sound.dims or ()) - 1)]
        shape[self._axis] = length
        return tuple(shape)

    def _batch_size(self, fitting: Fitting) -> int:
        if not self._axis:
            return 1
        return (self.sound.dims or [None])[0] or fitting.batches.get(self.sound.name, 1)

    def _limits(self, fitting: Fitting) -> tuple[int, int]:
        """How few and how many values a row may have."""
        if spectrum := self.steps["spectrum"]:
            return 1, spectra.samples_needed(spectrum)
        if static := (self.sound.dims or [None])[self._axis]:
            return static, static
        least, most = 1, _MOST_SECONDS * self.rate
        if allowed := fitting.ranges.get(self.sound.name):
            least, most = allowed["min"][self._axis], min(most, allowed["max"][self._axis])
        return least, max(least, most)

    def _length(self, clip: _Clip) -> int:
        return math.ceil(clip.length * self.rate / clip.rate)

    def _read(self, clip: _Clip, most: int) -> Array:
        """One channel of its start, at the model's rate and scale."""
        length = min(self._length(clip), most)
        with _opened(clip.path, clip.title) as file:
            wanted = math.ceil(length * clip.rate / self.rate)
            sound = file.read(wanted, "float32", always_2d=True).mean(axis=1)
        if not sound.size or not np.isfinite(sound).all():
            raise Refused(f"{clip.title} is damaged. Copy it again, or remove it.")
        if clip.rate != self.rate:
            sound = soxr.resample(sound, clip.rate, self.rate)
        sound = np.pad(sound, (0, max(length - len(sound), 0)))[:length] * self.steps["scale"]
        if self.steps["normalises"]:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + _VARIANCE_FLOOR)
        return np.asarray(sound)


def _as_type(values: Array, wanted: Input) -> Array:
    if wanted.dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(wanted.dtype).min, np.iinfo(wanted.dtype).max)
    return values.astype(wanted.dtype)


def _clip(path: Path, title: str) -> _Clip:
    with _opened(path, title) as file:
        if not file.frames:
            raise Refused(f"{title} holds no sound. Remove it.")
        if not RATES[0] <= file.samplerate <= RATES[1] or file.channels > _MOST_CHANNELS:
            raise Refused(
                f"{title} has {file.channels} channels at {file.samplerate} Hz, and trtd reads up "
                f"to {_MOST_CHANNELS}, at {RATES[0]} to {RATES[1]} Hz. Convert it, or remove it."
            )
        return _Clip(path, title, file.samplerate, file.frames)


@contextmanager
def _opened(path: Path, title: str) -> Iterator[soundfile.SoundFile]:
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise Refused(
            f"{title} is not sound that trtd reads: {error.error_string.rstrip('.')}. "
            "Save it as WAV or FLAC, or remove it."
        ) from None
