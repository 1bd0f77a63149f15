"""Starts a worker in a job folder, follows it, and makes sure that it does not outlive its job."""

import asyncio
import contextlib
import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from trtd.base.processes import KEPT_BYTES, cause_in, ends_within, inherited_environment, stop
from trtd.base.secrets import HIDDEN, hide, secrets_in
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
from trtd.launcher.folders import WORKER
from trtd.launcher.time_limits import TimeLimits
from trtd.runtime import protocol

T = TypeVar("T")
Copy = Callable[[], Awaitable[object]]

PROGRESS_POLL = 0.1
# For a container runner to pass on the closed input, before it is killed and cannot.
STOP_GRACE = 2.0

# What is shown until the worker reports a phase of its own.
_PHASES = {
    "build": "starting the builder",
    "choose_shapes": "tracing its shapes",
    "convert": "converting the graph",
    "repair": "repairing the graph",
    "check_graph": "checking accuracy",
    "check_outputs": "checking accuracy",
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

    def beside(self) -> "Child":
        """A child that can run while this one does, in a folder within its folder."""
        (folder := self.folder / "beside").mkdir(exist_ok=True)
        shutil.copy(self.folder / WORKER, folder)
        return Child(folder, self.interpreter, self.gpu, self.log, limits=self.limits)

    async def run(
        self, task: protocol.Task, request: object, answer: type[T], meanwhile: Copy | None = None
    ) -> T:
        """`meanwhile` copies in what the request names, while the worker loads its library."""
        with contextlib.suppress(_ParserCrashed):  # Only a second crash is the graph's fault.
            return await self._run(task, request, answer, meanwhile)
        return await self._run(task, request, answer, None)

    async def _run(
        self, task: protocol.Task, request: object, answer: type[T], meanwhile: Copy | None
    ) -> T:
        for leftover in (protocol.RESULT, protocol.PROGRESS, protocol.PARSING):
            (self.folder / leftover).unlink(missing_ok=True)
        job = {"task": task, "request": request, "gpu": self.gpu, "limits": self.limits}
        (self.folder / protocol.REQUEST).write_bytes(msgspec.json.encode(job))
        if meanwhile:
            (self.folder / protocol.COPYING).touch()
        with (self.log or self.folder / "output").open("a+b", buffering=0) as output:
            begins_at = output.tell()
            async with self._started(output) as process:
                if meanwhile:
                    await meanwhile()
                    (self.folder / protocol.COPYING).unlink()
                self.on_progress(phase := _PHASES.get(task, "starting"), None)
                code = await self._follow(process)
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
        if result["outcome"] == "graph_refused":
            raise GraphRejected(msgspec.convert(result["value"], protocol.GraphRefusal))
        raise (Rejected if result["outcome"] == "refused" else TryLater)(result["value"])

    @contextlib.asynccontextmanager
    async def _started(self, output: BinaryIO) -> AsyncIterator[asyncio.subprocess.Process]:
        try:
            process = await asyncio.create_subprocess_exec(
                *self.interpreter.arguments(self.folder, self.gpu),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=self._environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise TryLater(
                f"Cannot start {self.interpreter}: {error.strerror}. "
                "Correct the target's python or command."
            ) from None
        try:
            yield process
        finally:
            await stop(process, STOP_GRACE)

    async def _follow(self, process: asyncio.subprocess.Process) -> int:
        while not await ends_within(process, PROGRESS_POLL):
            if progress := _read(self.folder / protocol.PROGRESS, protocol.ProgressReport):
                self.on_progress(progress["phase"], progress["fraction"])
        return await process.wait()

    def _environment(self) -> dict[str, str]:
        # Weights and activations are large and short-lived, so page faults cost a third of a job.
        environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **inherited_environment()}
        if self.gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = self.gpu
        return environment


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
