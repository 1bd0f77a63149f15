"""Starts a worker in a job folder, follows it, and makes sure that it does not outlive its job."""

import asyncio
import contextlib
import errno
import os
import shlex
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from trtd.base.processes import KEPT_BYTES, cause_in, stop
from trtd.base.secrets import HIDDEN, hide, secrets_in
from trtd.compiler.steps import Step
from trtd.config.schema import TargetConfig
from trtd.launcher.errors import (
    Crashed,
    Faulted,
    GraphRejected,
    JobError,
    Killed,
    Rejected,
    TryLater,
)
from trtd.launcher.folders import WORKER, put_worker
from trtd.launcher.processes import STOP_GRACE, Resident, start
from trtd.launcher.time_limits import TimeLimits
from trtd.runtime import protocol

T = TypeVar("T")
Copy = Callable[[], Awaitable[object]]

PROGRESS_POLL = 0.1

# What is shown until the worker reports a phase of its own.
_PHASES = {
    "build": "starting the builder",
    "run_engine": "loading the engine",
    "merge_timings": "saving timings",
}
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # Directly, or as a container runner says it.
_FAULTS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_FAULTED = [code for fault in _FAULTS for code in (-fault, 128 + fault)]


class _ParserCrashed(GraphRejected):
    pass


@dataclass(frozen=True)
class Interpreter:
    python: str = sys.executable
    command: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: TargetConfig) -> "Interpreter":
        return cls(
            config.python or ("python3" if config.command else sys.executable), config.command
        )

    def arguments(self, folder: Path, gpu: str | None) -> list[str]:
        prefix = (
            word.replace("{job_dir}", str(folder))
            .replace("{job_id}", folder.name)
            .replace("{gpu_uuid}", gpu or "none")
            for word in self.command
        )
        return [*prefix, self.python, str(folder / WORKER)]

    def __str__(self) -> str:
        """Without the command's arguments, since any of them may be a secret."""
        runner = [*map(shlex.quote, self.command[:1]), *[HIDDEN] * bool(self.command[1:])]
        return " ".join([*runner, shlex.quote(self.python)])


@dataclass(frozen=True)
class Child:
    folder: Path
    interpreter: Interpreter
    gpu: str | None = None  # None leaves CUDA_VISIBLE_DEVICES as it is.
    log: Path | None = None
    on_progress: Callable[[str, float | None], None] = lambda phase, fraction: None
    limits: TimeLimits = TimeLimits()  # noqa: RUF009  (frozen)
    resident: Resident | None = None  # In place of a new process.

    async def perform(self, step: Step[T], meanwhile: Copy | None = None) -> T:
        """In trtd's own interpreter."""
        kind = type(step)
        request = {"step": f"{kind.__module__}:{kind.__qualname__}", "fields": step}
        return await self._run(step.task, request, step.result_type(), step.phase, meanwhile)

    async def run(
        self, task: protocol.Task, request: object, answer: type[T], meanwhile: Copy | None = None
    ) -> T:
        """`meanwhile` copies in what the request names, while the worker loads its library."""
        phase = _PHASES.get(task, "starting")
        with contextlib.suppress(_ParserCrashed):  # Only a second crash is the graph's fault.
            return await self._run(task, request, answer, phase, meanwhile)
        return await self._run(task, request, answer, phase, None)

    async def _run(
        self, task: str, request: object, answer: type[T], phase: str, meanwhile: Copy | None
    ) -> T:
        for leftover in (protocol.RESULT, protocol.PROGRESS, protocol.PARSING):
            (self.folder / leftover).unlink(missing_ok=True)
        job = {"task": task, "request": request, "gpu": self.gpu, "limits": self.limits}
        (self.folder / protocol.REQUEST).write_bytes(msgspec.json.encode(job))
        if not self.resident:
            put_worker(self.folder)
        if meanwhile and self.resident and self.resident.is_usable:  # It has nothing to load.
            await meanwhile()
            meanwhile = None
        if meanwhile:
            (self.folder / protocol.COPYING).touch()
        with (self.log or self.folder / "output").open("a+b", buffering=0) as output:
            begins_at = output.tell()
            async with self._started(output) as ended:
                if meanwhile:
                    await meanwhile()
                    (self.folder / protocol.COPYING).unlink()
                self.on_progress(phase, None)
                code = await self._follow(ended)
            result = _read(self.folder / protocol.RESULT, protocol.Result)
            if result is None and code in _FAULTED and (self.folder / protocol.PARSING).exists():
                cause = f"TensorRT's parser crashed on it ({signal.strsignal(abs(code) % 128)})"
                raise _ParserCrashed({"cause": cause, "hint": protocol.SEE_LOGS, "faults": []})
            if result is None:
                last = _read(self.folder / protocol.PROGRESS, protocol.ProgressReport)
                overrun = self.limits.overrun(code, last["phase"] if last else phase)
                cause = hide(_cause(output, begins_at), secrets_in(self.interpreter.command))
                raise overrun or _exit_error(code, cause)
        if result["outcome"] == "done":
            return msgspec.convert(result["value"], answer)
        if self.resident:
            self.resident.has_failed = True
        if result["outcome"] == "graph_refused":
            raise GraphRejected(msgspec.convert(result["value"], protocol.GraphRefusal))
        if result["outcome"] == "refused":
            raise Rejected(*result["value"])
        if self.resident:  # Its library may have been replaced, or its memory be short.
            await self.resident.aclose()
        raise TryLater(result["value"])

    @contextlib.asynccontextmanager
    async def _started(self, output: BinaryIO) -> AsyncIterator[asyncio.Future[int]]:
        """The future gives the exit code, or 0 once a resident has answered."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                if self.resident:
                    ended = await stack.enter_async_context(
                        self.resident.serving(self.folder, output)
                    )
                else:
                    arguments = self.interpreter.arguments(self.folder, self.gpu)
                    process = await start(arguments, self.folder, output, self.gpu)
                    stack.push_async_callback(stop, process, STOP_GRACE)
                    ended = asyncio.ensure_future(process.wait())
            except OSError as error:
                raise TryLater(
                    f"Cannot start {self.interpreter}: {error.strerror}. "
                    "Correct the target's python or command."
                ) from None
            yield ended

    async def _follow(self, ended: asyncio.Future[int]) -> int:
        while not (await asyncio.wait([ended], timeout=PROGRESS_POLL))[0]:
            if progress := _read(self.folder / protocol.PROGRESS, protocol.ProgressReport):
                self.on_progress(progress["phase"], progress["fraction"])
        return ended.result()


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _exit_error(code: int, cause: str) -> JobError:
    if code in _KILLED:
        return Killed("the worker was killed, most likely for lack of memory")
    if code == errno.ENOSPC:
        return TryLater("the disk under state_dir is full")
    how = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit code {code}"
    crash = Faulted if code in _FAULTED else Crashed
    return crash(f"the worker crashed ({how}){cause and ': '}{cause}")


def _cause(output: BinaryIO, begins_at: int) -> str:
    output.seek(max(begins_at, output.seek(0, os.SEEK_END) - KEPT_BYTES))
    return cause_in(output.read())
