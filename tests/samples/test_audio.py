"""A folder of sounds as samples."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from onnx import TensorProto

from tests.harness.models import INT64, tensor
from tests.precision.graphs import normal, text_model
from tests.samples.extractor_values import sound, summary
from tests.samples.forms import dataset, digest, npz, put, read, taking
from trtd.runtime.failures import Refused

VALUES = json.loads(Path(__file__).with_name("extractor_values.json").read_text())
WAVEFORM = taking(tensor("x", ["batch", "samples"]))


def saved(values, rate=16000, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), values, rate, subtype, format=format)
    return file.getvalue()


def tone(rate=16000, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def sounds(site, files, model=WAVEFORM, sidecar="", extractor=None):
    files = {f"s/{name}": content for name, content in files.items()}
    if extractor:
        files["preprocessor_config.json"] = json.dumps(extractor)
    return put(site, model, "s", files, sidecar)


@pytest.mark.parametrize(("extractor", "expected"), VALUES)
def test_each_extractor_gives_transformers_values(site, extractor, expected):
    rank = 2 if "Wav2Vec2" in extractor["feature_extractor_type"] else 3
    model = taking(tensor("x", ["batch", "a", "b"][:rank]))
    (case,) = dataset(sounds(site, {"a.wav": saved(sound())}, model, "", extractor)).cases()
    assert summary(case["x"]) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.WAV", saved(tone(), subtype="PCM_24")),
        ("a.wav", saved(tone(), subtype="FLOAT")),
        ("a.wav", saved(tone(), subtype="PCM_U8")),
        ("a.wav", saved(tone(8000), 8000, subtype="ULAW")),
        ("a.wav", saved(np.outer(tone(44100), [1.5, 0.5]), 44100, format="WAVEX")),
        ("a.flac", saved(tone(48000), 48000, format="FLAC")),
    ],
    ids=["24 bits", "floats", "8 bits", "telephone", "stereo", "FLAC"],
)
def test_a_sound_is_the_same_however_it_was_saved(site, name, content):
    samples = dataset(sounds(site, {name: content}, sidecar="[audio]\nsampling_rate = 16000"))
    (case,) = samples.cases()
    np.testing.assert_allclose(case["x"][0, 50:-50], tone()[50:-50], atol=0.02)
    assert samples.shapes() == [{"x": (1, 4000)}]


def test_sounds_are_padded_to_a_batch_with_their_mask_lengths_and_rate(site):
    model = taking(
        tensor("x", [2, 1, "samples"], TensorProto.INT16),
        tensor("attention_mask", [2, "samples"], INT64),
        tensor("lengths", [2], INT64),
        tensor("sr", [], INT64),
    )
    files = {"a.wav": saved(sound()[:5], 8000), "b.wav": saved(sound()[:9], 8000), "a.txt": "hi"}
    ranges = {"x": {"min": [2, 1, 2], "opt": [2, 1, 4], "max": [2, 1, 7]}}
    (case,) = dataset(sounds(site, files, model)).cases({}, ranges)
    short, long = np.argsort(case["lengths"])
    assert case["x"][short, 0].tolist() == [*sound()[:5], 0, 0]
    assert case["x"][long, 0].tolist() == [*sound()[:7]]
    assert case["attention_mask"].sum(1).tolist() == case["lengths"].tolist()
    assert case["sr"] == 8000


def test_the_sidecar_gives_the_scale_and_is_in_the_key(site):
    plain = digest(sounds(site, {"a.wav": saved(sound())}))
    sounds(site, {}, sidecar="[audio]\nscale = 32768")
    assert next(dataset(site).cases())["x"].tolist() == [sound().tolist()]
    assert digest(site) != plain


def test_arrays_are_taken_where_they_lie_beside_their_sounds(site):
    sounds(site, {"a.wav": saved(sound()), "a.npz": npz(x=np.ones((1, 3)))})
    assert next(dataset(site).cases())["x"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("files", "model", "words"),
    [
        ({"a.wav": b"RIFF" + bytes(40)}, WAVEFORM, r'"s/a.wav" in .* is not sound that trtd reads'),
        ({"a.wav": saved(np.zeros(0))}, WAVEFORM, "holds no sound"),
        ({"a.wav": saved(np.full(9, np.nan), subtype="FLOAT")}, WAVEFORM, "is damaged"),
        ({"a.wav": saved(tone(), 1)}, WAVEFORM, "has 1 channels at 1 Hz"),
        (
            {"a.wav": saved(tone()), "b.wav": saved(tone(), 8000)},
            WAVEFORM,
            r"set sampling_rate under \[audio\]",
        ),
        (
            {"a.wav": saved(tone())},
            taking(tensor("x", [1, "n"]), tensor("speaker", [1], INT64)),
            '"speaker" cannot be made from it',
        ),
    ],
    ids=["no sound", "empty", "NaN", "a rate of 1", "two rates", "another input"],
)
def test_a_sound_that_cannot_be_used_is_named(site, files, model, words):
    with pytest.raises(Refused, match=words):
        list(dataset(sounds(site, files, model)).cases())


@pytest.mark.parametrize(
    ("extractor", "words"),
    [
        (None, "If it takes features, put its preprocessor_config.json beside it"),
        ({"feature_extractor_type": "ClapFeatureExtractor"}, "cannot follow ClapFeatureExtractor"),
        ({"feature_extractor_type": "WhisperFeatureExtractor"}, "gives features of 80x3000"),
        ({"sampling_rate": "fast"}, '"preprocessor_config.json" cannot be used'),
    ],
)
def test_features_that_trtd_cannot_make_are_refused(site, extractor, words):
    model = taking(tensor("x", ["batch", 128, 3000]))
    sounds(site, {"a.wav": saved(tone())}, model, "", extractor)
    assert words in read(site).outcome.message


def test_a_model_is_calibrated_and_checked_on_sounds(site):
    text = """g (float[batch, 1, samples] x) => (float[batch, 8, frames] y) {
        c = Conv<strides = [16]>(x, first) r = Relu(c) y = Conv(r, second) }"""
    site.drop("a.onnx", text_model(text, first=normal(16, 1, 32), second=normal(8, 16, 1)))
    for index in range(3):
        site.drop(f"s/{index}.wav", saved(sound()[index * 4000 :][:6000]))
    site.drop("a.toml", '[build]\nprecision = "int8"\ncalibration.data = "s"')
    site.once()
    row = site.row("a")
    assert (row["accuracy"]["inputs"], row["accuracy"]["count"]) == ("samples", 3)
    assert "sound is prepared: mono, at the files' own rate, from -1 to 1" in row["notes"]
