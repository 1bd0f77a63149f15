"""`--json`, and the formats, settings and trtexec flags of `build`."""

import json
import os
import subprocess
import tomllib
from pathlib import Path
from unittest.mock import Mock

import click
import pytest
from click.testing import CliRunner

from tests.exports.consumers import READERS, entry_of, read_nvinfer, yolo_model
from tests.harness.models import scale_model, sequence_model
from tests.harness.site import TRTD
from trtd.base.errors import ConfigError
from trtd.cli.build_settings import merged, parse_setting
from trtd.cli.delivery import Delivery
from trtd.cli.group import trtd
from trtd.cli.trtexec import parse_pools
from trtd.config.build import BuildConfig, Calibration


def as_json(site, *arguments, expect=0):
    result = json.loads(site.trtd(*arguments, "--json", expect=expect).stdout)
    assert result["schema"] == 1
    return result


def test_each_command_prints_one_object(site):
    site.drop("a.onnx", scale_model())
    (step,) = as_json(site, "run", "--once", "--dry-run", "models/a.onnx")["steps"]
    assert (step["model"], step["action"]) == ("a", "build")
    site.drop("b.onnx", b"")
    once = as_json(site, "run", "--once", expect=1)
    assert (once["ok"], [row["state"] for row in once["engines"]]) == (False, ["ready", "failed"])

    a, b = as_json(site, "explain", "a", "b")["engines"]
    assert (a["manifest"], b["manifest"]) == (site.manifest("a"), None)
    assert "built" in [event["kind"] for event in a["history"]]
    assert "Did you mean" in as_json(site, "explain", "aa", expect=1)["error"]

    doctor = as_json(site, "doctor", expect=None)
    assert {"level": "ok", "text": f"2 models in {site.models}"} in doctor["findings"]

    seen = as_json(site, "inspect", site.drop("c.onnx", sequence_model()))
    assert seen["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", "sequence", 64]}]
    assert {a["name"]: a["range"] for a in seen["axes"]}["sequence"] == [1, 128, 2048]
    assert tomllib.loads(seen["sidecar"])["profiles"]["default"]["batch"] == [1, 1, 512]


def test_a_pasted_trtexec_command_builds_with_its_settings(site):
    site.drop("a.onnx", scale_model())
    pasted = (
        "--onnx=models/a.onnx --saveEngine=out/a.plan --shapes=x:4x64 --fp16 --noTF32 "
        "--memPoolSize=workspace:512 --builderOptimizationLevel=5 --skipInference"
    )
    (built,) = as_json(site, "build", *pasted.split(), "--set", "sparse_weights=true")["engines"]
    recipe = built["manifest"]["recipe"]
    expected = {"precision": "fp16", "tf32": False, "workspace": 512 << 20, "sparse_weights": True}
    assert recipe["settings"].items() >= expected.items()
    assert recipe["shapes"]["x"]["max"] == [4, 64]
    assert "optimization_level has no effect" in str(built["notes"])
    assert (built["path"], built["warnings"]) == (str(site.root / "out/a.plan"), [])

    said = site.trtd("build", "--onnx", "models/a.onnx", "--int8", "--fp16", expect=1).stderr
    assert ("--fp16 has no effect beside --int8" in said, "--calibration" in said) == (True, True)


def test_build_writes_each_format_and_warns_of_an_rtx_plan(site):
    model, plans = site.drop("a.onnx", yolo_model()), set()
    for kind, output in zip(READERS, ("x/y/a.engine", "z/wrapper.onnx", "ds/new"), strict=True):
        done = site.trtd("build", model, "--format", kind, "-o", output)
        assert done.stdout == (f"{output}/a.txt\n" if kind == "deepstream" else f"{output}\n")
        assert ("loads classic TensorRT plans" in done.stderr) == (kind != "onnxruntime")
        plans.add(READERS[kind](site.root / done.stdout.strip())[1])
    assert [plan[:4] for plan in plans] == [b"vtrt"]


def test_where_the_files_of_a_format_go(tmp_path, monkeypatch):
    def deliver(format, output):
        return Delivery(Path("a.onnx"), output, format).deliver(entry, "a", False)

    entry = entry_of(tmp_path / "store")
    monkeypatch.chdir(tmp_path)
    Path("a.onnx").write_text("the model")
    assert deliver("onnxruntime", None)[-1] == Path("a_ctx.onnx")
    assert deliver("deepstream", "one/infer.txt")[-1] == Path("one/infer.txt")
    plan, _, config = deliver("deepstream", "two/b.engine")
    assert (str(plan), read_nvinfer(config)[1]) == ("two/b.engine", b"plan")
    assert deliver("plan", os.devnull) == [Path(os.devnull)]

    Path("notes.txt").write_text("mine")
    for format, output in (("onnxruntime", "a.onnx"), ("deepstream", "notes.engine")):
        with pytest.raises(ConfigError, match="another --output"):
            deliver(format, output)
    assert (Path("a.onnx").read_text(), Path("notes.txt").read_text()) == ("the model", "mine")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--calib=cache.bin", "--calibration"),
        ("--best", "--precision"),
        ("--sparsity=enable", "--set sparse_weights=true"),
        ("--avgRuns=100", "does not time it"),
        ("--memPoolSize=workspace:64,dlaSRAM:1", "only workspace"),
        ("--builderOptimizationLevel=6", "0<=x<=5"),
        ("--fp16 --precision int8", "--precision and --fp16 disagree"),
        ("--bf16 --set precision=fp8", "--bf16 and --set precision disagree"),
        ("--noTF32 --set tf32=true", "--noTF32 and --set tf32 disagree"),
        ("--set verify=1 --set verify.min_cosine=0.5", "disagree about verify"),
        ("--set precison=fp16", 'Did you mean "precision"?'),
        ("--set tf32=maybe", "true or false"),
        ("--set tf32", "KEY=VALUE"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_a_cure(site, flags, words):
    model = site.drop("a.onnx", scale_model())
    done = CliRunner().invoke(trtd, ["build", str(model), "--json", *flags.split()], env=site.env)
    assert words in json.loads(done.stdout)["error"]
    assert (done.exit_code, words in done.stderr) == (2, True), done.output


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["precision=FP16", "tf32=False"], {"precision": "fp16", "tf32": False}),
        (['build.precision = "fp16"'], {"precision": "fp16"}),
        (
            ["optimization-level=5", "workspace=1GiB"],
            {"optimization_level": 5, "workspace": 1 << 30},
        ),
        (["keep_fp32=/head/*,12"], {"keep_fp32": ("/head/*", "12")}),
        (['keep_fp32=["a,b"]'], {"keep_fp32": ("a,b",)}),
        (["keep_fp32=[a, b]"], {"keep_fp32": ("a", "b")}),
        (["compute_capabilities=8.6,89"], {"compute_capabilities": (86, 89)}),
        (
            ["calibration.data=/d/x.npz", 'calibration={method="entropy"}'],
            {"calibration": Calibration(Path("/d/x.npz"), "entropy")},
        ),
    ],
)
def test_set_takes_values_as_people_type_them(typed, expected):
    assert merged(map(parse_setting, typed)) == BuildConfig(**expected)


@pytest.mark.parametrize("size", ["2048", "2048M", "2048MiB", "2G", "2048.0"])
def test_a_pools_size_is_in_mib_unless_it_has_a_unit(size):
    assert parse_pools(f"workspace:{size}") == 2 << 30


def commands_with_json():
    context = click.Context(trtd)
    commands = (trtd.get_command(context, name) for name in trtd.list_commands(context))
    return [each for each in commands if any("--json" in param.opts for param in each.params)]


@pytest.mark.parametrize("command", commands_with_json(), ids=lambda command: command.name)
def test_however_a_command_fails_it_prints_one_object(site, monkeypatch, command):
    def error_of(*words, code):
        done = CliRunner().invoke(trtd, words, env=site.env)
        result = json.loads(done.stdout)
        assert (done.exit_code, result["schema"]) == (code, 1), done.output
        return result["error"]

    def raising(error):
        monkeypatch.setattr(command, "callback", Mock(side_effect=error))

    site.config.write_text("not TOML")
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    words = [command.name, "--json", *(["--once"] if command.name == "run" else [])]
    words += [str(site.drop("a.onnx", b"")) for each in arguments if each.required]

    assert "--bogus" in error_of(*words, "--bogus", code=2)
    assert "--config" in error_of(*words, "--config", code=2)
    assert "--json" in error_of("--json", *words, code=2)
    if command.name not in ("doctor", "inspect"):  # One lists it as a fault, and one reads none.
        assert "trtd.toml" in error_of(*words, "--config", str(site.config), code=2)
    raising(KeyError("oops"))
    assert "oops" in error_of(*words, code=1)
    raising(KeyboardInterrupt())
    assert error_of(*words, code=1) == "Interrupted."


def test_json_is_printed_for_a_command_that_lacks_the_flag_and_after_a_signal(site, valve):
    assert "--json" in as_json(site, "path", "a", expect=2)["error"]
    assert 'Did you mean "status"?' in as_json(site, "stauts", expect=2)["error"]
    model = site.drop("a.onnx", scale_model())
    assert "-o a file" in as_json(site, "build", model, "-o", "/dev/stdout", expect=2)["error"]
    valve.hold()
    command = [TRTD, "run", "--once", "--json"]
    with subprocess.Popen(command, cwd=site.root, env=site.env, stdout=subprocess.PIPE) as once:
        site.eventually(valve.started)
        once.terminate()
        assert json.loads(once.stdout.read())["error"] == "Interrupted."
