"""Has trtd build the kit's models, and then compares and times each engine as a consumer."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

import trtd
from benchmarks.gpu.models import Subject
from benchmarks.gpu.report import Report
from tests.harness.site import TRTD, Site
from tests.repair.graphs import run
from trtd.base.accuracy import Limits
from trtd.base.precisions import PRECISIONS
from trtd.client import Client
from trtd.compiler.verify.comparison import Answers, compare
from trtd.compiler.verify.purposes import purposes_of

COLUMNS = (
    *("Engine", "Cosine with ONNX Runtime", "One run, with its copies"),
    *("First run, with the runtime cache", "Without it"),
)


@dataclass
class Engines:
    site: Site
    python: str
    report: Report
    subjects: list[Subject]

    def build(self, until: float) -> None:
        for subject in self.subjects:
            subject.write(self.site.models)
        try:
            self.report.run(
                TRTD, "run", "--once", until=until, cwd=self.site.root, env=self.site.env
            )
        finally:
            for row in self._rows().values():
                if (log := self.site.state / f"logs/{row['key']}.log").exists():
                    self.report.keep(f"The log of {row['model']}", log.read_text(errors="replace"))

    def measure(self, until: float, obstacle: str | None) -> None:
        """`obstacle` says why no engine can run here."""
        rows = self._rows()
        for subject in self.subjects:
            row, name = rows.get(subject.name), f"run {subject.name}"
            if not row or row["state"] != "ready":
                why = row and (row["error"] or row["reason"] or row["state"])
                was_tried = row and (row["state"] == "failed" or row["detail"].get("stuck"))
                outcome = "failed" if was_tried else "not checked"
                self.report.note(f"build {subject.name}", outcome, why or "it was not reached")
                self.report.note(name, "not checked", "it has no engine")
                continue
            self.report.note(f"build {subject.name}", "passed", f"{row['detail']['size']} bytes")
            if obstacle:
                self.report.note(f"{name}, to compare and time it", "not checked", obstacle)
                continue
            with self.report.attempting(name):
                self._measure(subject, name, until)

    def _measure(self, subject: Subject, name: str, until: float) -> None:
        files = [self.site.root / f"{subject.name}.{n}.npz" for n in range(len(subject.feeds))]
        for file, feed in zip(files, subject.feeds, strict=True):
            np.savez(file, **feed)
        times = self._consume(subject, files, until)
        found = compare(
            (
                Answers(run(subject.model, feed), dict(np.load(file.with_suffix(".outputs.npz"))))
                for file, feed in zip(files, subject.feeds, strict=True)
            ),
            Limits(PRECISIONS[subject.precision].min_cosine),
            purposes_of(ir.from_proto(subject.model).graph),
        )
        cosine = "equal" if found.cosine is None else f"{found.cosine:.6f}"
        self.report.note(name, "failed" if found.fault else "passed", found.fault or cosine)

        cells = [subject.name, cosine, f"{times['run'] * 1e3:.3f} ms", "no cache", ""]
        if cache := Client(engines_dir=self.site.engines).engine(subject.name).runtime_cache:
            cache.unlink()
            cells[3] = f"{times['first']:.2f} s"
            times = self._consume(subject, files[:1], until)
        cells[4] = f"{times['first']:.2f} s"
        table = self.report.figures
        table += [] if table else [_line(COLUMNS), _line(["---"] * len(COLUMNS))]
        table.append(_line(cells))

    def _consume(self, subject: Subject, files: list[Path], until: float) -> dict[str, float]:
        script, package = Path(__file__).with_name("consumer.py"), Path(trtd.__file__).parents[1]
        # The driver's own cache of kernels would hide what the runtime cache saves.
        env = os.environ | {"CUDA_CACHE_DISABLE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        command = (self.python, script, package, self.site.engines, subject.name, *files)
        done = self.report.run(*command, until=until, env=env)
        if done.returncode:
            raise RuntimeError(
                f"exit {done.returncode}: {done.stderr.strip().rpartition(chr(10))[2]}"
            )
        return json.loads(done.stdout.splitlines()[-1])

    def _rows(self) -> dict[str, dict]:
        try:
            return {row["model"]: row for row in self.site.stored_report()["engines"]}
        except FileNotFoundError:
            return {}


def _line(cells: list[str] | tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"
