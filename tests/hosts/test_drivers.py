"""The driver changes or fails under a running daemon. pynvml is real, and the driver a stand-in."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.harness.models import scale_model
from tests.harness.site import TRTD
from tests.standins.host import A100

OLD, NEW, NEWER = "570.86.15", "580.65.06", "580.95.05"
VERIFY = '[audit]\non_driver_change = "verify"\n'


@pytest.mark.fresh
def test_a_new_driver_rebuilds_once_while_the_old_engine_serves(site, host, classic):
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    first = site.entry("a")
    assert site.manifest("a")["built_with"] == {"driver": OLD, "gpu": A100.name}

    classic.misbehave(hold_builds=True)
    host.set(driver=NEW)
    assert f"driver {OLD} -> {NEW}" in site.trtd("audit", expect=1).stderr
    site.until("a", state="building", serving="stale", loadable=True)
    site.wait("--usable")
    assert site.entry("a") == first

    command = [TRTD, "logs", "a", "--follow"]
    with subprocess.Popen(command, cwd=site.root, env=site.env, stdout=subprocess.PIPE) as follower:
        log = follower.stdout.readline()
        classic.release()
        log += follower.stdout.read()
    assert (log.count(b"build with tensorrt"), log.count(b"load and run")) == (2, 2)
    site.until("a", state="ready", serving="current")
    assert site.manifest("a")["built_with"]["driver"] == NEW
    assert site.manifest("a")["key"] == first.parent.name
    assert f"driver {OLD} -> {NEW}" in site.trtd("explain", "a").stdout

    host.set(driver=OLD)
    site.wait()
    assert (site.entry("a"), site.builds_started) == (first, 2)

    site.drop("a.onnx", b"not a model")
    site.until("a", state="failed", serving="stale", loadable=True)
    site.wait("--usable")

    mapped = Path(f"/proc/{site.process.pid}/maps").read_text()
    heavy = ("libcuda", "libnvidia-ml", "nvinfer", "tensorrt", "onnxruntime", "pycuda")
    assert [name for name in heavy if name in mapped] == []


def test_verify_keeps_what_loads_and_rebuilds_what_does_not(site, host, classic):
    site.configure(classic.target() + VERIFY)
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    first = site.entry("a")

    host.set(driver=NEW)
    site.trtd("audit")
    site.restart().wait()
    assert [call.driver for call in classic.calls("load")] == [OLD, OLD, NEW, NEW]
    assert (site.entry("a"), site.row("a")["serving"]) == (first, "current")

    host.set(driver=NEWER, gpus=[replace(A100, free_memory=1 << 20)])
    site.trtd("audit")
    assert "no load test was possible, so the engine is kept" in site.row("a")["notes"][-1]
    assert (site.entry("a"), site.builds_started) == (first, 0)

    classic.misbehave(refuse_other_drivers=True, hold_builds=True)
    host.set(gpus=[A100])
    assert f"{NEWER}, the engine does not load" in site.trtd("audit", expect=1).stderr
    assert site.row("a")["loadable"] is False
    classic.release()
    site.until("a", state="ready", serving="current")
    assert site.manifest("a")["built_with"]["driver"] == NEWER


def test_a_stored_engine_from_another_driver_is_load_tested_before_it_returns(site, host, classic):
    site.drop("a.onnx", scale_model(1))
    site.once()
    (site.models / "a.onnx").unlink()

    classic.misbehave(refuse_other_drivers=True)
    host.set(driver=NEW)
    site.drop("b.onnx", scale_model(1))
    assert site.once() == 1
    assert [call.ok for call in classic.calls("load") if call.driver == NEW] == [False, True, True]
    assert site.manifest("b")["built_with"]["driver"] == NEW


def test_a_broken_driver_holds_builds_changes_nothing_and_recovers_unaided(site, host, classic):
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    first = site.entry("a")

    for fault, words in [
        ({"gpus": [replace(A100, lost=True)]}, "GPU is lost"),
        ({"gpus": [A100], "fault": "driver_not_loaded"}, "is gone"),
        ({"fault": "no_nvml"}, "is gone"),
        ({"fault": "version_mismatch"}, "Reboot"),
    ]:
        host.set(**fault)
        site.trtd("audit", expect=1)
        target, row = site.target(), site.row("a")
        assert words in target["problem"]
        assert (target["driver_version"], target["gpu"]) == (OLD, A100.name)
        assert (row["state"], row["serving"], row["loadable"]) == ("ready", "current", None)

    site.drop("b.onnx", scale_model(3))
    site.configure(classic.target(), rescan="0.3s")
    site.restart().until("b", state="waiting", reason=lambda reason: "Reboot" in reason)
    assert site.target()["driver_version"] == OLD
    assert "Reboot" in site.trtd("doctor", expect=1).stdout

    host.set()
    site.until("b", state="ready")
    assert (site.target()["problem"], site.entry("a"), site.builds_started) == (None, first, 1)
