"""Whether Triton may batch an engine. Where its manifest does not say, its model is examined."""

import asyncio
import contextlib

from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.builds.spec import BuildSpec, ChoosingShapes
from trtd.config.schema import Workers
from trtd.controller.desired import DesiredState, Unread
from trtd.exports.triton import pbtxt, profiles
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Crashed, Rejected, TryLater
from trtd.launcher.folders import job_folder
from trtd.launcher.time_limits import TimeLimits
from trtd.models import snapshots
from trtd.models.results import SourceModel
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.layout import Layout

TIMEOUT = 600.0
_CHECK, _FOLDER = "batch", "model"
_UNPROVED = "its outputs' first axis is not proved to be the batch"
_NO_MODEL = "its engine's model has since changed or gone, so its batch cannot be proved"


class BatchProofs:
    def __init__(self, layout: Layout) -> None:
        self._jobs_dir = layout.jobs
        self._entries = Entries(layout)
        self._rejected: dict[str, Verdict] = {}  # Not stored, so that a restart tries again.

    async def verdict(self, entry: Entry, desired: DesiredState) -> Verdict | None:
        """With an error if the engine's shapes allow batching, and it must not be batched.

        None while the model is yet to be read.
        """
        manifest = entry.manifest
        if not pbtxt.max_batch_size(profiles.inputs_of(manifest), manifest.outputs):
            return Verdict()
        if not profiles.takes_any_batch(manifest.profiles):
            return Verdict(error=profiles.UNEVEN_BATCHES)
        if manifest.batchable:
            return Verdict()
        if manifest.batchable is False:
            return Verdict(error=_UNPROVED)
        stored = await in_thread(self._entries.verdict, entry.id, _CHECK)
        if known := stored or self._rejected.get(entry.id):
            return known
        if isinstance(desired, Unread | ChoosingShapes) and not desired.stuck:
            return None
        if not isinstance(desired, BuildSpec) or desired.recipe.model != manifest.recipe.model:
            return Verdict(error=_NO_MODEL)
        return await self._prove(entry, desired.model)

    async def _prove(self, entry: Entry, model: SourceModel) -> Verdict | None:
        request = {
            "recipe": entry.manifest.recipe.with_defaults(),
            "model": f"{_FOLDER}/{snapshots.graph_name(model)}",
        }
        try:
            async with job_folder(self._jobs_dir) as folder, asyncio.timeout(TIMEOUT):
                await in_thread(snapshots.copy_model, model, folder / _FOLDER)
                limits = TimeLimits.for_analysis(model.size, Workers().timeout)
                child = Child(folder, Interpreter(), limits=limits)
                is_proved = await child.run("prove_batch", request, bool)
        except snapshots.SourceChanged:
            return None
        except (TryLater, Crashed, TimeoutError) as error:
            why = str(error).rstrip(".") or "it took too long"
            raise TrtdError(f"its batch cannot be examined now: {why}.") from None
        except Rejected as error:
            why = f"its batch could not be examined: {str(error).rstrip('.')}"
            self._rejected[entry.id] = Verdict(error=why)
            return self._rejected[entry.id]
        verdict = Verdict(error=None if is_proved else _UNPROVED)
        with contextlib.suppress(OSError):  # It is then worked out again.
            await in_thread(self._entries.save_verdict, entry.id, _CHECK, verdict)
        return verdict
