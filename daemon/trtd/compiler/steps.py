"""The steps that change or judge a graph. The daemon makes them, and a worker does them.

Each imports what it needs only when it works, since the daemon must not load those libraries.
"""

import importlib
import pkgutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, get_type_hints

import msgspec
from msgspec import Struct

from trtd.base.accuracy import Accuracy, Criteria
from trtd.base.deferred_imports import import_onnx_ir
from trtd.runtime import parent_link, protocol
from trtd.runtime.failures import Refused, Unavailable
from trtd.runtime.protocol import Cure, Fault, Piece, ProfileRanges

if TYPE_CHECKING:
    from trtd.compiler.verify.oracle import CaseSpec

R = TypeVar("R")
Settings = dict[str, Any]

GRAPH = "model.onnx"


class Step(Struct, Generic[R], frozen=True, kw_only=True):
    """Its fields decide its result, and so are its key. A file's path names its content."""

    task: ClassVar[str]
    heading: ClassVar[str]  # In the log.
    phase: ClassVar[str]  # In `status`, until it reports one of its own.

    def work(self, out: Path) -> R:
        """Runs in a folder of its own. Later steps can use what it leaves in `out`."""
        raise NotImplementedError

    def title(self) -> str:
        return self.heading

    @classmethod
    def result_type(cls) -> type[R]:
        kind: type[R] = get_type_hints(cls.work)["return"]
        return kind


def perform(request: dict[str, Any]) -> object:
    """In the worker. `request` has a step's class and its fields."""
    import_onnx_ir()  # While the step's files are being copied.
    step = msgspec.convert(request["fields"], pkgutil.resolve_name(request["step"]))
    parent_link.await_files()
    return msgspec.to_builtins(step.work(Path(protocol.OUT)))


class Shapes(Step[protocol.ShapesResult], frozen=True):
    task, heading, phase = "choose_shapes", "analyse the shapes", "tracing its shapes"
    request: protocol.ShapesRequest
    frees_batch: bool

    def work(self, out: Path) -> protocol.ShapesResult:
        from trtd.compiler.shapes.analysis import choose_shapes

        if not self.frees_batch:
            return choose_shapes(self.request)
        from trtd.compiler.repair.batch_analysis import with_free_batch

        return with_free_batch(self.request, choose_shapes, out)


class ProveBatch(Step[bool], frozen=True):
    task, heading, phase = "prove_batch", "prove the batch", "tracing its shapes"
    model: str
    recipe: protocol.Recipe

    def work(self, out: Path) -> bool:
        from trtd.compiler.shapes.batching import prove_batch

        return prove_batch(Path(self.model), self.recipe)


class CompareRows(Step[str], frozen=True):
    """Gives an output in which the rows of a batch affect each other, or "" if none does."""

    task, heading, phase = "compare_rows", "compare a batch's rows", "running a batch"
    model: str
    fixed: dict[str, Any]
    shapes: dict[str, protocol.Range]

    def work(self, out: Path) -> str:
        from trtd.compiler.graph.session import CannotRunGraph
        from trtd.compiler.verify.oracle import Oracle
        from trtd.compiler.verify.rows import mixed_output

        try:
            with Oracle.of(Path(self.model), self.fixed, ()) as oracle:
                return mixed_output(oracle, self.shapes) or ""
        except CannotRunGraph as error:
            raise Refused(f"ONNX Runtime cannot run it: {error}") from None


class Convert(Step[tuple[str, ...]], frozen=True):
    """Gives notes for the manifest."""

    task, heading, phase = "convert", "convert the graph", "converting the graph"
    model: str
    passes: tuple[str, ...]
    settings: Settings
    calibration: str | None
    libraries: dict[str, str]  # The versions that the recipe names.

    def title(self) -> str:
        return f"convert to {', '.join(self.passes)}"

    def work(self, out: Path) -> tuple[str, ...]:
        from trtd.compiler.passes.pipeline import run_passes

        for name, version in self.libraries.items():
            if (now := importlib.import_module(name).__version__) != version:
                raise Unavailable(f"{name} changed to {now} while the build was queued")
        model, calibration = Path(self.model), _path(self.calibration)
        return tuple(run_passes(model, out, self.passes, self.settings, calibration))


class Tolerance(Struct, frozen=True):
    """How a repaired graph is compared with the original."""

    min_cosine: float = 1.0
    is_rounded: bool = False  # An output of bytes is a quantised value, and need only be close.
    traced_batch: int | None = None  # The original runs only that many samples at a time.


class Rewriting(Struct, frozen=True):
    """If there are `repairs`, the graph is in `out`. The rest serves to word a failure."""

    runs: bool  # The original does, on ONNX Runtime.
    interface_faults: list[str]
    gives_strings: bool  # And nothing else is wrong with its inputs and outputs.
    refused: list[str]  # As a step's, these give the same graph again.
    repairs: list[protocol.Repair] = []
    notes: list[str] = []
    tolerance: Tolerance = Tolerance()
    keep_fp32: list[str] = []  # As it applies to the repaired graph.
    origins: dict[str, tuple[str, str]] = {}  # For each node, the original's name and operator.
    faults: list[Fault] = []  # The nodes that no rule could replace.
    lossy: list[Fault] = []  # Those that may need float64, and have lost it.
    fixable: list[str] = []  # The inputs that, as constants, would leave no shape to the data.
    sizes: list[str] = []  # The float inputs that hold whole sizes.
    heavy: list[str] = []  # The nodes that are worth an engine.
    error: str | None = None  # Why there is no repair to trust.
    cure: Cure | None = None


class Rewrite(Step[Rewriting], frozen=True):
    """Unless it has `ranges` or `ones`, all of a model's profiles share it."""

    task, heading, phase = "repair", "repair the graph", "repairing the graph"
    model: str
    refused: list[str]  # The operators that TensorRT refuses even in a repaired graph.
    suspected: list[str]  # Those that it refused in the original.
    may_approximate: bool
    frees_batch: bool
    keep_fp32: tuple[str, ...]
    cpu_nodes: tuple[str, ...] | None  # None unless the model is partitioned.
    ranges: tuple[dict[str, protocol.Range], ...] = ()  # Of the plan, if they may settle an If.
    ones: tuple[tuple[str, int], ...] = ()  # The dynamic axes of inputs that the plan holds at 1.

    def work(self, out: Path) -> Rewriting:
        from trtd.compiler.repair.task import rewrite

        return rewrite(self, out)


class ReviewFloat64(Step[tuple[bool, tuple[str, ...]]], frozen=True):
    """Gives whether float32 will do for it, and notes for the manifest."""

    task, heading, phase = "review_float64", "look at its float64", "reading the graph"
    model: str

    def work(self, out: Path) -> tuple[bool, tuple[str, ...]]:
        from trtd.compiler.graph.float64 import NARROWED, has_float64, lossy_nodes
        from trtd.compiler.graph.normalisation import load_model

        graph = load_model(Path(self.model)).graph
        return not lossy_nodes(graph), (NARROWED,) * has_float64(graph)


class Finding(Struct, frozen=True):
    """Of a comparison with the original."""

    error: str | None = None
    notes: tuple[str, ...] = ()
    cosine: float | None = None
    cure: tuple[str, ...] = ()  # Nodes that end the error if they are kept in a higher precision.
    is_inaccurate: bool = False  # The error is of outputs that differ.
    fails_here: bool = False  # The error is of an engine that is wrong on this host.
    seconds: float | None = None  # That a search took.
    accuracy: Accuracy | None = None


class Comparing(Step[Finding], frozen=True, kw_only=True):
    original: str
    fixed: dict[str, Any]  # The inputs that are constants in all that is made from it.
    profile: ProfileRanges
    data: str | None


class Prove(Comparing, frozen=True):
    """Is refused if the repair is not shown to be right."""

    task, heading, phase = "prove", "prove the repair", "proving the repair"
    min_cosine: float | None
    repaired: str
    tolerance: Tolerance

    def work(self, out: Path) -> Finding:
        from trtd.compiler.verify.proof import CannotProve, prove

        tolerance = self.tolerance
        try:
            found = prove(
                Path(self.original),
                Path(self.repaired),
                self.profile["shapes"],
                self.profile["values"],
                _path(self.data),
                tolerance.min_cosine if self.min_cosine is None else self.min_cosine,
                tolerance.traced_batch,
                is_rounded=tolerance.is_rounded,
                fixed=self.fixed,
            )
        except CannotProve as error:
            raise Refused(str(error), error.cure) from None
        return _finding(found)


class Check(Comparing, frozen=True):
    """Leaves in `out` the cases that the engine is to run."""

    task, heading, phase = "check_graph", "check accuracy", "checking accuracy"
    converted: str | None
    criteria: Criteria
    headroom: bool  # A value that nearly overflows is a fault too, if it has a cure.
    engine_runs: bool

    def work(self, out: Path) -> Finding:
        from trtd.compiler.verify.gate import check_graph

        found = check_graph(
            Path(self.original),
            _path(self.converted),
            out,
            _cases(self.data, self.profile),
            self.criteria,
            headroom=self.headroom,
            engine_runs=self.engine_runs,
            fixed=self.fixed,
        )
        return _finding(found)


class Search(Step[Finding], frozen=True):
    task, phase = "search_graph", "searching for the sensitive layers"
    heading = "search for the layers to keep in a higher precision"
    model: str  # It has had every pass but its precision's.
    settings: Settings
    calibration: str | None
    profile: ProfileRanges
    data: str | None
    criteria: Criteria
    seconds: float
    engine_runs: bool

    def work(self, out: Path) -> Finding:
        from trtd.compiler.verify.search import search_graph

        began = time.monotonic()
        found = search_graph(
            Path(self.model),
            settings=self.settings,
            calibration=_path(self.calibration),
            spec=_cases(self.data, self.profile),
            criteria=self.criteria,
            seconds=self.seconds,
            engine_runs=self.engine_runs,
        )
        return msgspec.structs.replace(_finding(found), seconds=round(time.monotonic() - began, 3))


class CheckOutputs(Step[Finding], frozen=True):
    task, heading, phase = "check_outputs", "compare the engine's outputs", "checking accuracy"
    cases: str
    criteria: Criteria

    def work(self, out: Path) -> Finding:
        from trtd.compiler.verify.verdicts import check_outputs

        return _finding(check_outputs(Path(self.cases), self.criteria))


class Cut(Step[list[Piece]], frozen=True):
    task, heading, phase = "partition", "cut into pieces", "cutting the model into pieces"
    model: str
    cpu_nodes: tuple[str, ...]
    unparsable: list[str]
    profile: ProfileRanges
    data: str | None

    def work(self, out: Path) -> list[Piece]:
        from trtd.compiler.partition.cut import partition

        return partition(
            Path(self.model),
            out,
            cpu_nodes=self.cpu_nodes,
            unparsable=self.unparsable,
            data=_path(self.data),
            shapes=self.profile["shapes"],
            values=self.profile["values"],
        )


class Save(Step[bool], frozen=True):
    task, heading, phase = "save_graph", "save the graph", "saving the graph"
    model: str
    name: str

    def work(self, out: Path) -> bool:
        from trtd.compiler.graph.session import save

        save(Path(self.model), out, self.name)
        return True


class WriteSample(Step[bool], frozen=True):
    task, heading, phase = "write_sample", "write the sample model", "writing the sample model"

    def work(self, out: Path) -> bool:
        from trtd.compiler.sample_model import write_sample

        write_sample(out)
        return True


def _finding(result: object) -> Finding:
    return msgspec.convert(result, Finding, from_attributes=True)


def _cases(data: str | None, profile: ProfileRanges) -> "CaseSpec":
    from trtd.compiler.verify.oracle import CaseSpec

    return CaseSpec(_path(data), profile["shapes"], profile["values"])


def _path(name: str | None) -> Path | None:
    return Path(name) if name else None
