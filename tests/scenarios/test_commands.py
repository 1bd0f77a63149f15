import contextlib
import json
import os
import subprocess
import sys
import tomllib

import click
import pytest

from tests.harness.models import scale_model, sequence_model, shape_tensor_model
from tests.harness.site import Site
from tests.precision.graphs import text_model
from trtd.cli.group import trtd


def test_status_and_path_work_with_the_daemon_up_and_down(site):
    site.drop("vision/a.onnx", scale_model())
    site.start().wait()
    report = json.loads(site.trtd("status", "--json").stdout)
    path = str(site.engines / "default/vision/a@default/model.engine")

    assert report["schema"] == 1
    daemon = {"running": True, "pid": site.process.pid, "paused": False, "builds_started": 1}
    assert report["daemon"].items() >= {**daemon, "cache_hits": 0}.items()
    target = {"name": "default", "backend": "tensorrt-rtx", "driver_version": None, "gpu": None}
    assert report["targets"][0].items() >= {**target, "problem": None}.items()
    assert report["engines"] == [
        {
            "target": "default",
            "model": "vision/a",
            "profile": "default",
            "state": "ready",
            "serving": "current",
            "loadable": True,
            "path": path,
            "reason": None,
            "error": None,
            "key": site.manifest("vision/a")["key"],
            "notes": ["no profile is configured, so batch = [1, 1, 8]"],
            "retiring": False,
            "progress": None,
            "precision": "fp32",
            "accuracy": None,
        }
    ]
    assert site.trtd("path", "vision/a", "--resolve").stdout.strip() == os.path.realpath(path)

    site.stop()
    (site.models / "vision/a.onnx").touch()
    assert "trtd is not running" in site.trtd("status", "--check").stdout
    assert site.trtd("path", "vision/a").stdout == path + "\n"
    for command in (["wait"], ["rebuild", "--all"], ["audit"], ["pause"]):
        assert "trtd run" in site.trtd(*command, expect=3).stderr


def test_with_the_daemon_down_changes_since_are_not_taken_for_current(site):
    site.drop("a.onnx", scale_model())
    site.once()

    site.drop("new.onnx", scale_model())
    assert site.row("new")["reason"] == "trtd has not seen it yet"
    site.trtd("status", "--check", expect=1)
    site.drop("a.toml", "[profiles.default]\nbatch = 2")
    assert "a.toml changed" in site.trtd("path", "a", expect=1).stderr
    site.trtd("path", "a", "--usable")
    (site.models / "a.toml").unlink()
    site.configure('[build]\nworkspace = "1GiB"')
    assert "configuration changed" in site.trtd("path", "a", expect=1).stderr


def test_commands_find_a_daemon_that_was_started_with_flags(site, tmp_path):
    site.config.unlink()
    site.drop("a.onnx", scale_model())
    site.env["TRTD_STATE"] = str(site.state)
    site.start("--models", "models", "--engines", "engines", "--backend", "tensorrt-rtx")
    del site.env["TRTD_STATE"]

    site.trtd("wait", cwd=tmp_path)
    assert site.trtd("path", "a", cwd=tmp_path).stdout.strip() == str(site.engine("a"))


def test_a_configuration_here_beats_another_projects_daemon(site, tmp_path):
    site.drop("a.onnx", scale_model())
    site.once()
    other = Site(tmp_path / "other")
    other.config.unlink()
    other.env = site.env
    other.drop("a.onnx", scale_model())
    with contextlib.closing(other.start("--models", "models", "--engines", "engines")):
        assert site.trtd("path", "a").stdout == f"{site.engine('a')}\n"


def test_a_reader_checks_the_engine_where_it_has_the_folder_mounted(site):
    site.drop("a.onnx", scale_model())
    site.once()
    site.engines = site.engines.rename(site.root / "mounted")
    site.env["TRTD_ENGINES"] = str(site.engines)
    assert site.trtd("path", "a").stdout == f"{site.engine('a')}\n"

    os.truncate(site.engine("a"), 10)
    assert "damaged" in site.trtd("path", "a", "--usable", expect=1).stderr
    site.trtd("status", "--check", expect=1)


def test_the_configuration_is_found_in_order_and_named_before_or_after(site, tmp_path):
    def complaint(*arguments, **variables):
        return site.trtd(*arguments, expect=2, env=site.env | variables).stderr

    user = site.root / "home/trtd/config.toml"
    user.parent.mkdir(parents=True)
    files = {"flag": tmp_path / "f", "variable": tmp_path / "v", "here": site.config, "user": user}
    for name, path in files.items():
        path.write_text(f"{name} = 1")
    variable = {"TRTD_CONFIG": str(files["variable"])}

    assert '"flag"' in complaint("--config", files["flag"], "status", **variable)
    assert '"flag"' in complaint("status", "--config", files["flag"], **variable)
    assert '"variable"' in complaint("status", **variable)
    assert '"here"' in complaint("status")
    site.config.unlink()
    assert '"user"' in complaint("status")


def test_rebuild_builds_past_the_store_and_keeps_the_old_entry(site):
    site.drop("a.onnx", scale_model(2))
    site.drop("b.onnx", scale_model(3))
    site.start().wait()
    a, b = site.entry("a"), site.entry("b")

    site.trtd("rebuild", "a", "--wait")
    assert (site.entry("a") != a, a.exists(), site.entry("b")) == (True, True, b)
    assert "Rebuilding 0 slots" in site.trtd("rebuild", "--stale").stderr
    site.trtd("rebuild", "--all", "--wait")
    assert site.builds_started == 5
    assert "a rebuild was asked for" in site.trtd("explain", "a").stdout
    assert site.row("a")["reason"] is None
    assert site.trtd("logs", "a").stdout.count("build with tensorrt-rtx") == 3
    site.trtd("rebuild", expect=2)
    assert 'Did you mean "a"?' in site.trtd("rebuild", "aa", expect=1).stderr

    newest = site.entry("a")
    site.drop("copy.onnx", scale_model(2))
    site.wait()
    assert site.entry("copy") == newest


def test_waiting_times_out_with_what_is_still_to_do(site, valve):
    valve.hold()
    site.drop("a.onnx", scale_model())
    assert "Timed out" in site.trtd("run", "--once", "--timeout", "1s", expect=1).stderr
    assert site.workers() == []

    site.start().until("a", state="building")
    said = site.trtd("wait", "--timeout", "100ms", expect=1).stderr
    assert ("Timed out" in said, "building" in said) == (True, True)


def test_run_once_builds_only_what_is_selected_and_a_dry_run_nothing(site):
    assert "No models" in site.trtd("run", "--once", expect=1).stderr
    site.drop("a.onnx", scale_model(2))
    site.drop("b.onnx", scale_model(3))
    site.drop("broken.onnx", b"")
    assert site.once("a") == 1

    site.drop("c.onnx", scale_model(2))
    before = sorted(site.engines.rglob("*"))
    plan = site.trtd("run", "--once", "--dry-run", expect=1).stdout
    assert [line.split()[0] for line in plan.splitlines()] == ["keep", "build", "fail", "reuse"]
    assert sorted(site.engines.rglob("*")) == before


def test_build_takes_either_spelling_of_shapes_and_shares_the_daemons_cache(site):
    site.config.unlink()
    model = site.drop("a.onnx", sequence_model())
    assert "--dim" in site.trtd("build", model, "--batch", "2", expect=1).stderr
    assert (
        'no dynamic axis "sequins"'
        in site.trtd("build", model, "--dim", "sequins=4", expect=1).stderr
    )

    ours = site.trtd("build", model, "--batch", "1,2,4", "--dim", "sequence=1,8,16")
    shapes = ["--minShapes=x:1x1x64", "--optShapes=x:2x8x64", "--maxShapes='x':4x16x64"]
    theirs = site.trtd("build", model, *shapes, "-o", "out/plan")
    assert (ours.stdout, "Built in" in ours.stderr) == ("a.engine\n", True)
    assert (theirs.stdout, "in the cache" in theirs.stderr) == ("out/plan\n", True)
    assert (site.root / "a.engine").read_bytes() == (site.root / "out/plan").read_bytes()
    site.trtd("build", model, *shapes, "-o", model, expect=2)

    site.drop("a.toml", "[profiles.default]\nbatch = [1, 2, 4]\ndims.sequence = [1, 8, 16]")
    site.engines = site.root / "home/trtd/engines"
    assert site.once("--models", site.models) == 0
    site.drop("a.toml", "[profiles.default]\nbatch = 7\ndims.sequence = [1, 8, 16]")
    assert "in the cache" in site.trtd("build", model, "--batch", "1,2,4").stderr


def test_build_takes_shapes_from_flags_beside_a_fixed_input(site):
    graph = text_model("g (float[n, 4] x, float[1] k) => (float[n, 4] y) { y = Mul(x, k) }")
    site.drop("a.toml", "[build]\nfixed.k = 2.0")
    assert site.trtd("build", site.drop("a.onnx", graph), "--batch", "1,2,4").stdout == "a.engine\n"


def test_build_follows_a_sidecar_and_takes_trtexecs_shape_tensor_values(site):
    model = site.drop("a.onnx", scale_model())
    site.drop("a.toml", "[profiles.one]\nbatch = 1\n[profiles.two]\nbatch = 2")
    assert site.trtd("build", model, "-o", "out/").stdout == "out/a@one.engine\nout/a@two.engine\n"
    assert site.trtd("build", model, "--profile", "two").stdout == "a.engine\n"

    model = site.drop("grow.onnx", shape_tensor_model())
    site.trtd(
        "build", model, "--minShapes=size:1x1", "--optShapes=size:2x2", "--maxShapes=size:4x4"
    )


def test_inspect_lists_inputs_and_prints_a_valid_sidecar(site):
    text = site.trtd("inspect", site.drop("a.onnx", sequence_model())).stdout

    assert "x  float32  [batch, sequence, 64]" in text
    profile = {"batch": [1, 1, 512], "dims": {"sequence": [1, 128, 2048]}}
    assert tomllib.loads(text) == {"profiles": {"default": profile}}
    assert "empty" in site.trtd("inspect", site.drop("b.onnx", b""), expect=1).stderr


@pytest.mark.parametrize("name", trtd.list_commands(click.Context(trtd)))
def test_every_commands_help_has_an_example(name):
    command = trtd.get_command(click.Context(trtd), name)
    assert f"trtd {name}" in command.help.partition("Example")[2]


def test_version_and_completion(site):
    site.drop("vision/a.onnx", scale_model())
    site.once()

    assert site.trtd("--version").stdout.startswith("trtd 0.")
    asking = {"_TRTD_COMPLETE": "bash_complete", "COMP_WORDS": "trtd path vi", "COMP_CWORD": "2"}
    assert site.trtd(env=site.env | asking).stdout == "plain,vision/a\n"


def test_a_targets_problem_is_told_to_whoever_waits_or_asks_for_a_path(site):
    site.drop("a.onnx", scale_model())
    site.start().wait()
    site.configure('[targets.default]\npython = "/no/such/python"')
    site.trtd("reload")

    for command, code in (("wait", 0), ("path a", 0), ("wait --usable --timeout 0.1s", 1)):
        assert site.trtd(*command.split(), expect=code).stderr.count("/no/such/python") == 1


def test_build_puts_a_saved_graph_in_the_same_place_each_time(site):
    command = ["build", site.drop("a.onnx", scale_model()), "--backend", "onnxruntime", "-o", "out"]
    assert {site.trtd(*command).stdout for _ in range(2)} == {"out/a.optimized/model.onnx\n"}


def test_help_groups_the_commands_and_cuts_no_summary_short(site):
    text = site.trtd("--help").stdout
    daily = text.partition("Daily use:\n")[2].partition("\n\n")[0].splitlines()
    assert [line.split()[0] for line in daily] == ["run", "status", "explain", "build", "path"]
    assert not [line for line in text.splitlines()[1:] if "..." in line]


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("trtd.cli.status", ["asyncio", "rich", "structlog", "sqlite3", "onnx", "numpy"]),
        ("trtd.cli.path", ["asyncio", "rich", "structlog", "trtd.client", "difflib"]),
        ("trtd.cli.wait", ["asyncio", "rich", "structlog"]),
        ("trtd.cli.run", ["onnx", "numpy", "onnxruntime", "tensorrt_rtx", "pynvml", "rich"]),
    ],
)
def test_commands_do_not_import_what_they_do_not_need(module, heavy):
    code = f"import sys, {module}; print(*[name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
