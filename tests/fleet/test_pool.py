"""The pool of builders, against a real Temporal server and a real SeaweedFS."""

import json
import signal
import time

import numpy as np
import obstore
import pytest

from tests.fleet.hosts import counts, notes
from tests.fleet.keys import Key
from tests.fleet.servers import Temporal
from tests.harness.models import scale_model, split_weights, unsupported_model
from tests.harness.site import PATIENCE, sha256
from tests.harness.valve import Valve
from tests.repair.graphs import graph
from tests.samples.forms import TOKENIZER, npz, text_model
from tests.standins.compiler import compile_plugin
from trtd.fleet.errors import Unusable
from trtd.fleet.pool.messages import VERSION, PoolBuildRequest

NEVER_HERE = "[workers]\nlocal_builds = false\n"
QUICK_GELU = "(float[1,8] x) => (float[1,8] {0}) {{ {0} = com.microsoft.QuickGelu(x) }}"


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    server = Temporal(tmp_path_factory.mktemp("temporal"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def pool(fleet, temporal, bucket):
    fleet.tables += f'[pool]\naddress = "{temporal.ready().address}"\n'


def reason_has(text):
    return {"reason": lambda reason: text in (reason or "")}


def is_with_a_builder(progress):
    return progress and progress["phase"].startswith("starting the builder on ")


def builds(*builders):
    return sum(len(builder.events("building")) for builder in builders)


def test_eight_hosts_and_two_builders_make_one_build(fleet):
    builders = [fleet.builder(), fleet.builder()]
    hosts = [fleet.host() for _ in range(8)]
    graph, weights = split_weights(scale_model(11), "data/weights")
    for host in hosts:
        host.drop("data/weights", weights)
        host.drop("a.onnx", graph)
    for host in hosts:
        host.launch("--once")
    for host in hosts:
        assert host.process.wait(2 * PATIENCE) == 0, host.describe()
        host.process = None

    assert builds(*builders) == 1
    assert builds(*hosts) == 0
    assert len({sha256(host.engine("a").read_bytes()) for host in hosts}) == 1
    assert counts(hosts[0]) == (0, 1)


def test_a_build_outlives_a_lost_builder_a_cancel_and_a_restart(fleet, tmp_path):
    stuck, spare = Valve(tmp_path / "stuck"), Valve(tmp_path / "spare")
    for valve in (stuck, spare):
        valve.hold()
    doomed = fleet.builder(stuck.target)
    leaver, stayer = (fleet.host('lost_after = "4s"\n' + NEVER_HERE).start() for _ in range(2))
    for host in (leaver, stayer):
        host.drop("a.onnx", scale_model(12))
        host.until("a", state="building", progress=is_with_a_builder)
    leaver.trtd("cancel", "a")
    began = time.monotonic()
    assert stayer.stop() == 0
    assert time.monotonic() - began < 5

    doomed.stop(signal.SIGKILL)
    survivor = fleet.builder(spare.target)
    stayer.start().eventually(spare.started)
    spare.release()

    stayer.until("a", state="ready")
    assert (builds(doomed), builds(survivor), counts(stayer)) == (1, 1, (0, 1))
    assert leaver.row("a")["state"] == "failed"

    stayer.trtd("rebuild", "a", "--wait")
    assert (builds(survivor), stayer.builds_started) == (2, 0)

    spare.hold()
    stayer.trtd("rebuild", "a")
    stayer.eventually(lambda: len(spare.started()) == 3)
    assert survivor.stop() == 0
    assert survivor.workers() == []


def test_a_bad_model_fails_once_and_a_builder_loads_no_plugin_of_a_hosts(fleet, bucket):
    builder = fleet.builder()
    first = fleet.host().start()
    second = fleet.host('[[overrides]]\nmatch = "plugged"\nbuild = { plugins = ["own.so"] }')
    compile_plugin(second.root / "own.so", 1, self_registering=True)

    first.drop("bad.onnx", unsupported_model())
    error = first.until("bad", state="failed")["error"]
    second.drop("bad.onnx", unsupported_model())
    second.drop("plugged.onnx", scale_model(13))
    second.start()

    assert "determinant" in error
    assert second.until("bad", state="failed")["error"] == error
    second.until("plugged", state="ready")
    assert (builds(builder), first.builds_started, second.builds_started) == (1, 0, 1)
    assert "needs the plugin" in notes(second)

    first.drop("a.onnx", scale_model(14))
    key = first.until("a", state="ready")["key"]
    obstore.delete(bucket, f"manifests/{key}.json")  # As an expiry rule would.
    second.drop("a.onnx", scale_model(14))
    second.until("a", state="ready")
    assert (builds(builder), second.builds_started) == (2, 1)


def test_a_host_takes_from_the_pool_only_what_a_trusted_builder_signed(fleet, tmp_path):
    ours, strangers, builder = fleet.key, Key(tmp_path / "strangers"), fleet.builder()
    for factor, keys, built_here in (
        (23, "", 1),
        (20, ours.trusted, 0),
        (21, strangers.trusted, 1),
    ):
        fleet.use_keys(keys)
        (host := fleet.host()).drop("a.onnx", scale_model(factor))
        assert host.once() == built_here
    assert builds(builder) == 2
    assert f"it is signed by {ours.public}" in str(host.stored_report()["notes"])


def test_a_builder_builds_anew_what_it_imported_unchecked_before_it_signs(fleet, site, tmp_path):
    site.drop("a.onnx", scale_model(22))
    site.once()
    site.trtd("export", "a", "-o", tmp_path / "unsigned")
    fleet.use_keys(f"{fleet.key.signs}allow_unsigned = true\n")
    (builder := fleet.builder()).trtd("import", tmp_path / "unsigned")
    (host := fleet.host()).drop("a.onnx", scale_model(22))
    assert (host.once(), builds(builder)) == (0, 1)


def test_a_host_stops_following_a_workflow_that_temporal_does_not_have(fleet, temporal):
    host = fleet.host(NEVER_HERE).start()
    host.drop("a.onnx", scale_model(19))
    host.until("a", **reason_has("waiting for a builder"))

    temporal.stop()  # It keeps its workflows in memory.
    temporal.ready()

    host.eventually(lambda: "no longer has its workflow" in host.log())


def test_a_host_builds_for_itself_without_a_builder_temporal_or_the_remote(
    fleet, bucket, temporal, seaweed
):
    host = fleet.host('fallback_after = "1s"', settle="1h").start()
    host.drop("a.onnx", scale_model(15))
    host.until("a", state="queued", **reason_has("settle"))
    assert obstore.list(bucket).collect() == []
    host.drop("a.onnx", scale_model(16))
    host.configure(fleet.tables + 'fallback_after = "1s"')
    host.restart().until("a", state="ready")
    assert "no builder took it within 1" in notes(host)

    host.configure(fleet.tables)
    host.trtd("reload")
    for factor, server, trouble in ((17, temporal, "The pool at"), (18, seaweed, "The remote s3")):
        server.stop()
        host.drop(f"m{factor}.onnx", scale_model(factor))
        host.until(f"m{factor}", state="ready")
        assert trouble in notes(host)
    assert counts(host) == (3, 0)


def drop_calibrated(host, data, length=8):
    """A model for each name in `data`, which gives its samples."""
    files = {"tokenizer.json": TOKENIZER, "s.txt": "the cat", "s/bad.npz": npz(y=[1])}
    for name, samples in data.items():
        files[f"{name}.toml"] = f'[build]\nprecision = "int8"\ncalibration.data = "{samples}"'
        files[f"{name}.onnx"] = text_model((1, length))
    for name, content in files.items():
        host.drop(name, content)


def holds_samples(bucket):
    return any(item["path"].endswith(sha256(b"the cat")) for item in obstore.list(bucket).collect())


def test_samples_travel_only_if_allowed_and_leave_the_remote_with_their_job(fleet, bucket):
    builder, host = fleet.builder(), fleet.host(NEVER_HERE).start()
    drop_calibrated(host, {"a": "s.txt", "b": "s"})
    host.until("a", reason=lambda reason: "pool.send_samples" in (reason or "") or builds(builder))
    assert obstore.list(bucket).collect() == []
    assert host.stop() == 0

    host.configure(f"{fleet.tables}send_samples = true\n{NEVER_HERE}")
    assert host.once(expect=None) == 0
    assert (host.row("a")["state"], builds(builder)) == ("ready", 2)
    assert '"s/bad.npz" in the calibration data has no array' in host.row("b")["error"]
    assert not holds_samples(bucket)
    assert obstore.list(bucket, "samples").collect() == []
    assert list((host.state / "jobs").iterdir()) == []


def test_a_builder_proves_a_repair_on_the_hosts_verify_if_samples_may_travel(fleet, bucket):
    builder = fleet.builder()
    host = fleet.host(f"send_samples = true\n{NEVER_HERE}")
    for name, key in (("a", "x"), ("b", "other")):
        host.drop(f"{name}.onnx", graph(QUICK_GELU.format(name)).model.SerializeToString())
        host.drop(f"{name}.toml", f'[build]\nverify = {{ data = "{name}.npz", min_cosine = 0.5 }}')
        host.drop(f"{name}.npz", npz(**{key: np.ones((1, 8), np.float32)}))

    host.once(expect=None)

    assert (host.row("a")["state"], builds(builder)) == ("ready", 2)
    assert 'no array for input "x"' in host.row("b")["error"]
    assert obstore.list(bucket, "samples").collect() == []


def test_a_host_that_kept_its_verify_to_itself_builds_what_the_pool_could_not_prove(fleet):
    builder, host = fleet.builder(), fleet.host("[build]\nverify.min_cosine = 0.5")
    loses_digits = graph(
        """(float[4,8] x) => (float[4,8] y) { d = Cast<to=11>(x)  m = Mul(d, small)  a = Add(m, one)
        s = Sub(a, one)  u = Div(s, small)  f = Cast<to=1>(u)  y = com.microsoft.QuickGelu(f) }""",
        small=np.float64(1e-7),
        one=np.float64(1),
    )
    host.drop("a.onnx", loses_digits.model.SerializeToString())

    host.once()

    assert "differs from the original" in builder.events("failed")[0]["error"]
    assert counts(host) == (1, 0)


def test_a_builder_refuses_a_request_of_another_version():
    for sent in ({"key": "k"}, {"version": VERSION + 1, "request": {}}):
        with pytest.raises(Unusable, match="Give hosts and builders the same"):
            PoolBuildRequest.decode(json.dumps(sent))


def test_samples_leave_the_remote_after_a_cancel_a_stop_and_a_kill(fleet, bucket):
    def until_sent():
        host.until("a", **reason_has("waiting for a builder"))
        assert holds_samples(bucket)

    host = fleet.host(f"send_samples = true\n{NEVER_HERE}").start()
    drop_calibrated(host, {"a": "s.txt"}, length=9)
    until_sent()
    host.trtd("cancel", "a")
    host.eventually(lambda: not holds_samples(bucket))

    host.trtd("rebuild", "a")
    until_sent()
    assert (host.stop(), holds_samples(bucket)) == (0, False)

    drop_calibrated(host.start(), {"a": "s.txt"}, length=10)
    until_sent()
    host.stop(signal.SIGKILL)
    (host.models / "a.onnx").unlink()
    host.start().eventually(lambda: not holds_samples(bucket))
