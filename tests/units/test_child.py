"""A worker starts while its model is still being copied in, and gives way to all else."""

import asyncio
import os

import msgspec

from tests.harness.models import scale_model
from tests.harness.site import eventually
from trtd.builds.child import Child, Interpreter
from trtd.builds.folders import job_folder
from trtd.recipes.recipe import Recipe
from trtd.worker import protocol


def test_a_niced_worker_reads_no_file_before_the_copying_has_ended(site):
    site.drop("a.onnx", scale_model())
    site.once()
    recipe = msgspec.convert(site.manifest("a")["recipe"], Recipe)

    async def build():
        async with job_folder(site.state / "jobs") as folder:
            model, ended_early = folder / "a.onnx", []

            async def copy_slowly():
                model.write_bytes(b"half a model")
                await asyncio.to_thread(eventually, (folder / protocol.PROGRESS).exists)
                await asyncio.sleep(0.3)  # Time enough to trip over the half.
                ended_early.append((folder / protocol.RESULT).exists())
                (worker,) = site.workers()
                assert os.getpriority(os.PRIO_PROCESS, worker) == min(os.nice(0) + 10, 19)
                model.write_bytes(scale_model().SerializeToString())

            (folder / protocol.OUT).mkdir()
            request = {"recipe": recipe.spelt_out(), "model": model.name, "plugins": []}
            child = Child(folder, Interpreter())
            async with asyncio.timeout(90):
                made = await child.run("build", request, protocol.Made, meanwhile=copy_slowly)
            return ended_early, [binding["name"] for binding in made["inputs"]]

    assert asyncio.run(build()) == ([False], ["x"])
