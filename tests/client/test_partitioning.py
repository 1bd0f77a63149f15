"""Partitioned models, through the daemon and a session."""

import json

import numpy as np
import onnx
import pytest

from tests.client.targets import ON_CPU, PATIENCE, assert_same, whole
from tests.harness.models import unsupported_model
from tests.partition.graphs import nonzero_input, nonzero_model, piper, piper_inputs
from trtd.client import Client

CUT = "[build]\npartition = true\n"
TRACED = CUT + 'verify = { data = "samples.npz" }\n'
FEW, MANY = nonzero_input(2), nonzero_input(60)


def piece_links(site, target="default"):
    return sorted((site.engines / target).glob(".pieces/*/*@*"))


def engines_in(session):
    return [engine and engine.path for engine in session.ran]


@pytest.fixture
def nonzero(site):
    """Dropped with a sidecar that traces it on an input with few rows."""
    np.savez(site.models / "samples.npz", **FEW)
    site.drop("a.toml", TRACED)
    site.drop("a.onnx", model := nonzero_model())
    return model


def test_a_piece_gets_an_engine_for_each_range_that_reaches_it(site, client, nonzero):
    site.start().wait()
    session = client.session("a")
    assert_same(session.run(FEW), whole(nonzero, FEW))
    before, cut, traced = engines_in(session)
    assert (bool(before), cut, bool(traced), site.builds_started) == (True, None, True, 3)

    site.trtd("pause")
    assert_same(session.run(MANY), whole(nonzero, MANY))
    assert engines_in(session) == [before, None, None]

    def runs_on_an_engine():
        assert_same(session.run(MANY), whole(nonzero, MANY))
        return session.ran[2]

    site.trtd("resume")
    learned = site.eventually(runs_on_an_engine).path
    assert engines_in(session) == [before, None, learned]
    assert_same(session.run(FEW), whole(nonzero, FEW))
    assert engines_in(session) == [before, None, traced]
    entries = {link.resolve() for link in piece_links(site)}
    assert entries == {before.parent, traced.parent, learned.parent}
    assert (len(entries), site.builds_started) == (3, 4)
    assert [row["model"] for row in site.status()["engines"]] == ["a"]

    # New weights after the cut: a new cut, and both of that piece's ranges, but nothing before it.
    site.drop("a.onnx", updated := nonzero_model(after=7))
    site.wait()
    assert_same(session.run(MANY), whole(updated, MANY))
    assert session.ran[0].path == before
    assert session.ran[2].path not in (learned, traced)
    assert site.builds_started == 4 + 3
    site.eventually(lambda: len(piece_links(site)) == 3)

    site.trtd("rollback", "a")
    site.eventually(lambda: session.run(MANY) and engines_in(session)[2] == learned)
    assert site.builds_started == 7


def test_piece_engines_count_as_published_until_their_model_goes(site, nonzero):
    hook = json.dumps(["sh", "-c", "echo $TRTD_MODEL >> published"])
    site.configure(f"[hooks]\non_publish = {hook}")
    site.drop("other.onnx", b"not a model")
    assert site.once("a") == 3
    site.configure('[store]\nmax_size = "1B"\ngrace = "0s"')
    assert site.once("a") == 0
    assert [(link / "model.engine").exists() for link in piece_links(site)] == [True, True]
    assert (site.root / "published").read_text() == "a\n"

    site.start().trtd("pause")
    listing = site.entry("a") / "pieces.json"
    listing.write_bytes(listing.read_bytes()[:-1] + b"?")
    site.restart().until("a", state="queued")
    site.trtd("gc")
    site.trtd("resume")
    site.wait("a")
    assert site.builds_started == 1, "a new cut, whose pieces have their engines already"

    site.trtd("pause")
    for command in (["rebuild", "a"], ["cancel", "a"], ["wait", "a"], ["resume"]):
        site.trtd(*command)
    site.trtd("rebuild", "a", "--wait")
    assert site.builds_started == 1 + 3

    (site.models / "a.onnx").unlink()
    site.trtd("gc", "--retire")
    site.eventually(lambda: not list(site.engines.glob(".store/entries/*")))
    assert not (site.engines / "default/.pieces").exists()


def test_a_piece_that_fails_stays_on_onnx_runtime_and_cpu_nodes_are_cut_out(site, client, nonzero):
    strict = """precision = "int4"
        precision_search = false
        verify = { min_cosine = 0.9999999999 }
        keep_fp32 = ["embed", "split", "pool"]
        cpu_nodes = ["head", "Tanh"]"""
    site.drop("a.toml", CUT + strict)
    site.once()
    session = client.session("a")

    assert_same(session.run(FEW), whole(nonzero, FEW))
    assert session.ran[0]
    assert not any(session.ran[1:])
    assert any("left on ONNX Runtime: piece-" in note for note in site.row("a")["notes"])
    on_cpu = (p["files"][0] for p in site.manifest("a")["pieces"] if p["runs_on"] != "engine")
    nodes = {node.name for f in on_cpu for node in onnx.load(site.entry("a") / f).graph.node}
    assert {"find", "head", "squash"} <= nodes


def test_an_operator_that_tensorrt_lacks_suggests_partitioning_which_cures_it(site):
    model = unsupported_model()  # With a product before it, or no engine would be worth having.
    model.graph.node[0].input[0] = "h"
    model.graph.node.insert(0, onnx.helper.make_node("MatMul", ["x", "w"], ["h"]))
    unit = np.eye(40, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(2 * unit, "w"))
    site.drop("a.onnx", model)
    site.start()
    assert "partition = true" in site.until("a", state="failed")["error"]

    site.drop("a.toml", CUT)
    site.wait()

    outputs = Client(site.config).session("a").run({"x": unit})
    assert outputs["y"] == 2**40
    assert "do not fit in one file" in site.trtd("build", site.models / "a.onnx", expect=1).stderr


def test_piper_gets_real_engines_for_most_of_its_weights_and_its_pieces_match_it(site):
    site.configure('[targets.rtx]\nbackend = "tensorrt-rtx"\n' + ON_CPU.replace("default", "cpu"))
    sample = piper_inputs(16)
    np.savez(site.models / "samples.npz", **sample | {"scales": sample["scales"][np.newaxis]})
    profile = "[profiles.default]\nbatch = 1\ndims = { phonemes = [1, 16, 48] }\n"
    site.drop("piper.toml", TRACED + profile)
    site.drop("piper.onnx", piper())
    site.once()

    manifest = site.manifest("piper", "rtx")
    plans = [link / "model.engine" for link in piece_links(site, "rtx")]
    on_engines = [piece for piece in manifest["pieces"] if piece["runs_on"] == "engine"]
    assert manifest["kind"] == "partitioned"
    assert [plan.read_bytes()[:4] for plan in plans] == [b"vtrt"] * len(on_engines)
    assert sum(piece["weight_share"] for piece in on_engines) >= 0.9
    explained = site.trtd("explain", "piper", "--target", "rtx").stdout
    assert all(f"{p['weight_share']:.1%}  {p['why']}" in explained for p in manifest["pieces"])

    session, untraced = Client(site.config).session("piper", target="cpu"), piper_inputs(19)
    assert_same(session.run(untraced), whole(piper(), untraced), tolerance=1e-3)
    assert sum(map(bool, session.ran)) == len(piece_links(site, "cpu")) > 0


def test_a_piece_s_miss_never_displaces_the_profile_of_its_own_model(site, client, nonzero):
    limits = "on_demand = true\non_demand_profiles = 1\n[profiles.default]"
    site.drop("a.toml", TRACED + limits)
    site.start()
    entry = client.engine("a", shapes={"x": (1, 64)}, wait=PATIENCE)

    assert_same(client.session("a").run(MANY), whole(nonzero, MANY))

    assert not site.row(f"a@{entry.profile}")["retiring"]
