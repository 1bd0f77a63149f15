"""Workers stay for the next model, and new weights repeat only what depends on them."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.harness.models import model_of, scale_model, tensor, unsupported_model
from tests.harness.site import Site, eventually, sha256
from trtd.base.audience import EVERYONE
from trtd.builds import workers
from trtd.builds.workspace import LINGER
from trtd.compiler.steps import WriteSample
from trtd.launcher.child import Child, Interpreter
from trtd.models.outline import outline_of


def published(site, name, model):
    site.drop(f"{name}.onnx", model)
    link = site.link(name)
    site.eventually(
        lambda: link.exists() and site.manifest(name)["recipe"]["model"] == sha256(model)
    )
    return site.manifest(name)


@pytest.fixture
def open_site():
    """Anyone may enter its folders, as they may not enter pytest's own."""
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Site(Path(root))) as site:
        site.root.chmod(0o755)
        yield site


def test_a_builder_stays_for_the_next_model_until_it_fails_or_a_library_changes(site):
    (packages := site.root / "packages").mkdir()
    site.env["PYTHONPATH"] = str(packages)
    site.configure("[build]\nrepair = false")
    published(site.start(), "a", scale_model(2))
    first = site.workers()
    published(site, "b", scale_model(3))
    assert site.workers() == first != []

    os.kill(first[0], signal.SIGSTOP)  # It takes effect when the worker next gets a core.
    site.eventually(lambda: "(stopped)" in Path(f"/proc/{first[0]}/status").read_text())
    published(site, "b", scale_model(5))
    site.eventually(lambda: first[0] not in site.workers())

    site.drop("bad.onnx", unsupported_model())
    site.until("bad", state="failed")
    site.eventually(lambda: not site.workers())

    published(site, "c", scale_model(4))
    assert site.workers()
    (packages / "new.py").touch()
    site.eventually(lambda: not site.workers())
    site.eventually(lambda: not any((site.state / "jobs").iterdir()))


def test_a_builder_that_saw_a_private_model_builds_no_other_users_engine(open_site):
    site = open_site
    published(site.start(), "open", scale_model(2))
    (first,) = site.workers()
    onnx.save(scale_model(3), staged := site.root / "staged")
    staged.chmod(0o600)
    staged.replace(site.models / "private.onnx")
    site.until("private", state="ready")
    assert len(set(site.workers()) - {first}) == 1


@pytest.mark.parametrize(
    ("limit", "value", "stays"),
    [("IDLE_SECONDS", 60, True), ("IDLE_SECONDS", 0, False), ("MOST_MEMORY", 1, False)],
)
def test_an_idle_worker_ends_when_it_is_old_or_large(tmp_path, monkeypatch, limit, value, stays):
    monkeypatch.setattr(workers, limit, value)
    (jobs := tmp_path / "jobs").mkdir()
    (tmp_path / "out").mkdir()

    async def run():
        pool = workers.WorkerPool(jobs, lambda: ())
        async with pool.worker("compiler", workers.Customer("a", 0, EVERYONE)) as worker:
            await Child(tmp_path, Interpreter(), resident=worker).perform(WriteSample())
        try:
            return worker.is_usable
        finally:
            await pool.dismiss()

    assert asyncio.run(run()) is stays
    assert list(jobs.iterdir()) == []


def test_a_workers_memory_does_not_grow_with_the_tensors_that_it_has_freed(site):
    nodes = [helper.make_node("Tanh", [f"x{n}"], [f"x{n + 1}"]) for n in range(40)]
    ends = ([tensor(f"x{n}", [1, 16, 128, 128])] for n in (0, len(nodes)))  # Of 1 MiB each.
    site.drop("a.toml", '[build]\nprecision = "fp16"')
    published(site.start(), "a", model_of(nodes, *ends))
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in site.workers()]
    assert max(int(re.search(r"VmHWM:\s*(\d+)", each)[1]) for each in statuses) >> 10 < 350


@pytest.mark.parametrize("batch", [1, "batch"])
def test_a_model_is_copied_once_however_long_it_is_queued(site, batch):
    ends = [tensor("x", [batch, 1024])], [tensor("y", [batch, 1024])]
    weights = {"w": np.eye(1024, dtype=np.float32)}
    model = model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], *ends, weights)

    def copies():
        """With a name or, in the spool, without one."""
        found = []
        unnamed = Path(f"/proc/{site.process.pid}/fd").iterdir()
        for path in [*unnamed, *(site.engines / ".store/sources").rglob("*.onnx")]:
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_size == model.ByteSize():
                    found.append(path)
        return found

    site.start().trtd("pause")
    site.drop("a.onnx", model)
    site.until("a", state="queued")
    time.sleep(LINGER + 1)
    (early,) = copies()
    with early.open("rb") as held:  # So that no new file gets its inode.
        site.trtd("resume")
        site.until("a", state="ready")
        (kept,) = copies()
        assert os.path.samestat(os.fstat(held.fileno()), kept.stat())


def shrinking(weight=1.0, scale=0.5, date="today"):
    """A 3x3 convolution of an image that `scale` has shrunk, so `scale` limits the least size."""
    nodes = [
        helper.make_node("Resize", ["x", "", "scales"], ["small"]),
        helper.make_node("Conv", ["small", "w", "b"], ["y"]),
    ]
    weights = {
        "scales": np.array([1, 1, scale, scale], np.float32),
        "w": np.full((2, 3, 3, 3), weight, np.float32),
        "b": np.full(2, weight, np.float32),
    }
    ends = [tensor("x", [1, 3, "height", "width"])], [tensor("y", [1, 2, "h", "w"])]
    model = model_of(nodes, *ends, weights)
    helper.set_model_props(model, {"date": date})
    return model


def test_new_weights_keep_their_shapes_without_an_analysis_unless_they_decide_them(site):
    first = published(site.start(), "a", shrinking())["recipe"]["shapes"]
    site.restart()
    assert published(site, "a", shrinking(2, date="tomorrow"))["recipe"]["shapes"] == first
    assert len(site.workers()) == 1, "only a builder was started"

    site.drop("a.onnx", shrinking(2, scale=1 / 64))
    site.eventually(lambda: len(site.events("building")) == 3)
    assert "-> 1x3x192x192 " in site.events("building")[-1]["reason"]


def test_new_weights_are_analysed_if_a_wider_range_is_served_than_was_chosen_for_the_old(site):
    def most(weight):
        return published(site, "a", shrinking(weight))["recipe"]["shapes"]["x"]["max"]

    site.start()
    *_, height, width = most(1)
    (sidecar := site.models / "a.toml").write_text(
        f"[profiles.default.dims]\nheight = [32, 224, {height + 8}]\nwidth = [32, 224, {width}]"
    )
    site.eventually(lambda: site.manifest("a")["recipe"]["shapes"]["x"]["max"][2] == height + 8)
    site.stop()
    sidecar.unlink()
    site.drop("a.onnx", shrinking(2))
    site.start()
    assert most(2)[2:] == [height + 8, width]


@pytest.mark.parametrize("lengths", ["given", "left out"])
def test_an_external_weight_with_no_length_hides_no_later_tensor_from_an_outline(tmp_path, lengths):
    def outline(row):
        weights = {"none": np.zeros(0, np.float32), "rows": np.array([row])}
        nodes = [
            helper.make_node("Concat", ["none", "x"], ["all"], axis=0),
            helper.make_node("Gather", ["all", "rows"], ["y"]),
        ]
        model = model_of(nodes, [tensor("x", [9])], [tensor("y", [1])], weights)
        (data := tmp_path / "data").unlink(missing_ok=True)
        options = {"location": data.name, "size_threshold": 0}
        onnx.save(model, path := tmp_path / "m", save_as_external_data=True, **options)
        if lengths == "left out":
            for each in model.graph.initializer:
                assert each.external_data.pop().key == "length"
            path.write_bytes(model.SerializeToString())
        return outline_of(path, [data.name], ())

    assert outline(1) != outline(2)


@pytest.mark.parametrize("is_external", [False, True])
def test_an_outline_leaves_out_only_the_float_weights_that_it_is_not_told_to_keep(
    tmp_path, is_external
):
    def outline(model, kept=()):
        (data := tmp_path / "data").unlink(missing_ok=True)
        options = {"location": data.name, "size_threshold": 0}
        onnx.save(model, path := tmp_path / "m", save_as_external_data=is_external, **options)
        return outline_of(path, [data.name] * is_external, kept)

    def indexing(row):
        node = helper.make_node("Gather", ["x", "rows"], ["y"])
        return model_of([node], [tensor("x", [9])], [tensor("y", [1])], {"rows": np.array([row])})

    padded = shrinking()
    padded.graph.node[1].attribute.append(helper.make_attribute("pads", [1] * 4))
    assert outline(shrinking()) == outline(shrinking(2, 0.25, "tomorrow")) != outline(padded)
    assert outline(shrinking(), ["scales"]) == outline(shrinking(2), ["scales"])
    assert outline(shrinking(), ["scales"]) != outline(shrinking(scale=0.25), ["scales"])
    assert outline(indexing(1)) != outline(indexing(2))


def test_a_worker_imports_sympy_only_when_it_is_used():
    code = """
import sys
from trtd.base.deferred_imports import import_onnx_ir
import_onnx_ir()
import onnx_ir, trtd.compiler.shapes.analysis
print("sympy.core" in sys.modules, (onnx_ir.SymbolicDim("n") + 1).evaluate({"n": 2}))
from sympy.core import Symbol
import sympy
print(sympy.Symbol is Symbol, type(sympy).__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["False", "3", "True", "module"]


def test_a_prepared_builder_loads_its_library_before_it_has_a_task(tmp_path):
    async def run():
        pool = workers.WorkerPool(tmp_path, lambda: ())
        await pool.prepare(
            workers.Builder("tensorrt-rtx", None), workers.Customer("a", 0, EVERYONE)
        )
        try:
            (maps,) = (Path(f"/proc/{each.process._process.pid}/maps") for each in pool._workers)
            await asyncio.to_thread(eventually, lambda: "libtensorrt_rtx" in maps.read_text())
        finally:
            await pool.dismiss()

    asyncio.run(run())
