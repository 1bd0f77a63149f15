"""Runs steps. It alone queues them, times them out, joins equal ones and keeps their results.

A job takes a turn in the queue, and runs its steps within that. To cancel the job's task stops the
step in hand. A crash or a time-out is never kept as a step's result.
"""

import asyncio
import contextlib
import hashlib
import shutil
import time
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from trtd.backends import backend_named
from trtd.backends.readings import Gpu, Target
from trtd.base import disk, sample_index
from trtd.base.concurrency import in_thread
from trtd.base.modes import FixedInputs
from trtd.builds import capacity
from trtd.builds.capacity import ResourceRequest
from trtd.builds.job_status import JobStatus
from trtd.builds.queue import Queue
from trtd.builds.spec import BuildSpec
from trtd.builds.workers import Builder, Role, WorkerPool
from trtd.builds.workspace import Workspace, Workspaces
from trtd.compiler.steps import GRAPH, Step
from trtd.config.units import format_duration
from trtd.host.prober import HostProber
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Crashed, GraphRejected, Rejected, Superseded, TryLater
from trtd.launcher.folders import job_folder
from trtd.launcher.processes import Resident
from trtd.launcher.time_limits import TimeLimits
from trtd.models import snapshots
from trtd.models.results import SourceFile, SourceModel
from trtd.runtime import protocol
from trtd.store.entries import Entries
from trtd.store.layout import Layout
from trtd.store.sources import model_name, samples_name

R = TypeVar("R")
Copy = Callable[[], Awaitable[object]]

LARGEST_LOG = 4 << 20
# Seconds to wait for the worker that has the model loaded. Another would have to load it again.
PATIENCE = 3.0


class Storage(Protocol[R]):
    """Where a step's result outlasts its workspace. `out` is the folder of the step's files."""

    def recall(self, out: Path) -> R | None: ...

    def keep(self, result: R, out: Path) -> None: ...


@dataclass(frozen=True)
class TargetStep(Generic[R]):
    """A step for the target's own interpreter. Its result is never kept."""

    task: protocol.Task
    request: object
    answer: type[R]
    heading: str | None = None
    needs_gpu: bool = False
    may_share_a_worker: bool = False  # It leaves nothing behind in its process, or on a GPU.
    parses: str | None = None  # The graph that it gives to the parser.


class _Refused(NamedTuple):
    error: Rejected
    said: bytes  # In the log, for the logs of the other jobs that meet it.


@dataclass(eq=False)
class Job:
    spec: BuildSpec  # Replaced while the job waits, if its model is renamed.
    status: JobStatus
    retune: bool = False
    afresh: bool = False  # A rebuild was asked for, so no engine that exists will do.


@dataclass(kw_only=True)
class Turn:
    """Paths in steps start from the step's own folder, which is in the workspace."""

    model: SourceModel
    status: JobStatus
    workspace: Workspace
    limits: TimeLimits
    log: Path | None = None
    _copies: dict[str, Copy] = field(default_factory=dict)  # What puts each path's file there.

    @property
    def source(self) -> str:
        """The path of the model's private copy, which is made when a step first needs it."""
        copy = partial(snapshots.copy_model, self.model, spool=self.workspace.spool)
        graph = f"/{snapshots.graph_name(self.model.graph.sha256)}"
        return self._private("model", copy, graph, model_name(self.model.digest))

    def samples(self, source: SourceFile | None, fixed: FixedInputs | None = None) -> str | None:
        """A graph with `fixed` inputs is given only the samples that have those values."""
        if not source:
            return None
        choice = msgspec.json.encode(fixed, order="sorted") if fixed and fixed.constants else b""

        def copy(path: Path) -> None:
            snapshots.copy_samples(source, self.model.allowed, path)
            if choice:
                Path(f"{path}{sample_index.FIXED}").write_bytes(choice)

        name = samples_name(source.sha256)
        whose = f"-{hashlib.sha256(choice).hexdigest()[:16]}" if choice else ""
        return self._private(name + whose, copy, kept_as=name)

    def file(self, source: SourceFile, name: str) -> str:
        def copy(folder: Path) -> None:
            snapshots.copy_file(source, self.model.allowed, folder / name)

        return self._private(source.sha256, copy, f"/{name}")

    async def copied(self, path: str) -> Path:
        """Where a private copy is, for a reader that is no step of this turn. It is made now."""
        await self._copies[path]()
        return self.workspace.folder / path.removeprefix("../")

    def graph_of(self, step: Step[Any]) -> str:
        """The path, for later steps, of the graph that this one made."""
        return f"../{key_of(step)}/{protocol.OUT}/{GRAPH}"

    def out_of(self, step: Step[Any]) -> Path:
        return self.workspace.folder / key_of(step) / protocol.OUT

    def known(self, step: Step[R]) -> R | None:
        outcome = self.workspace.outcomes.get(key_of(step))
        return None if isinstance(outcome, _Refused) else typing.cast(R | None, outcome)

    async def run(self, step: Step[R], storage: Storage[R] | None = None) -> R:
        key, outcomes = key_of(step), self.workspace.outcomes
        self.status.report(step.phase)
        async with self.workspace.lock(key):
            self._raise_if_refused(key)
            if key not in outcomes:
                out = self.out_of(step)
                await in_thread(shutil.rmtree, out.parent, ignore_errors=True)  # Of a crash.
                out.mkdir(parents=True)
                result = await in_thread(storage.recall, out) if storage else None
                if result is None:
                    with self._keeping_refusal(key):
                        result = await self._perform(step, out.parent)
                    if storage:
                        await in_thread(storage.keep, result, out)
                outcomes[key] = result
            return typing.cast(R, outcomes[key])

    async def take(self, step: Step[R], destination: Path) -> R:
        """Runs a step whose files the caller moves or changes, so no other job may share it."""
        result = await self.run(step)
        del self.workspace.outcomes[key_of(step)]
        shutil.rmtree(destination, ignore_errors=True)
        self.out_of(step).rename(destination)
        return result

    def heading(self, text: str) -> None:
        """Start a section of the log, dropping older ones once they are many."""
        if self.log:
            too_long = self._logged() > LARGEST_LOG
            with self.log.open("w" if too_long else "a", errors="replace") as file:
                file.write(f"== {time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    async def _perform(self, step: Step[R], folder: Path) -> R:
        self.heading(step.title())
        async with self._worker("compiler", PATIENCE) as worker:
            report = self.status.report
            child = Child(folder, Interpreter(), None, self.log, report, self.limits, worker)
            return await child.perform(step, self._copier(step))

    def _worker(self, role: Role, patience: float = 0) -> AbstractAsyncContextManager[Resident]:
        return self.workspace.pool.worker(role, self.workspace.customer, patience)

    def _private(
        self, name: str, copy: Callable[[Path], None], within: str = "", kept_as: str | None = None
    ) -> str:
        async def work() -> None:
            self.status.report("copying the model")
            try:
                await in_thread(copy, self.workspace.folder / name)
            except snapshots.SourceChanged as changed:
                raise Superseded(f"{changed} changed") from None
            if kept_as:
                self.workspace.offer(name, kept_as)

        self._copies[path := f"../{name}{within}"] = partial(self.workspace.once, name, work)
        return path

    def _copier(self, request: object) -> Copy:
        """For the files that a request names. It runs while the worker loads its libraries."""
        named = msgspec.json.encode(request)

        async def copy() -> None:
            for path, put in list(self._copies.items()):
                if msgspec.json.encode(path) in named:
                    await put()

        return copy

    def _raise_if_refused(self, key: str) -> None:
        if isinstance(outcome := self.workspace.outcomes.get(key), _Refused):
            if self.log:
                with self.log.open("ab") as file:
                    file.write(outcome.said)
            raise outcome.error

    @contextlib.contextmanager
    def _keeping_refusal(
        self, key: str, lasts: Callable[[Rejected], object] = lambda _: True
    ) -> Iterator[None]:
        begins_at = self._logged()
        try:
            yield
        except Rejected as error:
            if lasts(error):
                said = self.log.read_bytes()[begins_at:] if self.log else b""
                self.workspace.outcomes[key] = _Refused(error, said)
            raise

    def _logged(self) -> int:
        return stamp.size if self.log and (stamp := disk.stamp(self.log)) else 0


@dataclass(kw_only=True)
class BuildTurn(Turn):
    """It can also run the target's steps, in a job folder, which is all that a container sees."""

    runner: "Runner"
    spec: BuildSpec
    folder: Path
    gpu: Gpu | None
    deadline: asyncio.Timeout

    def samples(self, source: SourceFile | None, fixed: FixedInputs | None = None) -> str | None:
        return super().samples(source, fixed or self.spec.recipe.fixed_inputs)

    async def run_in_target(self, step: TargetStep[R]) -> R:
        # Only the parser names nodes. What the builder refuses may depend on the shapes.
        with self._keeping_refusal(self._parsing(step.parses), _names_nodes):
            if step.heading:
                self.heading(step.heading)
            async with contextlib.AsyncExitStack() as stack:
                if step.needs_gpu:
                    await stack.enter_async_context(self._on_a_gpu())
                child = self.target_child()
                if step.may_share_a_worker and child.interpreter == Interpreter():
                    shared = self._worker(Builder(self.spec.recipe.backend, child.gpu))
                    child = replace(child, resident=await stack.enter_async_context(shared))
                copy = self._copier(step.request)
                return await child.run(step.task, step.request, step.answer, copy)

    def raise_if_unparsable(self, graph: str) -> None:
        """What the parser has refused for one profile, it would refuse for any."""
        self._raise_if_refused(self._parsing(graph))

    def _parsing(self, graph: str | None) -> str:
        recipe = self.spec.recipe
        return f"parse {graph} {recipe.backend} {recipe.library} {recipe.plugins}"

    def for_target(self, graph: str) -> str:
        """Its path for a target's step. A container gets a copy, so it can alter no other job's."""
        own, private = self.workspace.folder / graph.removeprefix("../"), self._copies.get(graph)
        name = graph.split("/")[1]

        async def copy() -> None:
            if private:
                await private()
            if self.spec.target.config.command:
                await self._copy_in(own.parent, name)

        path = f"{name}/{own.name}" if self.spec.target.config.command else str(own)
        self._copies[path] = copy
        return path

    def stored(self, main: Path) -> str:
        """The path of an entry's main file, for a target's step."""
        name = main.parent.name
        self._copies[path := f"{name}/{main.name}"] = partial(self._copy_in, main.parent, name)
        return path

    def empty_folder(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    def target_child(self) -> Child:
        target = self.spec.target
        gpu = self.gpu.id if self.gpu else _shown_gpu(target)
        # Where kernels are compiled on the GPU, the first run at each shape is a build of its own.
        limits = TimeLimits(
            self.limits.step if self.spec.backend.compiles_on_load else self.limits.run
        )
        interpreter = Interpreter.of(target.config)
        return Child(self.folder, interpreter, gpu, self.log, self.status.report, limits)

    async def _copy_in(self, source: Path, name: str) -> None:
        if not (copy := self.folder / name).exists():
            partly = self.empty_folder("copy") / name  # A cancelled step may leave half of it.
            await in_thread(shutil.copytree, source, partly, copy_function=_copy_file)
            partly.rename(copy)

    @contextlib.asynccontextmanager
    async def _on_a_gpu(self) -> AsyncIterator[None]:
        """Checks count as a GPU's one job, so that they never spoil another build's timings."""
        if self.gpu or not self.spec.backend.uses_gpu:
            yield
            return
        if problem := self.spec.gpu_problem:
            raise TryLater(problem)
        memory = capacity.gpu_memory(self.model.size, workspace=0)
        resources = ResourceRequest(
            gpus=self.spec.target.gpu_ids, gpu_memory=memory, is_build=False
        )
        self.status.report("waiting for the GPU")
        async with contextlib.AsyncExitStack() as stack:
            with _paused(self.deadline):  # A GPU that is full for hours is not the job's fault.
                turn = self.runner.queue.allocate(self.status, resources)
                self.gpu = await stack.enter_async_context(turn)
            try:
                yield
            finally:
                self.gpu = None


@dataclass
class Runner:
    layout: Layout
    entries: Entries
    queue: Queue
    timeout: float
    prober: HostProber

    def __post_init__(self) -> None:
        self._pool = WorkerPool(self.layout.jobs, lambda: self.prober.stamps)
        self.workspaces = Workspaces(self.layout.jobs, self._pool)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.queue.run())
            tasks.create_task(self.workspaces.run())

    @contextlib.asynccontextmanager
    async def turn(self, job: Job, resources: ResourceRequest) -> AsyncIterator[BuildTurn]:
        async with (
            self.workspaces.awaiting(job.spec.model),
            self.queue.allocate(job.status, resources) as gpu,
        ):
            spec = job.spec
            if gpu and resources.is_build:  # One on the GPU would look like another user of it.
                await self._pool.dismiss()
            async with (
                self._in_time(spec.model, job.status) as deadline,
                self.workspaces.of(spec.model) as workspace,
                job_folder(self.layout.jobs) as folder,
            ):
                workspace.is_building.set()
                (log := self.layout.log(spec.key)).touch(0o600)  # As private as any model.
                yield BuildTurn(
                    model=spec.model,
                    status=job.status,
                    workspace=workspace,
                    limits=TimeLimits.for_step(spec.model, self.timeout),
                    log=log,
                    runner=self,
                    spec=spec,
                    folder=folder,
                    gpu=gpu,
                    deadline=deadline,
                )

    @contextlib.asynccontextmanager
    async def analysis(self, model: SourceModel, status: JobStatus) -> AsyncIterator[Turn]:
        """Outside the queue, since a model's place in that depends on its shapes."""
        limits = TimeLimits.for_analysis(model.size, self.timeout)
        async with self._in_time(model, status), self.workspaces.of(model) as workspace:
            yield Turn(model=model, status=status, workspace=workspace, limits=limits)

    async def prepare_builders(self, turn: Turn) -> None:
        """For the builds that follow an analysis."""
        for target in self.prober.targets.values():
            library, is_own = target.library, Interpreter.of(target.config) == Interpreter()
            if library and is_own and not backend_named(library.backend).times_tactics:
                builder = Builder(library.backend, _shown_gpu(target))
                await self._pool.prepare(builder, turn.workspace.customer)

    @contextlib.asynccontextmanager
    async def _in_time(
        self, model: SourceModel, status: JobStatus
    ) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout(timeout := self.timeout) as deadline:
                with status.logged(str(model.graph.path)):
                    yield deadline
        except TimeoutError:
            raise Crashed(
                f"the worker was stopped after {format_duration(timeout)}. "
                "Raise workers.timeout if the model needs longer"
            ) from None
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise TryLater(f"cannot write the engine: {error.strerror}{where}") from None


def key_of(step: Step[Any]) -> str:
    fields = msgspec.json.encode(step, order="sorted")
    return f"{step.task}-{hashlib.sha256(fields).hexdigest()[:32]}"


def _shown_gpu(target: Target) -> str | None:
    """Without a turn on a GPU, a child is still shown none but the target's own."""
    return "" if target.config.gpus == () else next(iter(target.gpu_ids), None)


def _copy_file(source: str, destination: str) -> None:
    with open(source, "rb") as original, open(destination, "wb") as copy:
        disk.copy(original, copy)


def _names_nodes(error: Rejected) -> bool:
    return isinstance(error, GraphRejected) and bool(error.refusal["faults"])


@contextlib.contextmanager
def _paused(deadline: asyncio.Timeout) -> Iterator[None]:
    now, due = asyncio.get_running_loop().time, deadline.when()
    assert due is not None
    left = due - now()
    deadline.reschedule(None)
    try:
        yield
    finally:
        deadline.reschedule(now() + left)
