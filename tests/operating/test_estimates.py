"""The whole time of a build, and when the next will be done."""

import json
import time

import pytest

from tests.harness.models import scale_model
from trtd.builds.job_status import JobStatus
from trtd.builds.stopwatch import Stopwatch, forecast
from trtd.store.build_times import BuildKind, BuildTimes
from trtd.store.layout import Layout

NEW = BuildKind("default", "default", "fp16")


@pytest.fixture
def times(tmp_path):
    return BuildTimes(Layout(tmp_path, tmp_path), tmp_path / "models")


def test_a_rebuild_or_another_precision_does_not_spoil_the_estimate(times):
    again = NEW._replace(is_rebuild=True)
    for kind, seconds in ((NEW, 90), (NEW, 74), (again, 2)):
        times.note("a", kind, seconds)

    assert (times.latest("a", NEW), times.latest("a", again)) == (74, 2)
    assert times.latest("a", BuildKind("next", "small")) == 74
    assert (times.latest("a", NEW._replace(precision="int8")), times.latest("b", NEW)) == (
        None,
    ) * 2
    times.keep_only(["a"], grace=-1)
    assert times.latest("a", NEW) == 74
    times.keep_only(["b"], grace=-1)
    assert times.latest("a", NEW) is None


def test_time_is_counted_once_and_only_while_a_job_works(times, monkeypatch):
    clock = iter([25, 500]).__next__
    monkeypatch.setattr("trtd.builds.job_status.time", type("Clock", (), {"monotonic": clock}))
    build = JobStatus(started_at=15, ended_at=505)
    with build.waiting():  # For the GPU.
        pass
    stopwatch = Stopwatch(times, "a", NEW)
    stopwatch.jobs = {JobStatus(started_at=10, ended_at=20), build, JobStatus()}
    assert stopwatch.seconds == 20


def test_the_queue_is_forecast_over_the_builds_that_run_at_once(times):
    for model, seconds in (("slow", 100), ("fast", 20)):
        times.note(model, NEW, seconds)

    def ends(running, queued, **options):
        jobs = [JobStatus(started_at=time.monotonic()) for _ in running]
        jobs += [JobStatus(position=n + 1) for n in range(len(queued))]
        watches = (Stopwatch(times, model, NEW) for model in running + queued)
        found = forecast(dict(zip(jobs, watches, strict=True)), **options)
        return [found.get(job) for job in jobs]

    assert ends(["slow", "fast"], ["fast", "slow", "fast"]) == [100, 20, 40, 140, 120]
    assert ends(["fast"], ["fast", "first", "fast"]) == [20, 40, None, None]
    assert ends(["fast"], ["fast"], is_paused=True) == [20, None]


def test_the_whole_time_is_recorded_and_gives_the_next_estimate(site, valve):
    site.configure(f"[workers]\njobs = 1\n{valve.target}")
    site.drop("a.onnx", scale_model(2))
    site.start().wait()

    (logged,) = (event["seconds"] for event in site.events("published"))
    (row,) = json.loads(site.trtd("explain", "a", "--json").stdout)["engines"]
    published, built = (event["seconds"] for event in row["history"])
    assert logged == published > built > site.manifest("a")["build_seconds"]
    assert not {"estimate", "queue_position"} & row.keys()

    valve.hold()
    site.drop("b.onnx", scale_model(3))
    assert "estimate" not in site.until("b", state="building")
    site.drop("a.onnx", scale_model(4))
    estimate = site.until("a", queue_position=1)["estimate"]
    assert estimate == {"total": pytest.approx(logged, abs=0.1), "left": None}
    assert "1st in the queue, took " in site.trtd("status").stdout
    site.stop()
    assert not {"estimate", "queue_position"} & site.row("a").keys()
