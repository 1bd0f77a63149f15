"""The commands of docs/guides work as written, and print what the pages show."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import trtd
from tests.exports.consumers import read_nvinfer, read_ultralytics, read_wrapper
from tests.harness.manual import ROOT, Reader, steps_of
from tests.harness.models import scale_model
from tests.manual import examples
from tests.operating.steps import serves
from tests.precision.graphs import normal
from tests.standins.host import Host, compile_driver
from tests.standins.interpreter import Interpreter


@pytest.fixture
def host(site, tmp_path):
    host = Host(tmp_path / "host", compile_driver(tmp_path / "driver"))
    site.env = {name: value for name, value in site.env.items() if "CUDA_" not in name} | host.env
    return host


def test_every_guide_has_a_test():
    tested = re.findall(r'Reader\(site, "docs/guides/(.+)"\)', Path(__file__).read_text())
    assert sorted(tested) == sorted(page.name for page in ROOT.glob("docs/guides/*.md"))


def test_start_from_a_checkpoint(site):
    reader = Reader(site, "docs/guides/checkpoint.md")
    site.config.unlink()
    site.engines = site.root / "home/trtd/engines"
    folder = site.root / re.search(r'folder = Path\("(.+)"\)', reader.text)[1]
    folder.mkdir()
    (folder / "model.onnx").write_bytes(
        examples.ranker().SerializeToString()
    )  # In place of timm's.
    reader.run("trtd run")
    assert site.manifest("resnet/model")["recipe"]["settings"]["precision"] == "fp16"
    reader.assert_finished()


def test_my_model_does_not_build(site):
    reader = Reader(site, "docs/guides/does-not-build.md")
    site.drop("bert.toml", "[profiles.default]\nbatch = [1, 1, 8]\ndims.sequence = [1, 128, 1024]")
    site.drop("bert.onnx", examples.bert())
    site.drop("flow.onnx", examples.flow())
    site.start().until("bert", state="failed")
    site.until("flow", state="failed")

    assert "partition = true" in reader.run("trtd status")
    reader.run("bert.toml")
    assert site.manifest("bert")["inputs"][0]["range"]["max"] == [8, 512]
    reader.run("partition")
    assert site.manifest("flow")["kind"] == "partitioned"
    printed = reader.run("trtd logs")
    assert "Node name: determinant" in printed
    assert "Target default: tensorrt-rtx" in printed
    reader.run("trtd rebuild")
    reader.assert_finished()


def figures_of(table):
    """The size, weights, activations and cosine in each row that `trtd compare` prints."""
    rows = "\n".join(re.findall(r"(?m)^(?:fp|int)\d+ .*", table))
    units = {"KiB": 1 << 10, "MiB": 1 << 20}
    sizes = [float(n) * units[unit] for n, unit in re.findall(r"([\d.]+) (.iB)", rows)]
    return sizes, [float(cosine) for cosine in re.findall(r"\d\.\d{6}", rows)]


def test_make_it_smaller(site):
    reader = Reader(site, "docs/guides/smaller.md")
    np.savez(site.models / "samples.npz", features=normal(24, 1024, seed=4))
    site.drop("ranker.onnx", examples.ranker())
    site.start().until("ranker", state="ready")
    first, large = site.entry("ranker"), site.engine("ranker").stat().st_size

    shown_sizes, shown_cosines = figures_of(reader.steps[0].shown)
    sizes, cosines = figures_of(reader.run("trtd compare"))
    assert (len(sizes), len(cosines)) == (12, 3)
    assert sizes == pytest.approx(shown_sizes, rel=0.1)
    assert cosines == pytest.approx(shown_cosines, abs=0.002)
    assert site.entry("ranker") == first

    reader.run('precision = "int8"')
    small = site.entry("ranker")
    assert site.engine("ranker").stat().st_size < large / 2
    assert site.builds_started == 1, "the fp32 engine alone"

    reader.run("0.999999")
    assert (site.entry("ranker"), site.row("ranker")["state"]) == (small, "failed")
    reader.assert_finished()


def test_ship_a_new_version(site):
    reader = Reader(site, "docs/guides/ship.md")
    np.savez(site.models / "samples.npz", features=normal(24, 1024, seed=4))
    versions = {"tuned": 0.002, "retrained": 1, "fixed": 0.004}
    for name, change in versions.items():
        (site.root / name).mkdir()
        (site.root / name / "ranker.onnx").write_bytes(examples.ranker(change).SerializeToString())
    site.drop("ranker.onnx", examples.ranker())
    site.start().until("ranker", state="ready")

    for step, served in (
        ("evaluate.sh", 0),
        ("check tuned", 0),
        ("check retrained", 0),
        ("cp tuned", versions["tuned"]),
        ("cp retrained", versions["tuned"]),
        ("trtd accept", versions["retrained"]),
        ("trtd rollback", versions["tuned"]),
        ("trtd unpin", versions["fixed"]),
    ):
        reader.run(step)
        assert serves(site, "ranker", examples.ranker(served)), step
    reader.assert_finished()


def test_serve_it(site, host):
    reader = Reader(site, "docs/guides/serve.md")
    serving = Interpreter(site.root / "serving", pycuda=True)
    site.drop("yolo11n.onnx", examples.yolo())
    reader.run("cat > trtd.toml")
    plan = site.engine("yolo11n").read_bytes()

    reader.python, executed = serving.python, len(serving.calls("execute"))
    site.env["PYTHONPATH"] = str(Path(trtd.__file__).parents[1])  # In place of `pip install`.
    reader.run("session.run")
    del site.env["PYTHONPATH"]
    assert len(serving.calls("execute")) == executed + 1

    def named(pattern):
        """The path that the page gives to the server."""
        return site.root / re.search(pattern, reader.text)[1]

    reader.run('"triton"')
    repository = named(r'--model-repository="\$PWD/(.+?)"')
    assert (repository / "yolo11n/1/model.plan").read_bytes() == plan

    reader.run('"ultralytics"')
    metadata, content = read_ultralytics(named(r'YOLO\("(.+?)"'))
    assert (metadata["task"], content) == ("detect", plan)

    reader.run('"onnxruntime"')
    attributes, content = read_wrapper(named(r'InferenceSession\("(.+?)"'))
    assert f'providers=["{attributes["source"].decode()}"]' in reader.text
    assert content == plan

    reader.run('"deepstream"')
    properties, content = read_nvinfer(named(r"config-file-path=(.+)"))
    assert (properties["labels"], content) == ([["person"], ["bicycle"]], plan)
    assert len(serving.calls("build")) == 1
    reader.assert_finished()


def test_upgrade_a_driver_or_tensorrt(site, host):
    reader = Reader(site, "docs/guides/upgrade.md")
    serving = Interpreter(site.root / "serving")
    first_step = steps_of((ROOT / "docs/guides/serve.md").read_text())[0].code
    configuration = re.search(r"(?s)<<'END'\n(.*)END\n", first_step)[1]
    configuration += '[[exports]]\nkind = "ultralytics"\ndirectory = "out/yolo"\n'
    site.config.write_text(configuration)
    site.drop("yolo11n.onnx", examples.yolo())
    site.start().until("yolo11n", state="ready")
    first = site.entry("yolo11n")

    reader.run("trtd pause")
    host.set(driver="580.65.06")
    site.restart()
    reader.run("trtd audit")
    assert (site.entry("yolo11n"), site.row("yolo11n")["loadable"]) == (first, True)
    assert site.builds_started == 0
    reader.run("trtd resume")
    assert site.manifest("yolo11n")["built_with"]["driver"] == "580.65.06"
    before = site.entry("yolo11n")

    (version,) = set(re.findall(r"tensorrt==([\d.]+)", reader.text))
    Interpreter(site.root / "serving-next", version)
    reader.run("--target next")
    assert site.entry("yolo11n") == before
    serving.set_version(version)
    reader.run("trtd explain")
    assert site.entry("yolo11n") == site.entry("yolo11n", "next") != before
    reader.run("sed -i")
    assert site.config.read_text() == configuration

    serving.set_version("10.13.3.9")  # "To go back"
    site.wait()
    assert (site.entry("yolo11n"), site.builds_started) == (before, 2)
    reader.assert_finished()


def test_run_a_fleet(site):
    reader = Reader(site, "docs/guides/fleet.md")
    site.config.unlink()
    (site.root / "resnet.onnx").write_bytes(scale_model().SerializeToString())

    reader.run("trtd keygen")
    reader.run("[remote]")
    reader.run("gpu-1/models")
    reader.run("gpu-2/models")
    reader.run("--fleet")
    reader.run("trtd import")

    slots = site.root.glob("*/engines/default/resnet@default")
    built = [json.loads((slot / "manifest.json").read_text()) for slot in slots]
    assert [(each["built_at"], each["files"]) for each in built] == 3 * [
        (built[0]["built_at"], built[0]["files"])
    ]
    reader.assert_finished()
