"""The shared cache, against a real SeaweedFS."""

import contextlib
import json
import shutil
import signal
import sys
import time
from datetime import datetime

import obstore

from tests.fleet.hosts import counts, notes, without_signature
from tests.fleet.servers import KEY_ID, SECRET, trickling
from tests.harness.downloads import MINILM_SIDECAR, minilm
from tests.harness.models import scale_model
from tests.harness.site import sha256
from tests.standins.installed import OLD_RTX, install_rtx


def stored(bucket, name):
    return bytes(obstore.get(bucket, name).bytes())


def test_a_second_host_gets_minilm_with_no_build_unless_its_library_differs(
    fleet, bucket, tmp_path
):
    install_rtx(old := tmp_path / "old", OLD_RTX)
    first, second = fleet.host(), fleet.host()
    other = fleet.host(f'mode = "read-only"\n[targets.default]\npython = "{old}/bin/python"')
    for host in (first, second):
        host.drop("minilm.toml", MINILM_SIDECAR)
        host.drop("minilm.onnx", minilm())
    for host in (first, second, other):
        host.drop("a.onnx", scale_model())
        host.trtd("run", "--once")

    assert [counts(host) for host in (first, second, other)] == [(2, 0), (0, 2), (1, 0)]
    assert second.manifest("minilm") == first.manifest("minilm")
    assert sha256(second.engine("minilm").read_bytes()) == sha256(
        first.engine("minilm").read_bytes()
    )
    assert other.manifest("a")["recipe"]["library"] == OLD_RTX
    manifests = {item["path"] for item in obstore.list(bucket, "manifests").collect()}
    assert manifests == {f"manifests/{first.manifest(m)['key']}.json" for m in ("a", "minilm")}


def test_bad_entries_are_never_published_and_are_mended_and_a_rebuild_goes_past(fleet, bucket):
    first, second = fleet.host(), fleet.host()
    names = ("damaged", "misfiled", "hollow", "good")
    for factor, name in enumerate(names):
        for host in (first, second):
            host.drop(f"{name}.onnx", scale_model(factor + 2))
    first.trtd("run", "--once")
    made = {name: first.manifest(name) for name in names}
    place = {name: f"manifests/{made[name]['key']}.json" for name in names}
    blob = f"files/{made['damaged']['files']['model.engine']['sha256']}"
    whole = stored(bucket, blob)
    obstore.put(bucket, blob, whole[:-1] + bytes([whole[-1] ^ 1]))
    obstore.put(bucket, place["misfiled"], stored(bucket, place["good"]))
    # True to its digest, so only the checks of a build can tell that it is no engine.
    obstore.put(bucket, f"files/{sha256(b'junk')}", b"junk")
    files = {"model.engine": {"size": 4, "sha256": sha256(b"junk")}}
    hollow = fleet.key.sign(made["hollow"] | {"files": files})
    obstore.put(bucket, place["hollow"], json.dumps(hollow).encode())

    second.start().eventually(lambda: len(second.events("uploaded")) == 3)

    assert counts(second) == (3, 1)
    refusals = " ".join(event["error"] for event in second.events("trouble in the fleet"))
    assert "damaged.onnx was not used: model.engine does not match its digest" in refusals
    assert "misfiled.onnx was not used: its manifest does not match its key" in refusals
    assert "does not start like a TensorRT-RTX plan" in refusals
    for name in names:
        manifest = without_signature(stored(bucket, place[name]))
        engine = stored(bucket, f"files/{manifest['files']['model.engine']['sha256']}")
        assert (manifest, engine) == (second.manifest(name), second.engine(name).read_bytes())
    assert notes(second) == ""

    second.trtd("rebuild", "good", "--wait")
    assert counts(second) == (4, 1)
    second.eventually(
        lambda: without_signature(stored(bucket, place["good"])) == second.manifest("good")
    )


def delay_of_build(host):
    """The seconds from a daemon's first look at its models to its first build."""
    audited, building = (host.events(name)[0]["time"] for name in ("audited", "building"))
    return (datetime.fromisoformat(building) - datetime.fromisoformat(audited)).total_seconds()


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_slow_or_silent_remote_costs_a_build_under_ten_seconds_and_no_upload(
    fleet, bucket, seaweed
):
    slowed, ignored = fleet.host(), fleet.host()
    slowed.drop("a.onnx", scale_model(2))
    ignored.drop("a.onnx", scale_model(3))
    slowed.trtd("run", "--once")
    with trickling(fleet.key.sign(slowed.manifest("a"))) as endpoint, frozen(seaweed):
        shutil.rmtree(slowed.engines)
        remote = f'[remote]\nurl = "s3://x"\nendpoint = "{endpoint}"\nmode = "read-only"\n'
        slowed.configure(remote + fleet.key.trusted)
        slowed.start()
        key = ignored.start().until("a", state="ready")["key"]
        ignored.eventually(lambda: "1 engine will be uploaded" in notes(ignored))
        assert "no answer in time" in notes(ignored)
        began = time.monotonic()
        assert ignored.stop() == 0  # With the upload's request still unanswered.
        assert time.monotonic() - began < 5

        slowed.until("a", state="ready")
        assert "is slow" in notes(slowed)
        slowed.eventually(slowed.has_no_job_files)
    assert max(map(delay_of_build, (slowed, ignored))) < 10

    ignored.trtd("run", "--once")
    assert without_signature(stored(bucket, f"manifests/{key}.json")) == ignored.manifest("a")


def test_a_wrong_remote_shows_in_status_and_credentials_go_nowhere(fleet, bucket, tmp_path):
    seen, python = tmp_path / "environments", tmp_path / "python"
    python.write_text(f'#!/bin/sh\nenv >> {seen}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    refused = fleet.host(
        f'[targets.default]\npython = "{python}"\n'
        f'[hooks]\non_publish = ["sh", "-c", "echo hook >> {seen}; env >> {seen}"]'
    )
    refused.env["AWS_SECRET_ACCESS_KEY"] = f"{SECRET}-mistyped"
    fleet.tables = fleet.tables.replace("s3://engines", "s3://missing") + 'mode = "read-only"'
    astray = fleet.host()
    for host in (refused, astray):
        host.drop("a.onnx", scale_model())
        assert host.once() == 1

    assert "403 Forbidden" in notes(refused)
    assert "NoSuchBucket" in notes(astray)
    assert "hook\n" in (environments := seen.read_text())
    assert KEY_ID not in environments
    assert SECRET not in environments
