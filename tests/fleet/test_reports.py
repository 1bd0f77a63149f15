"""Hosts' reports, and `status --fleet`."""

import json
import os
import subprocess
import sys
import time

import msgspec
import obstore

from tests.fleet.hosts import notes
from tests.harness.models import scale_model
from trtd.fleet.reports import summarise
from trtd.status.report import Report, Row, TargetStatus

TARGET = TargetStatus("default", "tensorrt", "10.13.3.9", "580.65.06", "NVIDIA L4")


def report_of(*rows, **fields):
    return msgspec.json.encode(summarise(Report(targets=(TARGET,), engines=rows, **fields), 60))


def row(state="ready", serving="current", **fields):
    return Row("default", "bert", "default", state, serving, True, **fields)


def test_a_host_that_opts_in_is_seen_with_its_library_and_failures(fleet, bucket):
    host = fleet.host('mode = "read-only"\nreport = true\nreport_interval = "0.2s"')
    host.env["TRTD_HOST_NAME"] = "gpu-1"
    host.drop("a.onnx", scale_model())
    host.drop("bad.onnx", "not a model")
    host.start().until("a", state="ready")
    host.eventually(lambda: b'"current":1' in bytes(stored(bucket)))

    (seen,) = json.loads(fleet.host().trtd("status", "--fleet", "--json").stdout)["hosts"]

    assert seen["name"] == "gpu-1"
    assert seen["slots"] == {"total": 2, "current": 1, "stale": 0, "failed": 1}
    assert seen["targets"][0]["library_version"] == host.target()["library_version"]
    assert seen["failed"][0]["why"] == host.row("bad")["error"]
    obstore.delete(bucket, "hosts/gpu-1.json")
    host.eventually(lambda: stored(bucket))  # It is written again, though nothing has changed.
    assert [one["path"] for one in obstore.list(bucket).collect()] == ["hosts/gpu-1.json"]
    assert notes(host) == ""


def stored(bucket):
    try:
        return obstore.get(bucket, "hosts/gpu-1.json").bytes()
    except FileNotFoundError:
        return b""


def test_a_thousand_reports_are_sorted_by_need_and_damaged_ones_are_named(fleet, shared):
    (folder := shared / "hosts").mkdir()
    written = {f"gpu-{number}": report_of(row()) for number in range(1000)} | {
        "gone": report_of(row()),
        "broken": report_of(row("failed", "none", error="bad \x1b[2J model\nsecond line")),
        "lost": report_of(row(), problems=("Cannot list models",)),
        "old": report_of(row("queued", "stale", reason="the driver changed")),
        "new": report_of(row("building", "none")),
        "cut": report_of(row())[:40],
        "list": b"[]",
        "huge": b" " * (2 << 20),
    }
    for name, content in written.items():
        (folder / f"{name}.json").write_bytes(content)
    os.utime(folder / "gone.json", (0, time.time() - 200))
    reader = fleet.host()

    done = reader.trtd("status", "--fleet", "--check", expect=1)

    rows = [line.split() for line in done.stdout.splitlines()[1:] if line[:1].strip()]
    assert [cells[:2] for cells in rows[:5]] == [
        ["gone", "silent"],
        ["broken", "failed"],
        ["lost", "problem"],
        ["old", "stale"],
        ["new", "working"],
    ]
    assert rows[5][-5:] == ["tensorrt", "10.13.3.9", "580.65.06", "NVIDIA", "L4"]
    assert "  failed default/bert@default: bad \\x1b[2J model second line\n" in done.stdout
    assert done.stdout.endswith("1 stale, 1 working, 1000 ready\n")
    assert [f"hosts/{name}.json" in done.stderr for name in ("cut", "list", "huge")] == [True] * 3
    for name in ("cut", "list", "huge"):
        (folder / f"{name}.json").unlink()
    assert "10 hosts: 10 ready" in reader.trtd("status", "--fleet", "gpu-?", "--check").stdout


def test_a_command_exits_cleanly_while_obstore_still_delivers_a_result(tmp_path):
    script = f"""
import asyncio, time
from trtd.config.fleet import Remote
from trtd.fleet.bucket import Bucket

class SlowLoop(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, *arguments, **options):
        super().call_soon_threadsafe(*arguments, **options)
        for _ in range(300):
            time.sleep(0.001)

SlowLoop().run_until_complete(Bucket(Remote("file://{tmp_path}")).check())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
