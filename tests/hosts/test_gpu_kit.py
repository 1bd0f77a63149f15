"""The GPU kit's own judgement, over the stand-ins."""

import os

from benchmarks.gpu.engines import Engines
from benchmarks.gpu.models import subjects
from benchmarks.gpu.report import Report
from tests.standins.interpreter import RTX, Interpreter


def test_it_compares_and_times_an_engine_and_reports_a_wrong_one(site, host, tmp_path, monkeypatch):
    rtx, report = Interpreter(tmp_path / "env", RTX), Report(tmp_path / "report.md")
    site.configure(rtx.target())
    monkeypatch.setattr(os, "environ", site.env)
    subject = next(each for each in subjects() if each.name == "resnet-fp32")
    engines = Engines(site, str(rtx.python), report, [subject])
    engines.build(until=200)
    engines.measure(300, None)
    assert report.figures[2].count(" s |") == 2, "with the runtime cache, and without it"

    rtx.misbehave(wrong_outputs=True)
    engines.measure(400, None)
    engines.measure(0, None)
    runs = [each.outcome for each in report.findings if each.name == "run resnet-fp32"]
    assert runs == ["passed", "failed", "not checked"]
    assert "build with tensorrt-rtx" in report.path.read_text()


def test_a_command_that_hangs_is_stopped_and_its_output_kept(tmp_path):
    report = Report(tmp_path / "report.md")
    with report.attempting("hang"):
        report.run("sh", "-c", "echo last words; sleep 600", until=1)
    assert report.findings == [("hang", "not checked", "the kit ran out of time")]
    assert "\n    last words" in report.path.read_text()
