"""How the operator's `verify` and `calibration` meet a sidecar's."""

import tomllib
from pathlib import Path

import pytest

from trtd.config.decoder import decode
from trtd.config.layers import layer
from trtd.config.schema import Config, Sidecar

FOLDERS = 'models_dir = "m"\nengines_dir = "e"\nstate_dir = "s"\ntargets.default = {}\n'
LIMIT_FOR = '[[overrides]]\nmatch = "{}"\nbuild.verify.max_drift = 0'


def layered(operator, sidecar):
    config = decode(tomllib.loads(FOLDERS + operator), Config, "trtd.toml", Path("/"))
    return layer(config, "a", decode(tomllib.loads(sidecar), Sidecar, "a.toml", Path("/")))


def test_verify_and_calibration_merge_key_by_key():
    build = layered(
        'build.verify.min_cosine = 0.9\nbuild.calibration = { data = "all", method = "entropy" }',
        'build.verify.data = "v.npz"\nbuild.calibration.data = "own"',
    ).builds["default"]
    assert (build.verify.min_cosine, build.verify.data) == (0.9, Path("/v.npz"))
    assert (build.calibration.method, build.calibration.data) == ("entropy", Path("/own"))


def test_a_method_of_calibration_waits_for_a_layer_that_gives_samples():
    method = 'build.calibration.method = "entropy"'
    assert layered(method, "").builds["default"].calibration is None
    assert layered('build.calibration.data = "c"', method).builds["default"].calibration.data


@pytest.mark.parametrize(
    ("key", "loose", "strict"),
    [
        ("on_interface_change", '"publish"', '"hold"'),
        ("verify.min_cosine", "-1", "0"),
        ("verify.min_agreement", "0", "0.9"),
        ("verify.max_samples", "1", "500"),
        ("verify.max_drift", "0.5", "0"),
    ],
)
def test_a_sidecar_may_tighten_a_safety_key_and_only_the_operator_may_loosen_it(key, loose, strict):
    loose, strict = (f"build.{key} = {value}\n" for value in (loose, strict))

    def value(operator, sidecar):
        found = layered(operator, sidecar).builds["default"]
        for part in key.split("."):
            found = getattr(found, part)
        return found

    assert value(strict, loose) == value(loose, strict) == value(strict, "") != value("", loose)
    assert value(f'{strict}[[overrides]]\nmatch = "a"\n{loose}', loose) == value("", loose)
    assert layered(strict, loose).overruled == {"default": [key]}


def test_a_sidecar_cannot_waive_the_comparison_that_the_operators_cosine_needs():
    waiver = "build.verify.min_agreement = 0"
    assert layered("", waiver).builds["default"].verify.min_agreement == 0
    verify = layered("build.verify.min_cosine = 0.9", waiver).builds["default"].verify
    assert verify.min_agreement is None


@pytest.mark.parametrize(
    ("operator", "samples"),
    [
        ('build.verify = { data = "ours", max_drift = 0 }', "/ours"),
        ('build.verify = { data = "ours", min_cosine = 0.9 }', "/ours"),
        ('build.verify = { data = "ours", min_agreement = 0.9 }', "/ours"),
        ('build.verify.data = "ours"\n' + LIMIT_FOR.format("a"), "/ours"),
        ('build.verify.data = "ours"\n' + LIMIT_FOR.format("b"), "/own"),
        ('build.verify.data = "ours"', "/own"),
        ("build.verify.max_drift = 0.1", "/own"),
    ],
)
def test_a_sidecar_cannot_replace_the_samples_that_the_operator_set_a_limit_on(operator, samples):
    layers = layered(operator, 'build.verify.data = "own"')
    assert layers.builds["default"].verify.data == Path(samples)
    assert layers.overruled["default"] == (["verify.data"] if samples == "/ours" else [])
