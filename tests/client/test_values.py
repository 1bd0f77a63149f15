"""Choosing among engines by the value of an input."""

import numpy as np
import pytest

from tests.client.targets import ON_CPU, assert_same, whole
from tests.shapes import graphs
from trtd.client import Client, NoEngine, TrtdError

OFF = "[profiles.off]\nfixed.use_cache_branch = false\n"
ON = "[profiles.on]\nfixed.use_cache_branch = true\n"
SHAPES = {"x": (1, 4)}


def feed(flag):
    return {"x": -np.ones((1, 4), np.float32), "use_cache_branch": np.array([flag])}


def test_engines_that_fix_an_input_differently_are_never_told_apart_by_shape(site, client):
    model = graphs.two_branches()
    sidecars = {
        "both": OFF + ON,
        "half": OFF + ON + "dims.absent = 1",  # So that `on` is never published.
        "only": OFF,
        "open": OFF + "[profiles.any]\nbatch = [1, 1, 100000]",
    }
    for name, sidecar in sidecars.items():
        site.drop(f"{name}.toml", sidecar)
        site.drop(f"{name}.onnx", model)
    site.once(expect=1)

    for name in ("both", "half"):
        with pytest.raises(NoEngine, match='differ in "use_cache_branch"'):
            client.engine(name, shapes=SHAPES)
        with pytest.raises(NoEngine, match='differ in "use_cache_branch"'):
            client.session(name).run({"x": feed(True)["x"]})
    for name, flag, profile in [
        *(("both", False, "off"), ("both", True, "on"), ("half", False, "off")),
        *(("open", False, "off"), ("open", True, "any"), ("only", False, "off")),
    ]:
        session, values = client.session(name), {"use_cache_branch": np.bool_(flag)}
        assert_same(session.run(feed(flag)), whole(model, feed(flag)))
        assert session.ran == (client.engine(name, shapes=SHAPES, values=values),)
        assert session.ran[0].profile == profile
    assert client.engine("both", values={"use_cache_branch": 1}).profile == "on"
    assert [client.engine(n, shapes=SHAPES).profile for n in ("only", "open")] == ["off", "any"]
    for name in ("half", "only"):
        with pytest.raises(NoEngine, match="use_cache_branch=true"):
            client.session(name).run(feed(True))
    with pytest.raises(NoEngine, match="for use_cache_branch=true"):
        client.engine("both", "off", values={"use_cache_branch": True})
    with pytest.raises(TrtdError, match="Give each input a number"):
        client.engine("both", values={"use_cache_branch": "true"})


def test_a_model_that_one_plan_cannot_hold_gets_an_engine_for_each_mode(site):
    export = 'kind = "triton"\nrepository = "repository"\nallow_rtx = true\nexclude = ["whole"]'
    site.configure(f"[[exports]]\n{export}")
    site.drop("vad.onnx", graphs.rate_switch())
    site.drop("merged.onnx", graphs.merged_decoder())
    site.drop("whole.onnx", graphs.rate_switch(is_alike=True))
    site.once("vad", "merged@default", "whole")

    slots = {f"{row['model']}@{row['profile']}" for row in site.status()["engines"]}
    assert slots == {
        *("vad@sr=16000", "vad@sr=other", "whole@default"),
        *("merged@use_cache_branch=false", "merged@use_cache_branch=true"),
    }
    cached = site.manifest("merged@use_cache_branch=true")
    assert [each["name"] for each in cached["inputs"]] == ["x", "past"]
    assert (site.root / "repository/merged__use_cache_branch_true/config.pbtxt").exists()
    # Only the other mode reads a past, so any will do.
    first = {"shapes": {"x": (1, 9, 4), "past": (1, 0, 4)}, "values": {"use_cache_branch": False}}
    assert Client(site.config).engine("merged", **first).profile == "use_cache_branch=false"

    def path(*arguments, expect=0):
        done = site.trtd("path", *arguments, expect=expect)
        return done.stderr if expect else done.stdout

    assert "vad@sr=16000/" in path("vad", "--value", "sr=16000", "--shape", "x=1x6")
    assert "vad@sr=other/" in path("vad@default", "--value", "sr=8000")
    assert "whole@default/" in path("whole", "--value", "sr=44100")
    assert "sr=16000 (" in path("vad", "--value", "sr=8000", "--shape", "x=1x6", expect=1)
    assert "--value sr=" in path("vad", "--shape", "x=1x6", expect=1)

    # Slots in use keep their names, whatever a new version could do, and with no history.
    (site.state / "history.sqlite").unlink()
    assert site.once() == 0
    site.drop("vad.onnx", graphs.rate_switch(scale=3.0))
    site.drop("whole.onnx", graphs.rate_switch())
    assert site.once(expect=1) == 3
    assert "give the model another name" in site.row("whole@default")["error"]
    assert len(site.status()["engines"]) == len(slots)

    site.configure(ON_CPU)  # So that the same slots get engines that run here.
    site.once("merged")
    session, values = Client(site.config).session("merged"), np.arange(8, dtype=np.float32)
    for flag in (False, True):
        given = {
            name: values.reshape(1, 2, 4) * n for n, name in enumerate(("x", "past", "encoded"))
        }
        given["use_cache_branch"] = np.array([flag])
        assert_same(session.run(given), whole(graphs.merged_decoder(), given))
        assert session.ran[0].profile == f"use_cache_branch={flag}".lower()


def test_build_writes_each_mode_and_does_not_try_the_whole_again(site):
    path = site.drop("vad.onnx", graphs.rate_switch())
    written = site.trtd("build", path, "-o", "out/").stdout.split()
    assert written == ["out/vad@sr=16000.engine", "out/vad@sr=other.engine"]

    for log in (logs := site.root / "home/trtd/state/logs").iterdir():
        log.unlink()
    site.trtd("build", path, "-o", "out")
    site.trtd("build", path, "--profile", "sr=other", "-o", "one.engine")
    assert not list(logs.iterdir())
    assert "fixed = { sr = 16000 }" in site.trtd("build", path, "--shapes=x:1x6", expect=1).stderr


def test_each_mode_is_checked_on_the_samples_that_have_its_value(site):
    (site.models / "samples").mkdir()
    wide, narrow = (np.ones((count, length), np.float32) for count, length in ((3, 6), (2, 3)))
    np.savez(site.models / "samples/wide.npz", x=wide, sr=16000)
    np.savez(site.models / "samples/narrow.npz", x=narrow, sr=[8000, 16000])
    site.drop("vad.toml", '[build]\nprecision = "fp16"\nverify.data = "samples"')
    site.drop("vad.onnx", graphs.rate_switch())
    site.once()

    wide, narrow = (" ".join(site.row(f"vad@sr={each}")["notes"]) for each in (16000, "other"))
    assert "does not run on 1 of the sample cases" in wide
    assert ("seeded" in wide + narrow, "does not run" in narrow) == (False, False)
