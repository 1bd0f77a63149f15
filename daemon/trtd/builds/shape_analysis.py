"""Has a child analyse a graph's shapes, and keeps its answers."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from trtd.base.concurrency import in_thread
from trtd.base.errors import ModelError, TrtdError
from trtd.base.logs import log
from trtd.builds.job_status import JobStatus
from trtd.config.profiles import Profile
from trtd.config.units import format_duration
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Crashed, Rejected, Superseded, TryLater
from trtd.launcher.folders import job_folder
from trtd.launcher.time_limits import TimeLimits
from trtd.models import snapshots
from trtd.models.results import SourceModel
from trtd.shapes.queries import Lookup, ShapeAnswer, ShapeQuery, axis_queries
from trtd.store.records import Records

T = TypeVar("T")

# Outside the build queue, since a model's place in that depends on its shapes.
AT_ONCE = 2
FIRST_TURN = 5.0  # Seconds. Most take one.
UNANALYSED = "cannot analyse its shapes"
_GRAPH, _DATA, _ENCODER = "model", "data", "encoder/encoder.onnx"


class ShapeAnalyser:
    def __init__(self, jobs_dir: Path, records: Records, timeout: float) -> None:
        self.timeout = timeout
        self.is_read_only = False
        self._jobs_dir = jobs_dir
        self._records = records
        self._answers: dict[str, ShapeAnswer] = {}
        self._first_turns = asyncio.Semaphore(AT_ONCE)
        self._slow_turns = asyncio.Semaphore(AT_ONCE)

    def known(self, query: ShapeQuery) -> ShapeAnswer | None:
        id = query.id
        if id not in self._answers and (stored := self._records.shapes(id)):
            self._answers[id] = stored
        return self._answers.get(id)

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
            answer = await self._in_turn(partial(self._in_time, query, model, status), status)
        except Rejected as refusal:  # Of a graph that a builder may still take.
            answer = ShapeAnswer(notes=(f"its shapes were not analysed: {refusal}".rstrip("."),))
        except snapshots.SourceChanged as changed:
            raise Superseded(f"{changed} changed") from None
        except OSError as error:
            raise TryLater(f"cannot write in {self._jobs_dir}: {error.strerror}") from None
        self._answers[query.id] = answer
        # A refusal is not stored, so that a later trtd may do better.
        if answer.axes and not answer.error and not self.is_read_only:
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
                    await _stop(running)
                    status.started_at, status.held_by = None, "it waits behind other slow models"
            async with self._slow_turns:
                return await (work() if running.cancelled() else running)
        finally:
            if running:
                await _stop(running)

    async def _in_time(
        self, query: ShapeQuery, model: SourceModel, status: JobStatus
    ) -> ShapeAnswer:
        timeout = self.timeout
        limits = TimeLimits.for_analysis(model.size, timeout)
        status.started_at, status.held_by = time.monotonic(), None
        status.report("copying the model")
        try:
            async with job_folder(self._jobs_dir) as folder, asyncio.timeout(timeout):
                child = Child(folder, Interpreter(), on_progress=status.report, limits=limits)
                return await _run(child, query, model)
        except TimeoutError:
            raise Crashed(
                f"the worker was stopped after {format_duration(timeout)}. "
                "Raise workers.timeout if the model needs longer"
            ) from None


async def _stop(task: asyncio.Future[T]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def _run(child: Child, query: ShapeQuery, model: SourceModel) -> ShapeAnswer:
    folder = child.folder
    data = next((file for file in model.data.values() if file.sha256 == query.data), None)
    encoder = model.encoder if query.encoder else None

    def copy() -> None:
        snapshots.copy_model(model, folder / _GRAPH)
        if data:
            snapshots.copy_samples(data, model.allowed, folder / _DATA)
        if encoder:
            snapshots.copy_file(encoder, model.allowed, folder / _ENCODER)

    request = structs.asdict(query) | {
        "model": f"{_GRAPH}/{snapshots.graph_name(model)}",
        "data": data and _DATA,
        "encoder": None,
    }
    if encoder and encoder.info:
        axes = axis_queries(Profile(), encoder.info.inputs)
        request["encoder"] = {"model": _ENCODER, "axes": axes}
    return await child.run("choose_shapes", request, ShapeAnswer, meanwhile=lambda: in_thread(copy))
