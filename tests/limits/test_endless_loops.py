"""A Loop that never ends fails its own model, and holds up no other."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.harness.models import sequence_model
from tests.limits.graphs import endless, parsed
from tests.samples.forms import read
from trtd.launcher.time_limits import TimeLimits
from trtd.runtime import protocol


def is_running(row):
    return row and "running it" in (row["progress"] or {}).get("phase", "")


def busy_workers(site):
    """Idle ones stay for the next model."""

    def is_busy(task):
        return (task / protocol.REQUEST).exists() and not (task / protocol.RESULT).exists()

    return {worker for worker in site.workers() if is_busy(Path(f"/proc/{worker}/cwd"))}


def test_endless_analyses_show_progress_give_way_and_can_be_stopped(site):
    site.start()
    for factor, name in enumerate("ab"):
        site.drop(f"{name}.onnx", endless(factor=factor))
    site.eventually(lambda: is_running(site.row("a")) and is_running(site.row("b")))
    site.eventually(lambda: len(busy_workers(site)) == 2)  # Their builds have ended.
    stuck = busy_workers(site)
    for worker in stuck:  # They spare the cores, and never reach their limit.
        os.kill(worker, signal.SIGSTOP)

    def wake_and_count():
        for worker in stuck:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGCONT)
        return len(stuck.intersection(site.workers()))

    site.drop("honest.onnx", sequence_model())
    site.until("honest", state="ready")

    assert "1 slot" in site.trtd("cancel", "a").stderr
    assert "cancelled" in site.row("a")["error"]
    site.eventually(lambda: wake_and_count() == 1)
    (site.models / "b.onnx").unlink()
    site.eventually(lambda: wake_and_count() == 0 and not busy_workers(site))

    site.trtd("rebuild", "a")
    site.eventually(lambda: is_running(site.row("a")))
    stuck = site.eventually(lambda: len(busy := busy_workers(site)) == 1 and busy)
    site.drop("a.onnx", sequence_model())
    site.until("a", state="ready")
    site.eventually(lambda: wake_and_count() == 0 and not busy_workers(site))


def test_no_step_runs_an_endless_loop_for_long(site, fast_timer):
    fast_timer(signal.ITIMER_PROF, 100)
    site.drop("ranged.onnx", endless())
    site.drop("halved.toml", '[build]\nprecision = "fp16"')
    site.drop("halved.onnx", endless("2, 2"))
    site.drop("repaired.onnx", endless("2, 2", then="d = Det(z) y = Add(z, d)"))
    site.drop("cut.toml", '[build]\npartition = true\ncpu_nodes = ["NonZero"]')
    traced = "n = NonZero(z) f = Cast<to = 1>(n) t = Transpose(f) p = MatMul(w, f) y = MatMul(p, t)"
    site.drop("cut.onnx", endless("2, 2", then=traced))

    site.once("--timeout", "80s", expect=1)
    rows = site.stored_report()["engines"]
    assert len(rows) == 4
    for row in rows:
        assert (row["state"], row["path"]) == ("failed", None), row
        assert "did not end within its limit of processor time, 15s" in row["error"], row
        assert "If it has a Loop" in row["error"], row


def test_a_slow_run_of_a_graph_with_no_loop_blames_none(site):
    site.drop("a.onnx", sequence_model())
    overrun = TimeLimits.for_step(read(site).outcome, 0).overrun(-signal.SIGPROF, "proving")
    assert ("Loop" in str(overrun), "smaller" in str(overrun)) == (False, True)


def test_a_loop_that_grows_for_ever_fails_before_the_host_runs_short(site):
    model = parsed("""g (float[batch, 4] x) => (float[rows, 4] y) <bool always = {1}> {
        y = Loop("", always, x) <body = body (int64 step, bool go, float[n, 4] before)
            => (bool goes, float[m, 4] after) {
            goes = Identity(go) after = Concat<axis = 0>(before, before, before, before) }> }""")
    capped = ["prlimit", f"--data={3 << 30}"]
    failed = site.trtd("inspect", site.drop("a.onnx", model), expect=1, prefix=capped)
    assert "did not end within its limit of memory" in failed.stderr


@pytest.mark.parametrize(("timeout", "limit"), [("1h", "3m"), ("4h", "6m")])
def test_an_analysis_has_a_limit_that_grows_with_the_timeout(site, fast_timer, timeout, limit):
    fast_timer(signal.ITIMER_VIRTUAL, 5000)
    site.configure(f'[workers]\ntimeout = "{timeout}"')
    model = site.drop("a.onnx", sequence_model())
    error = site.trtd("build", model, "--config", site.config, expect=1).stderr
    assert f"stopped after {limit} of processor time" in error
