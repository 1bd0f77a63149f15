"""Workers that die or hang, and daemons that start and stop."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.harness import downloads
from tests.harness.models import scale_model
from tests.harness.site import TRTD


@pytest.mark.fresh
def test_a_crash_costs_one_build(site, valve):
    valve.signal_next("SEGV")
    site.drop("a.onnx", scale_model())
    site.start().wait()

    assert site.builds_started == 2
    assert "crashed (Segmentation fault)" in site.events("will retry")[0]["error"]


@pytest.mark.fresh
def test_a_worker_that_always_crashes_is_given_up_on_until_asked(site, valve):
    valve.signal_all("ABRT")
    site.drop("a.onnx", scale_model())
    site.start()
    assert "trtd rebuild --failed" in site.until("a", state="failed")["error"]
    assert site.builds_started == 3

    valve.stop_signalling()
    site.restart().until("a", state="failed")
    site.trtd("rebuild", "--failed", "--wait")
    assert site.builds_started == 1


@pytest.mark.fresh
def test_a_worker_killed_for_memory_is_never_given_up_on(site, valve):
    valve.signal_all("KILL")
    site.drop("a.onnx", scale_model())
    site.start().eventually(lambda: len(site.events("will retry")) == 3)
    assert "lack of memory" in site.until("a", state="waiting")["reason"]

    valve.stop_signalling()
    site.until("a", state="ready")


@pytest.mark.fresh
def test_a_hung_worker_is_ended_and_others_go_on(site, valve):
    site.configure(valve.target + '[workers]\ntimeout = "2s"\njobs = 1')
    valve.signal_next("STOP")
    site.drop("a.onnx", scale_model(2))
    site.start()
    (hung,) = site.eventually(valve.started)
    # Only the build that has already begun keeps the short time-out.
    site.configure(valve.target + "[workers]\njobs = 1")
    site.trtd("reload")
    site.drop("b.onnx", scale_model(3))
    site.wait()

    assert "stopped after 2s" in site.events("will retry")[0]["error"]
    assert (hung in site.workers(), site.builds_started) == (False, 3)


def test_run_once_retries_what_timed_out_when_given_longer_or_asked_to(site):
    site.configure('[workers]\ntimeout = "1ms"')
    site.drop("a.onnx", scale_model())
    assert [site.once(*flags, expect=1) for flags in ([], [], ["--retry-failed"])] == [3, 0, 3]

    site.configure()
    assert site.once() == 1


def test_a_second_daemon_on_either_folder_refuses_to_start(site, tmp_path):
    site.drop("a.onnx", scale_model())
    site.start()

    for flags in ([], ["--state", tmp_path / "other"], ["--once"]):
        refusal = site.trtd("run", *flags, expect=1).stderr
        assert f"already running on {site.engines} (pid {site.process.pid})" in refusal
    other_engines = ["--engines", tmp_path / "other", "--state", site.state]
    assert str(site.state) in site.trtd("run", *other_engines, expect=1).stderr
    site.wait()


def test_one_run_once_waits_its_turn_behind_another(site, valve):
    valve.hold()
    site.drop("a.onnx", scale_model())
    options = {"cwd": site.root, "env": site.env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([TRTD, "run", "--once"], **options) as first:
        site.eventually(valve.started)
        with subprocess.Popen([TRTD, "run", "--once"], **options) as second:
            said = second.stderr.readline()
            valve.release()
            assert (first.wait(), second.wait()) == (0, 0)
    assert ("waiting for another" in said, len(valve.started())) == (True, 1)


def start_two_real_builds(site):
    site.drop("minilm.toml", downloads.MINILM_SIDECAR)
    site.drop("minilm.onnx", downloads.minilm())
    site.drop("twin.toml", downloads.MINILM_SIDECAR.replace("256", "255"))
    site.drop("twin.onnx", downloads.minilm())
    site.configure("[workers]\njobs = 2")
    site.start()
    site.until("minilm", progress=lambda progress: progress and progress["fraction"])
    return site.eventually(lambda: len(found := builders(site)) == 2 and found)


def builders(site):
    """A worker that has chosen a model's shapes stays for a while beside them."""
    found = []
    for pid in site.workers():
        with contextlib.suppress(OSError, ValueError):
            if json.loads(Path(f"/proc/{pid}/cwd/request.json").read_text())["task"] == "build":
                found.append(pid)
    return found


@pytest.mark.fresh
def test_sigterm_ends_the_daemon_and_its_children_within_five_seconds(site):
    deaf, _ = start_two_real_builds(site)
    os.kill(deaf, signal.SIGSTOP)
    began = time.monotonic()

    assert site.stop() == 0
    assert time.monotonic() - began < 5
    assert (site.workers(), list((site.state / "jobs").iterdir())) == ([], [])


@pytest.mark.fresh
def test_workers_do_not_outlive_a_killed_daemon_and_the_next_one_tidies_up(site):
    start_two_real_builds(site)
    site.stop(signal.SIGKILL)
    site.eventually(lambda: not site.workers())

    requests = (site.state / "jobs").glob("*/request.json")
    jobs = [path.parent for path in requests if json.loads(path.read_text())["task"] == "build"]
    assert [(job / "result.json").exists() for job in jobs] == [False, False]
    assert site.status()["daemon"]["running"] is False
    for name in ("minilm", "twin"):
        site.drop(f"{name}.onnx", b"")
    site.once(expect=1)
    assert list((site.state / "jobs").iterdir()) == []


def test_a_target_whose_python_is_missing_says_so_and_recovers(site, valve):
    site.configure(valve.target, rescan="100ms")
    hidden = valve.python.rename(valve.python.with_name("hidden"))
    site.drop("a.onnx", scale_model())
    assert "Correct the target's python" in site.trtd("run", "--once", expect=1).stderr

    site.start().until("a", state="waiting")
    hidden.rename(valve.python)
    site.until("a", state="ready")
    assert site.target()["problem"] is None
