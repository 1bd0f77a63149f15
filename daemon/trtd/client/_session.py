"""Runs a model piece by piece, each on the engine that fits what reaches it."""

import os
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtd.base.errors import TrtdError
from trtd.base.names import piece_name
from trtd.client._engines import Engine, NoEngine, Pending, PublishedEngines
from trtd.client._report import ReportIndex
from trtd.client._runners import CannotLoad, Runners, as_arrays, as_halves, inputs_for, measure
from trtd.client._site import Site

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from trtd.runtime.checks import Arrays


@dataclass(frozen=True)
class _Stage:
    graph: Path
    inputs: list[str]
    published: PublishedEngines | None  # None for a piece that is never given an engine.
    needed_later: frozenset[str]


class Session:
    """Made by `Client.session`. It follows new engines and new versions of the model.

    Threads may share one, and then take turns.
    """

    def __init__(self, site: Site, model: str, target: str | None, device: int | str) -> None:
        self._site, self._model, self._target = site, model, target
        self._runners = Runners(device)
        self._stages: dict[Engine, list[_Stage]] = {}
        self._turn = threading.Lock()
        self._ran: tuple[Engine | None, ...] = ()

    @property
    def ran(self) -> tuple[Engine | None, ...]:
        """What ran each piece in the last call: an engine, or None for ONNX Runtime."""
        return self._ran

    def run(self, inputs: "Mapping[str, NDArray[Any]]") -> "dict[str, NDArray[Any]]":
        """The model's outputs, by name.

        What no engine covers is reported to the daemon, and runs on ONNX Runtime meanwhile.
        A whole model does that only while an engine is on its way, and otherwise raises `NoEngine`.
        """
        arrays = as_arrays(inputs)
        with self._turn:
            report = self._site.reports.read()
            published = self._site.published(report, self._model, self._target)
            if not (engine := self._choose(report, published, arrays)):
                return self._run_source(published, arrays)
            report.refuse_if_unfit(published, engine)
            arrays = inputs_for(self._model, engine, arrays)
            self._site.note_use(published, engine)
            if _is_partitioned(engine):
                return self._run_pieces(published, engine, arrays)
            self._ran = (engine,)
            return self._runners.run_engine(published, engine, arrays)

    def _choose(
        self, report: ReportIndex, published: PublishedEngines, arrays: "Arrays"
    ) -> Engine | None:
        shapes, values = measure(arrays, published)
        engine, is_current, _ = choice = report.choose(published, shapes, values)
        if is_current:
            return engine
        choice.refuse_if_ambiguous(published)
        # Pieces take any shape, whichever profile they were traced for.
        other = report.choose(published, {}, {})
        if other.engine and _is_partitioned(other.engine) and (other.is_current or not engine):
            return other.engine
        if engine:
            self._site.report_miss(published, shapes, values)
        return engine

    def _run_source(self, published: PublishedEngines, arrays: "Arrays") -> "Arrays":
        """A plan's entry holds no graph, so a whole model's miss runs from `models_dir`."""
        shapes, values = measure(arrays, published)
        try:
            reply = self._site.request_shapes(published, shapes, values)
        except TrtdError as refusal:
            raise NoEngine(f"{published.describe_miss(shapes, values)} {refusal}") from None
        if not reply.source or not os.access(reply.source, os.R_OK):
            raise Pending(f"{published.describe_miss(shapes, values)} {reply.progress}")
        self._ran = (None,)
        outputs = self._runners.run_graph(Path(reply.source), arrays, reply.version)
        return as_halves(outputs) if reply.io_precision == "fp16" else outputs

    def _run_pieces(
        self, published: PublishedEngines, entry: Engine, tensors: "Arrays"
    ) -> "Arrays":
        if entry not in self._stages:
            shown = {candidate.engine for candidate in published.candidates()}
            self._stages = {e: stages for e, stages in self._stages.items() if e in shown}
            self._stages[entry] = _stages_of(entry, published, self._site.engines_dir)
            self._runners.keep_graphs_in({engine.path.parent for engine in self._stages})
        ran = []
        for stage in self._stages[entry]:
            engine, outputs = self._run_stage(stage, {name: tensors[name] for name in stage.inputs})
            ran.append(engine)
            tensors = {n: t for n, t in (tensors | outputs).items() if n in stage.needed_later}
        self._ran = tuple(ran)
        return {output["name"]: tensors[output["name"]] for output in entry.manifest["outputs"]}

    def _run_stage(self, stage: _Stage, arrays: "Arrays") -> "tuple[Engine | None, Arrays]":
        if stage.published:
            shapes, values = measure(arrays, stage.published)
            if not (engine := stage.published.covering(shapes, values)):
                self._site.report_miss(stage.published, shapes, values)
            elif self._may_run(stage.published, engine):
                self._site.note_use(stage.published, engine)
                try:
                    return engine, self._runners.run_engine(stage.published, engine, arrays)
                except CannotLoad as error:
                    warnings.warn(f"{error} That piece runs on ONNX Runtime.", stacklevel=4)
        return None, self._runners.run_graph(stage.graph, arrays)

    def _may_run(self, published: PublishedEngines, engine: Engine) -> bool:
        is_unfit = self._site.reports.read().is_unfit(published, engine)
        return not is_unfit and not self._runners.has_given_up_on(engine)


def _is_partitioned(engine: Engine) -> bool:
    return bool(engine.manifest["kind"] == "partitioned")


def _stages_of(entry: Engine, published: PublishedEngines, engines_dir: Path) -> list[_Stage]:
    manifest, stages = entry.manifest, []
    needed = frozenset(output["name"] for output in manifest["outputs"])
    for piece in reversed(manifest["pieces"]):
        name = piece_name(published.model, (manifest["files"][f]["sha256"] for f in piece["files"]))
        engines = (
            PublishedEngines(engines_dir, published.target, name)
            if piece["runs_on"] == "engine"
            else None
        )
        stages.append(
            _Stage(entry.path.parent / piece["files"][0], piece["inputs"], engines, needed)
        )
        needed = needed.union(piece["inputs"])
    return stages[::-1]
