"""A real worker, run by hand in a job folder."""

import asyncio
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.harness.models import scale_model
from tests.harness.site import Site, eventually
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import TryLater
from trtd.launcher.folders import job_folder
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol

ENGINE = f"{protocol.OUT}/model.engine"
MODEL = "model/a.onnx"
LARGE = 1 << 30


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("built"))
    site.configure('[targets.default]\n[targets.cpu]\nbackend = "onnxruntime"')
    site.drop("a.onnx", scale_model())
    site.once()
    return site


def build(site, copy_in):
    """The engine's size."""
    recipe = msgspec.convert(site.manifest("a")["recipe"], Recipe)
    request = {"recipe": recipe.with_defaults(), "model": MODEL, "plugins": []}

    async def run():
        async with job_folder(site.state / "jobs") as folder, asyncio.timeout(90):
            (folder / protocol.OUT).mkdir()
            (folder / MODEL).parent.mkdir()
            child = Child(folder, Interpreter())
            await child.run("build", request, protocol.BuildResult, lambda: copy_in(folder))
            return (folder / ENGINE).stat().st_size

    return asyncio.run(run())


def pass_for(size, folder):
    """Put the model in, with a sparse file for the rest of its size."""
    (folder / MODEL).write_bytes(scale_model().SerializeToString())
    with (folder / MODEL).with_name("ballast").open("wb") as file:
        file.truncate(size)


def test_a_niced_worker_reads_no_file_before_the_copying_has_ended(built):
    async def copy_slowly(folder):
        (folder / MODEL).write_bytes(b"half a model")
        await asyncio.to_thread(eventually, (folder / protocol.PROGRESS).exists)
        await asyncio.sleep(0.3)  # Time enough to trip over the half.
        (worker,) = built.workers()
        assert os.getpriority(os.PRIO_PROCESS, worker) == min(os.nice(0) + 10, 19)
        pass_for(0, folder)

    assert build(built, copy_slowly) == built.engine("a").stat().st_size


def test_an_engine_is_not_loaded_before_the_copying_has_ended(built):
    recipe = msgspec.convert(built.manifest("a", "cpu")["recipe"], Recipe)
    request = {"recipe": recipe.with_defaults(), "library": recipe.library, "plugins": []}
    request |= {"engine": "entry/model.onnx", "run": "bounds", "runtime_cache": None}

    async def run():
        async with job_folder(built.state / "jobs") as folder, asyncio.timeout(90):

            async def copy_slowly():
                signs = (folder / protocol.PROGRESS, folder / protocol.RESULT)
                await asyncio.to_thread(eventually, lambda: any(map(Path.exists, signs)))
                await asyncio.sleep(0.3)  # Time enough to miss the file.
                shutil.copytree(built.entry("a", "cpu"), folder / "entry")

            child = Child(folder, Interpreter())
            return await child.run("run_engine", request, protocol.RunResult, copy_slowly)

    assert asyncio.run(run())["verified"] == "outputs"


def test_a_large_models_engine_is_streamed_out_whole(built):
    async def copy_in(folder):
        pass_for(LARGE, folder)

    assert build(built, copy_in) == built.engine("a").stat().st_size


@pytest.mark.parametrize("size", [0, LARGE])
def test_a_full_disk_is_not_blamed_on_the_model(built, size):
    async def copy_in(folder):
        pass_for(size, folder)
        (folder / ENGINE).symlink_to("/dev/full")

    with pytest.raises(TryLater, match="is full"):
        build(built, copy_in)
