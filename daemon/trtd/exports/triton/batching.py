"""Whether Triton may batch an engine. Where its manifest does not say, its model is examined."""

import contextlib

from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Runner
from trtd.builds.spec import BuildSpec, ChoosingShapes
from trtd.compiler.steps import ProveBatch
from trtd.controller.desired import DesiredState, Unread
from trtd.exports.triton import pbtxt, profiles
from trtd.launcher.errors import Crashed, Rejected, Superseded, TryLater
from trtd.models.results import SourceModel
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.layout import Layout

_CHECK = "batch"
_UNPROVED = "its outputs' first axis is not proved to be the batch"
_NO_MODEL = "its engine's model has since changed or gone, so its batch cannot be proved"


class BatchProofs:
    def __init__(self, layout: Layout) -> None:
        self._entries = Entries(layout)
        self._rejected: dict[str, Verdict] = {}  # Not stored, so that a restart tries again.

    async def verdict(self, entry: Entry, desired: DesiredState, runner: Runner) -> Verdict | None:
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
        return await self._prove(entry, desired.model, runner)

    async def _prove(self, entry: Entry, model: SourceModel, runner: Runner) -> Verdict | None:
        try:
            async with runner.analysis(model, JobStatus()) as turn:
                recipe = entry.manifest.recipe.with_defaults()
                is_proved = await turn.run(ProveBatch(model=turn.source, recipe=recipe))
        except Superseded:
            return None
        except (TryLater, Crashed) as error:
            why = str(error).rstrip(".")
            raise TrtdError(f"its batch cannot be examined now: {why}.") from None
        except Rejected as error:
            why = f"its batch could not be examined: {str(error).rstrip('.')}"
            self._rejected[entry.id] = Verdict(error=why)
            return self._rejected[entry.id]
        verdict = Verdict(error=None if is_proved else _UNPROVED)
        with contextlib.suppress(OSError):  # It is then worked out again.
            await in_thread(self._entries.save_verdict, entry.id, _CHECK, verdict)
        return verdict
