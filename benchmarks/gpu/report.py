"""The kit's report: what passed, what failed, what was not checked and why, and every log."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

Outcome = Literal["failed", "not checked", "passed"]
OUTCOMES: tuple[Outcome, ...] = ("failed", "not checked", "passed")
_STOP_GRACE = 3.0


class Finding(NamedTuple):
    name: str
    outcome: Outcome
    detail: str


class OutOfTime(Exception):
    pass


@dataclass
class Report:
    path: Path
    heading: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)  # A table's lines.
    logs: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._began = time.monotonic()
        self._writing = threading.Lock()

    def note(self, name: str, outcome: Outcome, detail: str = "") -> None:
        """Also saves the report, so that a run that is killed leaves what it had found."""
        with self._writing:
            self.findings.append(Finding(name, outcome, detail := " ".join(detail.split())))
            print(f"{outcome:12} {name}  {detail}", flush=True)
            self.save()

    @contextlib.contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """Whatever goes wrong within it is a finding, and the kit goes on."""
        try:
            yield
        except OutOfTime:
            self.note(name, "not checked", "the kit ran out of time")
        except Exception as error:
            self.note(name, "failed", f"{type(error).__name__}: {error}")

    def run(self, *command: object, until: float, **options) -> subprocess.CompletedProcess[str]:
        """Keeps its output. It is stopped, with its children, `until` seconds into the kit."""
        if (left := self._began + until - time.monotonic()) <= 0:
            raise OutOfTime
        words = list(map(str, command))
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            child = subprocess.Popen(
                words, stdout=out, stderr=errors, start_new_session=True, **options
            )
            try:
                child.wait(left)
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
            finally:
                _stop(child)
                for file in (out, errors):
                    file.seek(0)
                done = subprocess.CompletedProcess(words, child.wait(), out.read(), errors.read())
                self.keep(
                    f"{shlex.join(words)} (exit {done.returncode})", done.stdout + done.stderr
                )
        return done

    def keep(self, title: str, log: str) -> None:
        with self._writing:
            self.logs[title] = self.logs.get(title, "") + log

    def count(self, outcome: Outcome) -> int:
        return sum(finding.outcome == outcome for finding in self.findings)

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{self.count(outcome)} {outcome}" for outcome in OUTCOMES)
        return f"{counts}, in {time.monotonic() - self._began:.0f} s."

    def save(self) -> None:
        lines = ["# trtd on a GPU", "", *self.heading, "", self.summary]
        for outcome in filter(self.count, OUTCOMES):
            lines += ["", f"## {outcome.capitalize()}", ""]
            found = (each for each in self.findings if each.outcome == outcome)
            lines += (f"- {each.name}: {each.detail}".rstrip(": ") for each in found)
        lines += ["", "## Figures", "", *(self.figures or ["No engine ran."]), "", "## Logs"]
        for title, log in self.logs.items():
            lines += ["", f"### {title}", "", *(f"    {line}" for line in log.splitlines())]
        self.path.write_text("\n".join(lines) + "\n")


def _stop(child: subprocess.Popen[bytes]) -> None:
    for how in (signal.SIGTERM, signal.SIGKILL):
        if child.poll() is None:
            os.killpg(child.pid, how)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_STOP_GRACE)
