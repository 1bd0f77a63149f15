"""A worker that dies has answered nothing."""

from tests.harness.models import sequence_model
from tests.limits.graphs import parsed
from tests.precision.graphs import dense_model
from tests.shapes.graphs import encoder

TOO_LONG = "[profiles.default]\nbatch = [1, 1, 2]\ndims.sequence = [1, 128, 1024]"


def test_a_crashed_proof_is_retried_and_then_fails_until_a_rebuild(site, crash):
    left = crash("choose_shapes")
    site.drop("long.toml", TOO_LONG)
    site.drop("long.onnx", encoder(512))
    row = site.start().until("long", state=lambda state: state in ("ready", "failed"))
    assert (row["state"], row["path"], left()) == ("failed", None, 0)
    assert "may be at most 512" in row["error"]

    left = crash("choose_shapes", times=3)
    site.drop("chosen.onnx", sequence_model())
    assert "It failed 3 times" in site.until("chosen", state="failed")["error"]
    assert left() == 0
    site.restart().until("chosen", state="failed")
    site.trtd("rebuild", "chosen")
    site.until("chosen", state="ready")


def test_inspect_retries_a_crash_and_then_fails(site, crash):
    model = site.drop("a.onnx", sequence_model())
    crash("choose_shapes", times=2)
    assert "[profiles.default]" in site.trtd("inspect", model).stdout
    crash("choose_shapes", times=3)
    assert "crashed" in site.trtd("inspect", model, expect=1).stderr


def test_a_crashed_repair_is_retried(site, crash):
    left = crash("repair")
    site.drop("a.onnx", parsed("g (float[2, 2] x) => (float y) { y = Det(x) }"))
    site.once()
    assert (len(site.manifest("a")["repairs"]) > 0, left()) == (True, 0)


def test_a_crashed_search_is_not_stored_as_the_gates_verdict(site, crash):
    left = crash("search_graph")
    site.drop(
        "a.toml", '[build]\nprecision = "int8"\nweights_only = true\nverify.min_agreement = 1'
    )
    site.drop("a.onnx", dense_model())
    site.once(expect=1)
    assert ("would have to stay in fp32" in site.row("a")["error"], left()) == (True, 0)
