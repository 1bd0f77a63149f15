"""`inspect` works whatever state the sidecar is in, since its output is meant to go there."""

import json
import tomllib

import numpy as np
import pytest

from tests.harness.models import sequence_model
from tests.shapes import graphs

CHOSEN = {"profiles": {"default": {"batch": [1, 1, 512], "dims": {"sequence": [1, 128, 2048]}}}}
SAMPLES = '[build]\nverify.data = "samples.npz"\n'


def inspect_in_a_shell(site, ending):
    site.trtd("inspect", "models/a.onnx", prefix=("sh", "-c", f'"$@" {ending}', "sh"))
    return (site.models / "a.toml").read_text()


@pytest.mark.parametrize("redirect", [">", "| tee"])
def test_output_that_is_redirected_to_the_sidecar_builds(site, redirect):
    site.drop("a.onnx", sequence_model())
    text = inspect_in_a_shell(site, f"{redirect} models/a.toml")
    assert (tomllib.loads(text), "not used" in text) == (CHOSEN, False)

    site.drop("a.toml", text.replace("2048", "300"))
    site.once()
    assert site.manifest("a")["inputs"][0]["range"]["max"] == [512, 300, 64]


def test_appending_to_a_sidecar_uses_its_samples(site):
    np.savez(site.models / "samples.npz", ids=np.ones((2, 700), np.int64))
    site.drop("a.onnx", graphs.tableless_encoder())
    site.drop("a.toml", SAMPLES)
    written = tomllib.loads(inspect_in_a_shell(site, ">> models/a.toml"))
    assert written["profiles"]["default"]["dims"]["sequence"][1] == 700


def test_json_has_ranges_while_the_sidecar_is_open_for_writing(site):
    site.drop("a.onnx", sequence_model())
    seen = json.loads(inspect_in_a_shell(site, "--json > models/a.toml"))
    assert tomllib.loads(seen["sidecar"]) == CHOSEN


@pytest.mark.parametrize(
    ("sidecar", "cause"), [("[build", "not valid TOML"), (SAMPLES, "samples.npz")]
)
def test_a_half_written_or_unusable_sidecar_gives_only_a_note(site, sidecar, cause):
    model = site.drop("a.onnx", sequence_model())
    with site.drop("a.toml", sidecar).open("a"):
        text = site.trtd("inspect", model).stdout
    assert tomllib.loads(text) == CHOSEN
    assert cause in text.partition("a.toml was not used to choose shapes: ")[2]


def test_the_ranges_of_one_branch_are_not_written_as_a_profile_for_all(site):
    text = site.trtd("inspect", site.drop("a.onnx", graphs.rate_switch())).stdout
    assert (tomllib.loads(text), '"sr" picks a branch' in text) == ({}, True)
