"""The examples of docs/architecture.md, and bugs, each added to a copy of the source."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import trtd
from tests.harness.models import scale_model

ROOT = Path(__file__).parents[2]
PASS, LISTED, EXPORTER, STEP, CALL = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL
)
LINK_TABLE = """
class LinkExport(Export, frozen=True):
    kind: Literal["links"]
    directory: Path

AnyExport = TritonExport | LinkExport"""
LINK_IMPORTS = """
from trtd.config.exports import LinkExport
from trtd.controller.published import Publication
from trtd.exports.exporter import Exporter
from trtd.store.layout import Layout, Slot
"""
LINKS = '[[exports]]\nkind = "links"\ndirectory = "links"\n'


@pytest.fixture
def source(site, tmp_path):
    site.env["PYTHONPATH"] = str(tmp_path / "daemon")
    return shutil.copytree(Path(trtd.__file__).parent, tmp_path / "daemon/trtd")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def add_pass(source, code=PASS):
    (source / "compiler/passes/unused.py").write_text(code)
    edit(source / "recipes/passes.py", "PASSES = (", f"PASSES = ({LISTED},")


def add_exporter(source, code=EXPORTER):
    edit(source / "config/exports.py", "AnyExport = TritonExport", LINK_TABLE)
    (source / "exports/links.py").write_text(LINK_IMPORTS + code)
    listed = 'EXPORTERS = {"links": "trtd.exports.links:LinkExporter",'
    edit(source / "exports/__init__.py", "EXPORTERS = {", listed)


def with_unused_dropout():
    model = scale_model()
    model.graph.node.append(onnx.helper.make_node("Dropout", ["x"], ["unused"]))
    return model


def stop_and_take_log(site):
    site.stop()
    log = site.log()
    (site.root / "daemon.log").unlink()  # The fixture fails on a traceback.
    return log


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_pass_is_one_file_and_one_line_and_its_result_is_shared(site, source, precision):
    site.drop("plain.onnx", scale_model())
    assert site.once() == 1
    add_pass(source)
    site.drop("a.onnx", with_unused_dropout())
    profiles = "[profiles.one]\nbatch = 1\n[profiles.two]\nbatch = 2"
    site.drop("a.toml", f'[build]\nprecision = "{precision}"\n{profiles}')

    assert site.once() == 2
    assert site.manifest("a@one")["recipe"]["passes"] == [["unused", 1]]
    assert "unused nodes were removed" in site.row("a@two")["notes"]
    (rewritten,) = site.engines.glob(".store/entries/*/*/model.onnx")
    assert "Dropout" not in {node.op_type for node in onnx.load(rewritten).graph.node}

    edit(source / "recipes/passes.py", '"unused", 1', '"unused", 20')
    assert site.once() == 2


def test_a_step_is_one_file_and_its_call_and_runs_once_for_all_profiles(site, source):
    (source / "compiler/census.py").write_text(STEP)
    pipeline, line = source / "builds/pipeline.py", "repairs = Repairs(turn)"
    edit(pipeline, "\nimport time", "\nimport time\nfrom trtd.compiler.census import Census")
    edit(pipeline, line, f"{CALL.strip()}; turn.heading(f'{{nodes}} nodes'); {line}")
    site.drop("a.onnx", with_unused_dropout())
    site.drop("a.toml", "[profiles.one]\nbatch = 1\n[profiles.two]\nbatch = 2")
    site.once()
    logs = "".join(path.read_text() for path in site.state.glob("logs/*"))
    assert (logs.count("count the nodes"), logs.count("2 nodes")) == (1, 2)


def test_a_bug_in_a_pass_is_reported_with_its_name(site, source):
    add_pass(source, PASS.replace("context.notes", "context.nothing"))
    site.drop("a.onnx", with_unused_dropout())
    site.start().until("a", reason=lambda reason: 'the pass "unused" failed' in str(reason))


def test_an_exporter_is_one_file_and_one_line_besides_its_table(site, source):
    add_exporter(source)
    site.configure(LINKS, retire_after="0s")
    site.drop("a.onnx", scale_model(2))
    site.drop("b.onnx", scale_model(3))
    site.start().wait()
    links = site.root / "links"
    site.eventually(lambda: (links / "a@default").resolve() == site.engine("a").resolve())
    (site.models / "a.onnx").unlink()
    site.eventually(lambda: [path.name for path in links.iterdir()] == ["b@default"])


def test_an_unknown_kind_of_export_is_refused_with_the_known_ones(site, source):
    add_exporter(source)
    site.configure(LINKS.replace('kind = "links"', 'kind = "lynx"'))
    assert 'one of "triton", "links"' in site.trtd("run", "--once", expect=2).stderr


def test_a_bug_in_one_exporter_leaves_the_daemon_and_other_exports_running(site, source):
    add_exporter(source, EXPORTER.replace("publication.entry.main", "1 / 0"))
    triton = '[[exports]]\nkind = "triton"\nrepository = "triton"\nallow_rtx = true'
    site.configure(LINKS + triton)
    site.drop("a.onnx", scale_model())
    site.start().wait()
    site.eventually((site.root / "triton/a/1/model.plan").exists)
    (problem,) = site.eventually(lambda: site.status()["problems"])
    assert "ZeroDivisionError" in problem
    assert "Traceback" in stop_and_take_log(site)


@pytest.mark.parametrize(
    ("file", "line", "subject"),
    [
        ("controller/planner.py", "        states = self.table.of_model(name)", "name"),
        ("models/reader.py", "        layers = layer(", "found.name"),
        ("controller/publisher.py", "        target = self.prober", "state.slot.model"),
    ],
)
def test_a_bug_fails_only_the_model_that_met_it(site, source, file, line, subject):
    edit(source / file, line, f"        assert {subject} != 'odd', 'a bug'\n{line}")
    site.drop("odd.onnx", scale_model(2))
    site.start()
    assert "a bug" in site.until("odd", state="failed")["error"]
    site.drop("good.onnx", scale_model(3))
    site.wait("good")
    assert "Traceback" in stop_and_take_log(site)


@pytest.mark.parametrize(
    ("file", "imported"),
    [
        ("store/slots.py", "trtd.controller.decide"),
        ("metrics/exposition.py", "trtd.exports.plan"),
        ("runtime/plans.py", "onnx"),
    ],
)
def test_lint_refuses_an_import_that_breaks_a_layer(site, source, file, imported):
    edit(source / file, "\nfrom ", f"\nimport {imported}\nfrom ")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, env=site.env, capture_output=True, text=True)
    assert (done.returncode, f"-> {imported}" in done.stdout) == (1, True), done.stdout
