"""A target's TensorRT is upgraded, downgraded, too old or briefly gone."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

from tests.harness.models import scale_model, split_weights
from tests.harness.site import sha256
from tests.standins.installed import NEW_RTX, OLD_RTX, header_version, install_rtx, oldest_python
from trtd.base.disk import RACY_SECONDS


@pytest.fixture
def pip_install(tmp_path):
    """Installs a release of the real tensorrt-rtx in tmp_path/serving."""
    return lambda version: install_rtx(tmp_path / "serving", version)


def test_a_pip_upgrade_rebuilds_all_but_what_a_second_target_built_ahead(
    site, pip_install, tmp_path
):
    def versions():
        return {header_version(site.engine(name)) for name in models}

    models = ("a", "b", "ahead")
    pip_install(OLD_RTX)
    site.configure(
        f'[targets.default]\npython = "{tmp_path}/serving/bin/python"\n'
        f'[targets.next]\nexpect_version = "{NEW_RTX}"\n'
        '[[overrides]]\nmatch = "[ab]"\ntargets = ["default"]',
        rescan="1s",
    )
    for factor, name in enumerate(models):
        site.drop(f"{name}.onnx", scale_model(factor))
    site.start().wait()
    before = [site.entry(name) for name in models]
    assert (versions(), site.builds_started) == ({OLD_RTX}, 4)

    pip_install(NEW_RTX)
    site.eventually(lambda: versions() == {NEW_RTX})
    assert sorted((event["slot"], event["reason"]) for event in site.events("building")[4:]) == [
        (f"default/{name}@default", f"library {OLD_RTX} -> {NEW_RTX}") for name in ("a", "b")
    ]
    assert site.entry("ahead") == site.entry("ahead", "next")

    pip_install(OLD_RTX)
    site.eventually(lambda: versions() == {OLD_RTX})
    assert ([site.entry(name) for name in models], site.builds_started) == (before, 6)


def test_what_is_served_survives_a_pip_upgrade_whatever_the_models_folder_holds(
    site, pip_install, tmp_path
):
    def serving():
        found = {name: site.manifest(name)["recipe"] for name in first}
        versions = {name: header_version(site.engine(name)) for name in first}
        return {name: (recipe["model"], versions[name]) for name, recipe in found.items()}

    graph, weights = split_weights(scale_model(5), "gone.data")
    first = {"pinned": scale_model(1), "held": scale_model(2), "failed": scale_model(3)}
    first |= {"later": scale_model(4), "gone": graph}
    pip_install(OLD_RTX)
    site.configure(
        f'[targets.default]\npython = "{tmp_path}/serving/bin/python"\n'
        '[build]\non_interface_change = "hold"'
    )
    site.drop("gone.data", weights)
    site.drop("held.toml", "[profiles.default]\nbatch = [1, 2, 3]")
    for name, model in first.items():
        site.drop(f"{name}.onnx", model)
    site.start().wait()
    for name in ("pinned", "later"):
        site.drop(f"{name}.onnx", scale_model(9))
    site.wait()
    site.trtd("rollback", "pinned")
    site.drop("held.toml", "[profiles.default]\nbatch = 1")
    site.drop("held.onnx", scale_model(2, ("batch", 32)))
    site.drop("failed.onnx", b"not a model")
    for name in ("gone.onnx", "gone.data"):
        (site.models / name).unlink()
    site.until("held", held=True)
    site.stop()
    ranges = site.manifest("held")["inputs"]

    pip_install(NEW_RTX)
    plan = json.loads(site.trtd("run", "--once", "--dry-run", "--json", expect=1).stdout)["steps"]
    site.start().wait("--usable")
    site.until("gone", loadable=True)
    moved = site.trtd("rollback", "later").stdout

    assert serving() == {name: (sha256(model), NEW_RTX) for name, model in first.items()}
    assert f"built again since its engine was built with tensorrt-rtx {OLD_RTX}" in moved
    assert site.manifest("held")["inputs"] == ranges
    assert site.until("held", held=True)["loadable"]
    assert (site.row("pinned")["state"], site.row("failed")["state"]) == ("pinned", "failed")
    assert all(site.engine(name).stat().st_mode & 0o004 for name in first), "consumers may read it"
    rebuilt = {step["model"] for step in plan if re.match("the (pinned|served)", step["reason"])}
    assert rebuilt == {"pinned", "held", "failed", "gone"}
    assert [step["model"] for step in plan if step["action"] == "retire"] == ["gone"]


def test_a_changed_library_is_noticed_within_a_rescan_and_makes_usable_wait(site, host, classic):
    host.set(driver="580.65.06")
    site.configure(classic.target(), rescan="0.5s")
    site.drop("a.onnx", scale_model())
    # A new library is probed again, and a probe under way would meet half of the uninstall.
    time.sleep(RACY_SECONDS)
    site.start().until("a", state="ready")
    first = site.entry("a")

    # The test's own tensorrt-rtx is in sight all along, and `auto` must not fall back on it.
    classic.uninstall()
    assert "tensorrt is not installed" in site.eventually(lambda: site.target()["problem"])
    assert (site.target()["backend"], site.row("a")["serving"]) == ("tensorrt", "current")

    classic.misbehave(hold_builds=True)
    classic.set_version("10.16.1.11", cuda=13)
    row = site.until("a", state="building", serving="stale", loadable=False)
    assert row["reason"] == "library 10.13.3.9 -> 10.16.1.11, cuda 12 -> 13"
    assert "Timed out" in site.trtd("wait", "--usable", "--timeout", "0.2s", expect=1).stderr
    table = [line.split() for line in site.trtd("explain", "a").stdout.splitlines()]
    assert ["*", "library", "10.13.3.9", "10.16.1.11"] in table
    assert ["backend", "tensorrt", "same"] in table
    assert site.entry("a") == first

    classic.release()
    site.wait("--usable")
    assert header_version(site.engine("a")) == "10.16.1.11"
    assert classic.calls("build")[-1].timing_records == []


def test_with_no_daemon_only_a_real_change_of_the_library_counts(site, classic):
    site.drop("a.onnx", scale_model())
    site.once()
    classic.library.chmod(0o555)
    (site.root / "second-name").hardlink_to(classic.library)
    classic.library.touch()
    site.trtd("path", "a", "--usable")

    before = classic.library.stat()
    classic.set_version("10.13.3.8")
    os.utime(classic.library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert classic.library.stat().st_size == before.st_size
    assert "the library changed" in site.trtd("path", "a", "--usable", expect=1).stderr


def test_an_unexpected_version_is_a_problem_and_not_a_rebuild(site, classic):
    site.configure(classic.target(expect_version="10.13"))
    site.drop("a.onnx", scale_model())
    assert site.once() == 1
    first = site.entry("a")

    classic.set_version("10.16.1.11")
    assert site.once(expect=1) == 0
    assert 'is 10.16.1.11, but expect_version is "10.13"' in site.target()["problem"]
    assert (site.entry("a"), site.row("a")["loadable"]) == (first, False)


def test_a_library_whose_wheel_is_half_installed_gives_no_recipe(site, classic):
    [record] = classic.library.parent.parent.glob("tensorrt_cu12_libs-*.dist-info")
    shutil.rmtree(record)
    site.drop("a.onnx", scale_model())
    assert "only partly installed" in site.trtd("run", "--once", expect=1).stderr
    assert classic.calls() == []


def test_tensorrt_8_is_refused(site, classic):
    classic.set_version("8.6.1.6")
    site.drop("a.onnx", scale_model())
    assert "8.6.1.6 is too old. Install TensorRT 10" in site.trtd("run", "--once", expect=1).stderr
    assert classic.calls() == []


def test_a_target_needs_only_python_3_10_and_tensorrt(site):
    python = oldest_python()
    assert subprocess.run([python, "-c", "import numpy"], capture_output=True).returncode == 1
    site.configure(f"[targets.default]\npython = {json.dumps(str(python))}")
    site.drop("a.toml", '[build]\nprecision = "fp16"')
    site.drop("a.onnx", scale_model())
    site.once()
    assert header_version(site.engine("a")) == NEW_RTX
