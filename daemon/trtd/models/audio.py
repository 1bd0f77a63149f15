"""Settles how sound becomes a model's input: by the sidecar's keys, over the model's own files."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from trtd.base.errors import ModelError
from trtd.base.patterns import is_mask
from trtd.base.sample_index import AudioPreparation, Spectrum
from trtd.base.text import printable
from trtd.config.schema import Audio, SamplingRate
from trtd.models import hints
from trtd.models.files import ModelFiles
from trtd.models.info import ModelInfo, Tensor

_FILE = "preprocessor_config.json"
_FULL_SCALE = {"int16": 2.0**15}  # Such an input takes the values of a 16-bit file.
_USUAL_RATE = 16000
_Count = Annotated[int, Meta(ge=1, le=4096)]
_Moderate = Annotated[float, Meta(ge=-1e6, le=1e6)]


class _Extractor(Struct):
    """The keys of transformers' feature extractors, with their defaults."""

    feature_extractor_type: str | None = None
    sampling_rate: SamplingRate | None = None
    do_normalize: bool | None = None
    padding_value: _Moderate = 0.0
    feature_size: _Count | None = None
    n_fft: Annotated[int, Meta(ge=16, le=4096)] = 400
    hop_length: Annotated[int, Meta(ge=16, le=4096)] = 160
    chunk_length: Annotated[int, Meta(ge=1, le=120)] = 30
    num_mel_bins: _Count = 128
    max_length: Annotated[int, Meta(ge=1, le=16384)] = 1024
    mean: _Moderate = -4.2677393
    std: Annotated[float, Meta(gt=0, le=1e6)] = 4.5689974

    @property
    def name(self) -> str:
        return (self.feature_extractor_type or "").removesuffix("FeatureExtractor")


def preparation(files: ModelFiles, info: ModelInfo, keys: Audio) -> tuple[AudioPreparation, str]:
    """Also says it in words."""
    tensor, stated = _sound_input(info), _stated(files)
    if stated.name not in ("", "AST", "Wav2Vec2", "Whisper"):
        raise ModelError(
            f'trtd cannot follow {printable(stated.feature_extractor_type or "")} in "{_FILE}". '
            "Give the samples as .npz files."
        )
    rate = keys.sampling_rate or stated.sampling_rate or (_USUAL_RATE if stated.name else None)
    spectrum = _spectrum(stated, rate or _USUAL_RATE)
    _check_shape(tensor, spectrum)
    steps = AudioPreparation(
        input=tensor.name,
        sampling_rate=rate,
        scale=keys.scale or _FULL_SCALE.get(tensor.dtype, 1.0),
        normalises=not spectrum and _normalises(stated, default=stated.name == "Wav2Vec2"),
        padding=stated.padding_value,
        spectrum=spectrum,
    )
    sources = [_FILE] * (stated != _Extractor()) + ["[audio]"] * (keys != Audio())
    by = f", by {' and '.join(sources)}" if sources else ""
    return steps, f"sound is prepared{by}: {', '.join(_words(steps))}"


def _sound_input(info: ModelInfo) -> Tensor:
    found = [each for each in info.inputs if _takes_sound(each) and not is_mask(each.name)]
    # Others may be settings, which `fixed` can give.
    found = [each for each in found if each.shape != (1,)]
    if len(found) != 1:
        raise ModelError(
            f"its samples are sound, and {len(found) or 'none'} of its inputs could take it. "
            "Give the samples as .npz files."
        )
    return found[0]


def _takes_sound(tensor: Tensor) -> bool:
    return bool(tensor.shape) and (tensor.dtype.startswith("float") or tensor.dtype in _FULL_SCALE)


def _stated(files: ModelFiles) -> _Extractor:
    try:
        return msgspec.convert(hints.table_in(files.content_beside(_FILE) or b"{}"), _Extractor)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ModelError(f'"{_FILE}" cannot be used: {error}. Correct or remove it.') from None


def _normalises(stated: _Extractor, default: bool) -> bool:
    return default if stated.do_normalize is None else stated.do_normalize


def _spectrum(stated: _Extractor, rate: int) -> Spectrum | None:
    if stated.name == "Whisper":
        frames = stated.chunk_length * rate // stated.hop_length
        return Spectrum(
            kind="whisper", bands=stated.feature_size or 80, frames=frames,
            window=stated.n_fft, hop=stated.hop_length, mean=-4, spread=4,
        )  # fmt: skip
    if stated.name == "AST":
        mean, spread = (stated.mean, 2 * stated.std) if _normalises(stated, True) else (0, 1)
        return Spectrum(
            kind="kaldi", bands=stated.num_mel_bins, frames=stated.max_length,
            window=rate // 40, hop=rate // 100, mean=mean, spread=spread,
        )  # fmt: skip
    return None


def _check_shape(tensor: Tensor, spectrum: Spectrum | None) -> None:
    shape = tensor.shape or ()
    if spectrum:
        sizes = (spectrum["bands"], spectrum["frames"])
        made = sizes if spectrum["kind"] == "whisper" else sizes[::-1]
        pairs = zip(shape[1:], made, strict=False)
        if len(shape) != 3 or any(isinstance(own, int) and own != size for own, size in pairs):
            raise ModelError(
                f'"{_FILE}" gives features of {made[0]}x{made[1]}, which input "{tensor.name}" '
                "does not take. Put the model's own file there, or give the samples as .npz files."
            )
    elif sum(size != 1 for size in shape[1:]) > 1:
        raise ModelError(
            f'its samples are sound, and input "{tensor.name}" does not take one channel of it. If '
            f"it takes features, put its {_FILE} beside it. Or give the samples as .npz files."
        )


def _words(steps: AudioPreparation) -> list[str]:
    rate, spectrum = steps["sampling_rate"], steps["spectrum"]
    words = ["mono", f"{rate} Hz" if rate else "at the files' own rate"]
    if spectrum:
        return [*words, f"{spectrum['bands']} log-mel bands, {spectrum['frames']} frames"]
    scaled = f"from -{steps['scale']:g} to {steps['scale']:g}"
    return [*words, "mean 0 and variance 1" if steps["normalises"] else scaled]
