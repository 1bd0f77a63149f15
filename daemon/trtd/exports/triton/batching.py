"""Whether Triton may join requests to an engine: the outputs must split, and no rows may mix."""

import contextlib

from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Runner, Turn
from trtd.builds.spec import BuildSpec, ChoosingShapes
from trtd.compiler.steps import CompareRows, ProveBatch
from trtd.controller.desired import DesiredState, Unread
from trtd.exports.triton import pbtxt, profiles
from trtd.launcher.errors import Crashed, Overran, Rejected, Superseded, TryLater
from trtd.models.results import SourceModel
from trtd.runtime import protocol
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest

_CHECK = "rows"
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
        if not (most := pbtxt.max_batch_size(profiles.inputs_of(manifest), manifest.outputs)):
            return Verdict()
        if not profiles.takes_any_batch(manifest.profiles):
            return Verdict(error=profiles.UNEVEN_BATCHES)
        # The proof of a freed batch has already compared it with its rows, run apart.
        is_freed = any(repair.name == "batch" for repair in manifest.repairs)
        if manifest.batchable and (most == 1 or is_freed):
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
                verdict = Verdict(error=await _fault(entry.manifest, turn))
        except Superseded:
            return None
        except (Rejected, Overran) as error:
            why = f"its batch could not be examined: {str(error).rstrip('.')}"
            self._rejected[entry.id] = Verdict(error=why)
            return self._rejected[entry.id]
        except (TryLater, Crashed) as error:
            why = str(error).rstrip(".")
            raise TrtdError(f"its batch cannot be examined now: {why}.") from None
        with contextlib.suppress(OSError):  # It is then worked out again.
            await in_thread(self._entries.save_verdict, entry.id, _CHECK, verdict)
        return verdict


async def _fault(manifest: Manifest, turn: Turn) -> str | None:
    recipe = manifest.recipe.with_defaults()
    if not (manifest.batchable or await turn.run(ProveBatch(model=turn.source, recipe=recipe))):
        return _UNPROVED
    shapes, fixed = protocol.profiles_of(recipe)[0]["shapes"], recipe["settings"]["fixed"]
    if mixed := await turn.run(CompareRows(model=turn.source, fixed=fixed, shapes=shapes)):
        return f'in its output "{mixed}", one request of a batch would change another\'s answer'
    return None
