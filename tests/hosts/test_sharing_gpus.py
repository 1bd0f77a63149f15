"""Builds share GPUs with each other, and with whatever is serving."""

import itertools
from dataclasses import replace

from tests.harness.models import scale_model
from tests.standins.host import A100

TWIN = replace(A100, uuid=A100.uuid.replace("a1", "a2"))


def serving(gpu, **changes):
    return replace(gpu, processes=[4242], **changes)


def says(words):
    return lambda text: words in (text or "")


def notes(site, model):
    assert set(site.manifest(model)["notes"]) <= set(site.row(model)["notes"])
    return " ".join(site.manifest(model)["notes"])


def test_equal_gpus_split_the_queue_and_each_has_one_job_at_a_time(site, host, classic):
    host.set(gpus=[A100, TWIN])
    classic.misbehave(hold_builds=True)
    for factor, name in enumerate("abc"):
        site.drop(f"{name}.onnx", scale_model(factor))
    site.start().eventually(lambda: len(classic.calls("build")) == 2)
    states = sorted(row["state"] for row in site.status()["engines"])
    assert states == ["building", "building", "queued"]

    classic.release()
    site.wait()
    for gpu in (A100, TWIN):
        calls = [call for call in classic.calls() if call.visible_devices == gpu.uuid]
        steps = [call.kind for call in calls if call.kind != "execute"]
        assert steps in (["build", "load", "load"], ["build", "load", "load"] * 2)
        assert all(first.end <= second.start for first, second in itertools.pairwise(calls))

    # Two of the builds grew the same saved timings at once, and neither's were lost.
    site.trtd("rebuild", "a", "--wait")
    assert len(classic.calls("build")[-1].timing_records) == 3


def test_builds_are_gentle_with_gpus_that_are_serving(site, host, classic):
    host.set(gpus=[serving(A100), replace(TWIN, free_memory=8 << 30)])
    site.drop("idle.onnx", scale_model(1))
    site.start().until("idle", state="ready")
    assert classic.calls("build")[0].visible_devices == TWIN.uuid
    assert "another process" not in notes(site, "idle")
    [timings] = site.state.glob("tuning/*.cache")
    saved = timings.read_bytes()

    host.set(gpus=[serving(gpu, free_memory=100 << 20) for gpu in (A100, TWIN)])
    classic.misbehave(hold_builds=True)
    site.drop("first.onnx", scale_model(2))
    site.until("first", state="queued", reason=says("of free GPU memory (100 MiB now)"))

    host.set(gpus=[serving(A100), serving(TWIN)])
    site.until("first", state="building")
    site.drop("second.onnx", scale_model(3))
    site.until("second", state="queued", reason=says("only one busy GPU builds at a time"))
    classic.release()
    site.until("second", state="ready")
    assert "another process used the GPU" in notes(site, "second")
    assert timings.read_bytes() == saved


def test_a_disturbed_build_says_so_and_keeps_no_timings(site, host, classic):
    classic.misbehave(hold_builds=True)
    site.drop("joined.onnx", scale_model(1))
    site.start().eventually(classic.calls)
    host.set(gpus=[serving(A100)])
    classic.release()
    site.until("joined", state="ready")
    assert "another process used the GPU" in notes(site, "joined")

    host.set(gpus=[A100])
    classic.misbehave(skip_tactics=True)
    site.drop("starved.onnx", scale_model(2))
    site.until("starved", state="ready")
    assert "tactics were skipped for lack of GPU memory" in notes(site, "starved")
    assert list(site.state.glob("tuning/*.cache")) == []


def test_lack_of_memory_is_retried_but_does_not_excuse_a_bad_model(site, classic):
    classic.misbehave(skip_tactics=True, reject_graphs=True)
    site.drop("bad.onnx", scale_model(1))
    error = site.start().until("bad", state="failed")["error"]
    assert "reshape changes volume" in error
    assert "memory" not in error

    classic.misbehave(out_of_memory=True)
    site.drop("big.onnx", scale_model(2))
    site.until("big", state="waiting", reason=says("out of memory"))
    classic.misbehave()
    site.until("big", state="ready")


def test_waiting_for_a_gpu_to_check_an_engine_does_not_use_up_the_timeout(site, host):
    host.set(gpus=[serving(A100, free_memory=100 << 20)], driver="580.65.06")
    site.configure('[workers]\ntimeout = "6s"')
    site.drop("a.onnx", scale_model())
    site.start().until("a", reason=says("free GPU memory"))
    site.until("a", progress=lambda progress: progress["elapsed"] > 6.5)
    assert (site.builds_started, site.events("will retry")) == (1, [])


def test_passes_run_before_a_gpu_is_taken(site, host, classic):
    host.set(gpus=[serving(A100, free_memory=100 << 20)])
    site.drop("a.toml", '[build]\nprecision = "fp16"')
    site.drop("a.onnx", scale_model())
    site.start().until("a", reason=says("free GPU memory"))
    assert len(list(site.engines.glob(".store/entries/*/*/model.onnx"))) == 1

    host.set(gpus=[A100])
    site.until("a", state="ready")
    assert site.builds_started == 1
