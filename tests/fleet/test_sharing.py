"""What is shared and what is taken, through a file:// remote and the stand-in for a GPU."""

import json
import sys

import pytest

from tests.fleet.hosts import counts, notes, without_signature
from tests.harness.models import scale_model
from tests.standins.host import Host, compile_driver
from tests.standins.interpreter import Interpreter


@pytest.fixture(scope="module")
def driver_libraries(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu_host(fleet, shared, driver_libraries):
    def gpu_host():
        site = fleet.host()
        machine = Host(site.root / "machine", driver_libraries)
        interpreter = Interpreter(site.root / "env")
        site.env = {k: v for k, v in site.env.items() if "CUDA_" not in k} | machine.env
        site.configure(fleet.tables + interpreter.target())
        site.drop("a.onnx", scale_model())
        return site, machine, interpreter

    return gpu_host


def builds_of_a_run(host, expect=0):
    host.trtd("run", "--once", expect=expect)
    return counts(host)[0]


def test_a_shared_engine_is_loaded_gated_and_built_once_more_for_a_new_driver(gpu_host):
    (first, one, _), (second, two, interpreter) = gpu_host(), gpu_host()
    assert (builds_of_a_run(first), builds_of_a_run(second)) == (1, 0)
    assert len(interpreter.calls("load")) == 3  # To take it in, to run its bounds, to compare it.

    for machine in (one, two):
        machine.set(driver="580.65.06")

    assert (builds_of_a_run(second), builds_of_a_run(first)) == (1, 0)
    assert first.manifest("a")["built_with"]["driver"] == "580.65.06"

    third, _, faulty = gpu_host()
    faulty.misbehave(wrong_outputs=True)
    assert builds_of_a_run(third, expect=1) == 0
    assert "cosine" in third.row("a")["error"]
    assert not third.link("a").exists()


def test_a_starved_build_is_not_shared(gpu_host, shared):
    first, _, starving = gpu_host()
    starving.misbehave(skip_tactics=True)
    first.trtd("run", "--once")
    assert list(shared.iterdir()) == []
    assert "not fit to share" in first.trtd("export", "a", "-o", "a.tar", expect=1).stderr


def test_a_damaged_engine_is_fetched_again_unless_another_driver_built_it(fleet, shared):
    def damage_and_mend(builds_and_hits):
        host.engine("a").write_bytes(b"")
        host.trtd("run", "--once", "--timeout", "60s")
        assert counts(host) == builds_and_hits

    host = fleet.host()
    host.drop("a.onnx", scale_model())
    host.trtd("run", "--once")
    damage_and_mend((0, 1))

    (manifest,) = (shared / "manifests").iterdir()
    manifest.write_text(
        json.dumps(fleet.key.sign(host.manifest("a") | {"built_with": {"driver": "570"}}))
    )
    damage_and_mend((1, 0))


def test_a_manifest_that_no_digest_would_fault_is_refused_and_replaced(fleet, shared):
    first = fleet.host()
    first.drop("a.onnx", scale_model())
    first.trtd("run", "--once")
    (path,), good = (shared / "manifests").iterdir(), first.manifest("a")
    wider = [good["inputs"][0] | {"range": good["inputs"][0]["range"] | {"max": [9, 64]}}]
    piece = {"files": ["p"], "inputs": [], "outputs": [], "runs_on": "engine", "why": ""}
    pieces = [piece | {"weight_bytes": 0, "weight_share": 0}]

    for damage, words in (({"inputs": wider}, "ranges"), ({"pieces": pieces}, "partitioned")):
        path.write_text(json.dumps(fleet.key.sign(good | damage)))
        host = fleet.host()
        host.drop("a.onnx", scale_model())
        assert words in host.trtd("run", "--once").stderr
        assert counts(host) == (1, 0)
        assert without_signature(path.read_text()) == host.manifest("a")


def test_only_a_rebuild_replaces_a_sound_entry_whatever_the_clocks_say(fleet, shared):
    def reload(tables):
        host.configure(tables)
        host.trtd("reload")

    host = fleet.host('mode = "read-only"').start()
    host.drop("a.onnx", scale_model())
    key = host.until("a", state="ready")["key"]
    (path := shared / f"manifests/{key}.json").parent.mkdir()
    theirs = json.dumps(fleet.key.sign(host.manifest("a") | {"built_at": "2001-01-01T00:00:00Z"}))
    path.write_text(theirs)

    reload(fleet.tables)
    host.eventually(lambda: list(host.entry("a").parent.glob("*.remote-*")))  # Its receipt.
    assert path.read_text() == theirs

    reload(fleet.tables + 'mode = "read-only"')
    host.trtd("rebuild", "a", "--wait")
    assert host.stop() == 0
    host.configure(fleet.tables)
    later = host.manifest("a") | {"built_at": "2999-01-01T00:00:00Z"}
    path.write_text(json.dumps(fleet.key.sign(later)))
    host.trtd("run", "--once")
    assert without_signature(path.read_text()) == host.manifest("a")


def test_nothing_is_uploaded_before_the_model_settles(fleet, shared):
    host = fleet.host(settle="1h").start()
    host.drop("a.onnx", scale_model())
    host.until("a", reason=lambda reason: "settle" in (reason or ""))
    assert host.stop() == 0
    assert counts(host) == (1, 0)
    assert list(shared.iterdir()) == []


def test_build_shares_and_a_host_that_may_not_build_waits_for_that(fleet, shared):
    maker, waiter = fleet.host(), fleet.host("[workers]\nlocal_builds = false").start()
    waiter.drop("a.onnx", scale_model())
    waiter.until("a", reason=lambda reason: "workers.local_builds is false" in (reason or ""))

    maker.trtd("build", maker.drop("a.onnx", scale_model()), "--config", maker.config)

    waiter.until("a", state="ready")
    assert counts(waiter) == (0, 1)
    assert waiter.engine("a").read_bytes() == (maker.root / "a.engine").read_bytes()
    (manifest,) = (shared / "manifests").iterdir()
    assert without_signature(manifest.read_text()) == waiter.manifest("a")
    assert notes(waiter) == ""


def test_only_a_host_with_a_remote_needs_the_extra(site, tmp_path):
    hide = "import sys, runpy; sys.modules.update(obstore=None, temporalio=None); del sys.argv[0]"
    bare = [sys.executable, "-c", f"{hide}; runpy.run_path(sys.argv[0], run_name='__main__')"]
    site.drop("a.onnx", scale_model())
    site.trtd("run", "--once", prefix=bare)
    site.trtd("export", "a", "-o", "a.tar", prefix=bare)
    assert site.trtd("import", "a.tar", prefix=bare).stdout.startswith("present")

    site.configure(f'[remote]\nurl = "file://{tmp_path}"')
    assert "pip install 'trtd[fleet]'" in site.trtd("run", prefix=bare, expect=2).stderr
