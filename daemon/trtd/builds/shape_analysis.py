"""Has a child analyse a graph's shapes, and keeps its answers."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from trtd.base.concurrency import in_thread, stop_task
from trtd.base.errors import ModelError, TrtdError
from trtd.base.logs import log
from trtd.base.modes import FixedInputs
from trtd.builds.batch import FreeBatchQuery
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Runner, Turn
from trtd.compiler.input_steps import ChooseValues, FindModes
from trtd.compiler.steps import Shapes, Step
from trtd.config.profiles import Profile
from trtd.launcher.errors import Crashed, Rejected, Superseded, TryLater
from trtd.models.outline import outline_of
from trtd.models.results import SourceModel
from trtd.runtime import protocol
from trtd.shapes.queries import (
    RULES_REVISION,
    InputsQuery,
    Lookup,
    ShapeAnswer,
    ShapeQuery,
    axis_queries,
    still_holds,
    with_stored_batch,
)
from trtd.store.records import Records

T = TypeVar("T")

AT_ONCE = 2
FIRST_TURN = 5.0  # Seconds. Most take one.
_MOST_WEIGHTS_READ = 32  # With more, some are learned, and new weights would not match anyway.
UNANALYSED = "cannot analyse its shapes"


class ShapeAnalyser:
    def __init__(self, runner: Runner, records: Records) -> None:
        self.is_read_only = False
        self._runner = runner
        self._records = records
        self._answers: dict[str, ShapeAnswer] = {}
        self._set_aside: set[str] = set()  # Stored answers that are not to be read again.
        self._first_turns = asyncio.Semaphore(AT_ONCE)
        self._slow_turns = asyncio.Semaphore(AT_ONCE)

    def known(self, query: ShapeQuery) -> ShapeAnswer | None:
        id = query.id
        is_unread = id not in self._answers and id not in self._set_aside
        if is_unread and (stored := self._records.shapes(id)):
            self._answers[id] = stored
        return self._answers.get(id)

    def set_aside(self, id: str) -> None:
        """Has the question answered again. Its record stays until there is a new one."""
        self._answers.pop(id, None)
        self._set_aside.add(id)

    async def answered(
        self, work: Callable[[Lookup], T], new_status: Callable[[], JobStatus] = JobStatus
    ) -> T:
        """The result of `work`, once all that it asks has been answered, or has failed."""
        missing: dict[str, tuple[ShapeQuery, SourceModel]] = {}
        crashes: dict[str, list[Crashed]] = defaultdict(list)

        def ask(query: ShapeQuery, model: SourceModel) -> ShapeAnswer | None:
            if answer := self.known(query):
                return answer
            if (met := crashes[query.id]) and met[-1].is_final(len(met)):
                raise ModelError(f"{UNANALYSED}: {str(met[-1]).rstrip('.')}.")
            missing[query.id] = query, model
            return None

        async def attempt(query: ShapeQuery, model: SourceModel) -> None:
            try:
                await self.analyse(query, model, new_status())
            except Crashed as crash:
                crashes[query.id].append(crash)

        while True:  # An answer may lead to another question.
            missing.clear()
            result = work(ask)
            if not missing:
                return result
            try:
                await asyncio.gather(*(attempt(*each) for each in missing.values()))
            except (TryLater, Superseded) as error:
                raise TrtdError(f"Cannot analyse a model's shapes: {error}. Try again.") from None

    async def analyse(self, query: ShapeQuery, model: SourceModel, status: JobStatus) -> None:
        """Afterwards the answer is `known`, unless this raises a JobError."""
        try:
            async with self._runner.workspaces.awaiting(model):
                answer = await self._in_turn(partial(self._run, query, model, status), status)
        except Rejected as refusal:  # Of a graph that a builder may still take.
            answer = ShapeAnswer(notes=(f"its shapes were not analysed: {refusal}".rstrip("."),))
        finally:
            status.end()
        answer = msgspec.structs.replace(answer, rules=RULES_REVISION)
        if query.id not in self._set_aside:
            answer = with_stored_batch(query, answer)
        self._answers[query.id] = answer
        # A refusal is not stored, so that a later trtd may do better.
        has_none = isinstance(query, InputsQuery) and not answer.notes
        is_settled = answer.axes or answer.values or has_none
        if is_settled and not answer.error and not self.is_read_only:
            try:
                await in_thread(self._records.save_shapes, query.id, answer)
            except OSError as error:
                log.warning("cannot save the chosen shapes", error=str(error))

    async def _in_turn(self, work: Callable[[], Awaitable[T]], status: JobStatus) -> T:
        """Slow analyses have turns of their own. One that finds none free starts again later."""
        running = None
        try:
            async with self._first_turns:
                running = asyncio.ensure_future(work())
                if (await asyncio.wait([running], timeout=FIRST_TURN))[0]:
                    return running.result()
                if self._slow_turns.locked():
                    await stop_task(running)
                    status.started_at, status.held_by = None, "it waits behind other slow models"
            async with self._slow_turns:
                return await (work() if running.cancelled() else running)
        finally:
            if running:
                await stop_task(running)

    async def _run(self, query: ShapeQuery, model: SourceModel, status: JobStatus) -> ShapeAnswer:
        status.started_at, status.held_by = time.monotonic(), None
        async with self._runner.analysis(model, status) as turn:
            earlier = self.known(before) if (before := query.of_served()) else None
            is_current = earlier and still_holds(earlier, query)
            if earlier and is_current and await _outline(turn, earlier) == earlier.outline:
                return earlier
            if not self.is_read_only:
                await self._runner.prepare_builders(turn)
            result = await turn.run(_step(turn, query))
            answer = msgspec.convert(msgspec.to_builtins(result), ShapeAnswer)
            if answer.weights_read is None or len(answer.weights_read) > _MOST_WEIGHTS_READ:
                return msgspec.structs.replace(answer, weights_read=None)
            return msgspec.structs.replace(answer, outline=await _outline(turn, answer))


async def _outline(turn: Turn, answer: ShapeAnswer) -> str:
    graph = await turn.copied(turn.source)
    return await in_thread(outline_of, graph, turn.model.external, answer.weights_read or ())


def _step(turn: Turn, query: ShapeQuery) -> Step[Any]:
    if isinstance(query, InputsQuery) and query.about == "modes":
        return FindModes(model=turn.source, fixed=query.fixed)
    model, encoder = turn.model, None
    if query.encoder and model.encoder and model.encoder.info:
        axes = axis_queries(Profile(), model.encoder.info.inputs)
        encoder = {"model": turn.file(model.encoder, "encoder.onnx"), "axes": axes}
    data = next((file for file in model.data.values() if file.sha256 == query.data), None)
    samples = turn.samples(data, FixedInputs(query.fixed, {}))
    paths = {"model": turn.source, "data": samples, "encoder": encoder}
    served = {name: each.max for name, each in query.served.shapes.items()} if query.served else {}
    fields = msgspec.to_builtins(msgspec.structs.asdict(query) | paths | {"served": served})
    request = msgspec.convert(fields, protocol.ShapesRequest)
    if isinstance(query, InputsQuery):
        return ChooseValues(request=request, integers=query.integers)
    return Shapes(request=request, frees_batch=isinstance(query, FreeBatchQuery))
