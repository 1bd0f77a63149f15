"""Log-mel features, as transformers' extractors for Whisper and for AST give them."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trtd.base.sample_index import Spectrum
from trtd.runtime.arrays import Array

_WHISPER_TOP, _KALDI_BOTTOM = 8000.0, 20.0  # Hz
_WHISPER_DECADES = 8  # Below the loudest value, that are kept.
_PRE_EMPHASIS = 0.97
# Slaney's scale is linear up to 15 mels at 1,000 Hz, and then has 27 mels for a factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000.0, 15.0, 27 / np.log(6.4)


def samples_needed(spectrum: Spectrum) -> int:
    overhang = spectrum["window"] - spectrum["hop"] if spectrum["kind"] == "kaldi" else 0
    return spectrum["frames"] * spectrum["hop"] + overhang


def features(sound: Array, spectrum: Spectrum, rate: int) -> Array:
    make = _whisper if spectrum["kind"] == "whisper" else _kaldi
    return (make(sound.astype(np.float64), spectrum, rate) - spectrum["mean"]) / spectrum["spread"]


def _whisper(sound: Array, spectrum: Spectrum, rate: int) -> Array:
    """Bands by frames. A short sound is followed by silence."""
    size = spectrum["window"]
    sound = np.pad(sound, (0, samples_needed(spectrum) - len(sound)))
    frames = sliding_window_view(np.pad(sound, size // 2, "reflect"), size)[:: spectrum["hop"]]
    power = _power(frames[: spectrum["frames"]] * np.hanning(size + 1)[:-1], size)
    corners = _from_slaney(np.linspace(0, _to_slaney(_WHISPER_TOP), spectrum["bands"] + 2))
    bank = _triangles(corners, size, rate, lambda hertz: hertz) * 2 / (corners[2:] - corners[:-2])
    decades = np.log10(np.maximum(power @ bank, 1e-10)).T
    return np.asarray(np.maximum(decades, decades.max() - _WHISPER_DECADES))


def _kaldi(sound: Array, spectrum: Spectrum, rate: int) -> Array:
    """Frames by bands. A short sound is followed by frames of zeros."""
    size = spectrum["window"]
    sound = np.pad(sound, (0, max(size - len(sound), 0)))
    frames = sliding_window_view(sound, size)[:: spectrum["hop"]]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames -= _PRE_EMPHASIS * np.hstack([frames[:, :1], frames[:, :-1]])
    padded = 1 << (size - 1).bit_length()
    corners = np.linspace(_to_kaldi(_KALDI_BOTTOM), _to_kaldi(rate / 2), spectrum["bands"] + 2)
    bank = _triangles(corners, padded, rate, _to_kaldi)
    energies = _power(frames * np.hanning(size), padded) @ bank
    logs = np.log(np.maximum(energies, np.finfo(np.float32).eps))
    return np.pad(logs, ((0, spectrum["frames"] - len(logs)), (0, 0)))


def _power(frames: Array, size: int) -> Array:
    return np.asarray(np.abs(np.fft.rfft(frames, size)) ** 2)


def _triangles(corners: Array, size: int, rate: int, scale: Callable[[Array], Array]) -> Array:
    """The weight of each frequency in each band. `corners` are on that scale."""
    places = scale(np.fft.rfftfreq(size, 1 / rate))[:, None]
    rising = (places - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - places) / (corners[2:] - corners[1:-1])
    return np.asarray(np.maximum(0, np.minimum(rising, falling)))


def _to_slaney(hertz: float) -> float:
    """Above the knee."""
    return float(_KNEE_MELS + np.log(hertz / _KNEE_HZ) * _MELS_PER_LOG)


def _from_slaney(mels: Array) -> Array:
    above = np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    return _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)


def _to_kaldi(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))
