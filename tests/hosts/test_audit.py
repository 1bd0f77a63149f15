"""The audit finds what has gone wrong with published engines, and nothing else."""

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness.models import scale_model
from trtd.control.client import ask
from trtd.control.messages import Audit
from trtd.status.report import Report
from trtd.store.history import History


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_damaged_cut_and_deleted_engines_are_found_and_rebuilt(site):
    def why_stale():
        return {row["model"]: row["reason"] for row in site.status()["engines"] if row["reason"]}

    names = ("cut", "deleted", "gone", "header", "weights")
    for factor, name in enumerate(names):
        site.drop(f"{name}.onnx", scale_model(factor))
    site.start().wait()
    site.trtd("pause")
    site.engine("cut").write_bytes(site.engine("cut").read_bytes()[:100])
    site.engine("deleted").unlink()
    shutil.rmtree(site.entry("gone"))
    flip_byte(site.engine("header"), 25)
    flip_byte(site.engine("weights"), -1)

    site.trtd("audit", expect=1)
    reasons = why_stale()
    assert "model.engine has 100 bytes" in reasons.pop("cut")
    assert "model.engine is missing" in reasons.pop("deleted")
    assert "its entry is missing" in reasons.pop("gone")
    assert "header of model.engine has changed" in reasons.pop("header")
    assert reasons == {}
    site.trtd("audit", "--deep", expect=1)
    assert "does not match its digest" in why_stale()["weights"]

    site.trtd("resume")
    site.wait()
    site.trtd("audit", "--deep")
    assert site.builds_started == 2 * len(names)


def test_a_hundred_audits_of_an_unchanged_host_build_nothing(site, classic):
    site.drop("a.onnx", scale_model())
    site.start().until("a", state="ready")
    first, checked = site.entry("a"), len(classic.calls())
    with ThreadPoolExecutor(10) as pool:
        reports = pool.map(lambda n: ask(site.state, Audit(n % 50 == 0), Report), range(100))
        assert all(report.is_good for report in reports)
    assert len(site.events("audited")) == 101  # One was at the start.
    assert [call.kind for call in classic.calls()[checked:]] == ["load", "load"]
    assert (site.entry("a"), site.builds_started) == (first, 1)


def test_audits_run_at_start_and_on_schedule_and_go_deep_once_a_day(site, host, classic):
    site.env["TZ"] = "UTC0"
    site.drop("a.onnx", scale_model())
    site.once()
    host.set(driver="580.65.06")
    assert site.once() == 1

    flip_byte(site.engine("a"), -1)
    with contextlib.closing(History(site.state / "history.sqlite")) as history:
        history.note_time("deep audit", time.time() - 24 * 3600)
    site.configure(classic.target() + '[audit]\nschedule = "0.5s"')
    site.start().eventually(lambda: site.events("building"))
    assert "does not match its digest" in site.events("building")[0]["reason"]

    host.set(driver="580.95.05")
    site.eventually(lambda: site.manifest("a")["built_with"]["driver"] == "580.95.05")
    assert [event["deep"] for event in site.events("audited")].count(True) == 1
