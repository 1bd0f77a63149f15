"""A new version that changes a model's inputs or outputs."""

import json
import shutil

import msgspec
import numpy as np
import pytest
from onnx import helper

from tests.harness.models import model_of, scale_model, tensor
from tests.operating.steps import publish, serves
from trtd.client import Client, NoEngine
from trtd.controller.interface import changes
from trtd.store.manifest import Manifest

HOLD = '[build]\non_interface_change = "hold"\n'
PUBLISH = '[build]\non_interface_change = "publish"\n'
RENAMED = 'input "x" is now called "pixels"'


def renamed(factor=2, name="pixels"):
    model = scale_model(factor)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    return model


def manifest(inputs, outputs="y:float32:-1,4"):
    def bindings(text):
        parts = (each.split(":") for each in text.split())
        return [{"name": n, "dtype": d, "shape": s.split(",")} for n, d, s in parts]

    recipe = {"format": 1, "model": "", "backend": "", "library": ""}
    fields = {"key": "", "kind": "", "main": "", "built_at": "", "build_seconds": 0}
    fields |= {"recipe": recipe, "inputs": bindings(inputs), "outputs": bindings(outputs)}
    return msgspec.convert(fields, Manifest, strict=False)


@pytest.mark.parametrize(
    ("new", "said"),
    [
        (["a:float32:-1,4 b:int64:2"], []),
        (["b:int64:2 a:float32:-1,4"], ['its inputs are now in the order "b", "a", not "a", "b"']),
        (["c:float32:-1,4 b:int64:2"], ['input "a" is now called "c"']),
        (["a:float16:-1,4 b:int64:2"], ['input "a" is now float16, not float32']),
        (["a:float32:-1,8 b:int64:2"], ['input "a" now has shape [?, 8], not [?, 4]']),
        (["a:float32:1,4 b:int64:2"], ['input "a" now has shape [1, 4], not [?, 4]']),
        (["a:float32:-1,4 b:int64:2,1"], ['input "b" now has shape [2, 1], not [2]']),
        (["a:float32:-1,4"], ['input "b" is gone']),
        (["c:int8:1"], ['input "a" is gone', 'input "b" is gone', 'input "c" is new']),
        (["a:float32:-1,4 b:int64:2", "y:float32:-1,4 z:bool:1"], ['output "z" is new']),
        (
            ["a:float32:-1,4 b:int64:2", "z:int32:-1,4"],
            ['output "y" is now called "z"', 'output "z" is now int32, not float32'],
        ),
    ],
)
def test_each_change_is_named(new, said):
    assert list(changes(manifest("a:float32:-1,4 b:int64:2"), manifest(*new))) == said


def test_a_change_that_may_be_published_is_reported_until_the_next_version(site):
    site.configure(PUBLISH)
    publish(site.start(), 1, renamed())
    assert [event["changes"] for event in site.events("interface changed")] == [[RENAMED]]

    site.restart().wait()
    assert RENAMED in site.trtd("status", "--check").stdout
    assert (site.row("a")["interface_changes"], "held" in site.row("a")) == ([RENAMED], False)
    publish(site, renamed(3))
    assert ("interface_changes" in site.row("a"), "pixels" in str(site.row("a"))) == (False, False)


def test_a_renamed_input_is_held_by_default_until_it_is_accepted(site):
    publish(site.start(), 1, 2)

    site.drop("a.onnx", renamed())
    assert RENAMED in site.wait(expect=1).stderr
    assert [event["changes"] for event in site.events("held")] == [[RENAMED]]
    row = site.restart().until("a", held=True)
    assert (row["state"], row["serving"]) == ("waiting", "stale")
    assert "trtd accept a" in site.trtd("status", "--check", expect=1).stdout
    site.trtd("path", "a", expect=1)
    assert site.trtd("path", "a", "--usable").stdout == f"{site.engine('a')}\n"
    assert serves(site, "a", scale_model(2))

    assert RENAMED in site.trtd("accept", "a").stderr
    assert (serves(site, "a", renamed()), site.builds_started) == (True, 0)
    assert "Nothing is held" in site.trtd("accept", "a").stderr

    site.drop("a.onnx", scale_model(2, ("batch", 32)))
    site.until("a", held=True)
    site.drop("a.onnx", renamed())
    site.until("a", state="ready")
    site.trtd("rollback", "a")
    assert serves(site, "a", scale_model(2))


def test_a_sidecar_holds_every_profile_with_no_daemon(site):
    profiles = "[profiles.default]\nbatch = 1\n"
    site.drop("a.toml", HOLD + profiles)
    site.drop("a.onnx", scale_model())
    site.once()
    site.drop("a.toml", HOLD + profiles + "[profiles.added]\nbatch = 2")
    site.drop("a.onnx", renamed())

    assert RENAMED in site.trtd("run", "--once", expect=1).stderr
    assert site.trtd("run", "--once", "--dry-run", expect=1).stdout.count("hold  ") == 2
    assert (serves(site, "a", scale_model()), site.link("a@added").exists()) == (True, False)

    site.drop("a.onnx", later := renamed(name="image"))  # Nobody has seen this one held.
    assert '"image"' in site.trtd("accept", "a", expect=1).stderr
    assert serves(site, "a", scale_model())
    site.trtd("accept", "a")
    assert all(serves(site, slot, later) for slot in ("a", "a@added"))
    site.trtd("status", "--check")


def test_a_learned_profile_that_the_new_version_does_not_fit_stays_while_it_is_held(site):
    site.drop("a.toml", HOLD + "on_demand = true\n[profiles.default]")
    site.drop("a.onnx", scale_model())
    site.start().wait()
    client = Client(site.config)
    engine = client.engine("a", shapes={"x": (4, 64)}, wait=90)
    slot = f"a@{engine.profile}"

    site.drop("a.onnx", renamed())
    assert site.until(slot, held=True)["interface_changes"] == [RENAMED]
    site.trtd("gc")
    assert client.engine("a", shapes={"x": (4, 64)}).path == engine.path
    with pytest.raises(NoEngine, match="trtd accept a"):
        client.engine("a", shapes={"pixels": (4, 64)})

    site.trtd("accept", "a")
    assert client.engine("a", shapes={"pixels": (4, 64)}, wait=90).path != engine.path
    site.eventually(lambda: not site.link(slot).exists())


def test_a_change_of_io_precision_is_held_with_a_profile_that_it_adds(site):
    small, large = "[profiles.small]\nbatch = 1\n", "[profiles.large]\nbatch = 8\n"
    site.drop("a.toml", HOLD + small)
    site.drop("a.onnx", scale_model())
    site.once()
    site.drop("a.toml", f'{HOLD}io_precision = "fp16"\n{small}{large}')
    site.once(expect=1)
    assert [row.get("held") for row in site.stored_report()["engines"]] == [True, True]
    assert site.manifest("a@small")["inputs"][0]["dtype"] == "float32"
    site.trtd("accept", "a")
    assert {site.manifest(s)["inputs"][0]["dtype"] for s in ("a@small", "a@large")} == {"float16"}


def test_swapped_outputs_are_held_and_a_sidecar_cannot_undo_the_operators_hold(site):
    def two_outputs(*order):
        nodes = [helper.make_node(op, ["x"], [op.lower()]) for op in ("Relu", "Tanh")]
        return model_of(nodes, [tensor("x", [1, 4])], [tensor(name, [1, 4]) for name in order])

    site.configure(HOLD)
    publish(site.start(), two_outputs("relu", "tanh"))
    site.drop("a.toml", PUBLISH)
    site.drop("a.onnx", two_outputs("tanh", "relu"))

    assert 'order "tanh", "relu", not "relu", "tanh"' in " ".join(
        site.wait(expect=1).stderr.split()
    )
    assert "on_interface_change has no effect" in str(site.row("a")["notes"])
    assert serves(site, "a", two_outputs("relu", "tanh"))


def test_a_chosen_range_that_shrinks_is_held_and_a_written_one_is_not(site):
    def detector(factor):
        shape = ["batch", 3, "height", "width"]
        node = helper.make_node("Conv", ["pixel_values", "w"], ["y"])
        weights = {"w": np.full((3, 3, 1, 1), factor, np.float32)}
        return model_of([node], [tensor("pixel_values", shape)], [tensor("y", shape)], weights)

    def heights(slot):
        served = site.manifest(slot)["recipe"]["shapes"]["pixel_values"]
        return served["min"][2], served["max"][2]

    site.configure(HOLD)
    publish(site.start(), detector(1), detector(2))  # Retraining keeps the range.
    wide = heights("a")
    site.drop("preprocessor_config.json", json.dumps({"size": {"height": 224, "width": 224}}))
    assert "no longer covers" in " ".join(site.wait(expect=1).stderr.split())
    assert (site.row("a")["held_for"], heights("a")) == (["range"], wide)

    site.drop("a.toml", "[build]\nauto_shapes = true\n[profiles.main]\nbatch = 1")
    site.until("a@main", held_for=["range"])
    site.drop("a.toml", "[profiles.default]\nbatch = 1\ndims = { height = 64, width = 64 }")
    site.wait()
    assert heights("a") == (64, 64)


def test_renaming_the_profile_of_a_held_model_keeps_the_hold_and_the_old_slot(site):
    site.configure(HOLD, retire_after="0s")
    publish(site.start(), 1)
    site.drop("a.onnx", renamed())
    site.until("a", held=True)

    site.drop("a.toml", "[profiles.main]\nbatch = 4")
    site.until("a@main", held=True)
    site.trtd("gc")
    assert (serves(site, "a", scale_model(1)), site.link("a@main").exists()) == (True, False)
    site.restart().wait("a", "--usable")
    site.until("a@main", held=True)
    assert site.trtd("path", "a", "--usable").stdout == f"{site.engine('a')}\n"
    assert Client(site.config).engine("a").profile == "default"

    site.trtd("accept", "a")
    assert serves(site, "a@main", renamed())
    site.eventually(lambda: not site.link("a").exists())


def test_a_held_model_keeps_its_slot_when_it_is_left_to_requests(site):
    site.configure(retire_after="0s")
    site.drop("a.toml", "[profiles.p]\nbatch = 1")
    site.drop("a.onnx", scale_model(1))
    site.start().wait()
    site.drop("a.onnx", renamed())
    site.until("a@p", held=True)

    site.drop("a.toml", "[build]\non_demand = true\nauto_shapes = false\n[profiles.default]")
    site.wait(expect=1)
    assert site.row("a@p")["held"]
    site.drop("a.onnx", scale_model(3))  # It has the old interface, but nothing has tried it.
    site.until("a@p", reason=lambda why: "stays until another" in (why or ""))
    site.trtd("gc")
    assert serves(site, "a@p", scale_model(1))
    site.drop("a.onnx", scale_model(1))
    site.eventually(lambda: not site.link("a@p").exists())


def test_a_renamed_input_is_held_when_the_served_engine_and_its_source_are_lost(site):
    site.drop("a.onnx", scale_model())
    site.once()
    entry = site.entry("a")
    for source in site.engines.glob(".store/sources/*.model"):
        shutil.rmtree(source)
    site.drop("a.onnx", renamed())

    site.engine("a").write_bytes(b"cut short")
    assert RENAMED in site.trtd("run", "--once", expect=1).stderr
    shutil.rmtree(entry)  # Only the record of its versions is left.
    assert RENAMED in site.trtd("run", "--once", expect=1).stderr
    site.trtd("accept", "a")
    assert serves(site, "a", renamed())
