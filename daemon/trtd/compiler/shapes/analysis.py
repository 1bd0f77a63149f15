"""The task: gather the evidence, choose the ranges that are not written, and check the rest."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.structure import name_of
from trtd.compiler.graph.tracer import Fault, load_for_tracing
from trtd.compiler.samples.dataset import Dataset
from trtd.compiler.shapes.budget import Budget, Served
from trtd.compiler.shapes.chooser import Choice, Chooser, prove_corner
from trtd.compiler.shapes.evidence import DEFAULT_BATCH, Evidence, Wanted
from trtd.compiler.shapes.limits import explore, find_anchor, first_sizes
from trtd.compiler.shapes.modes import switches_of
from trtd.compiler.shapes.prover import RUNTIME_STEP, Prover
from trtd.compiler.shapes.roles import Role, is_cache
from trtd.compiler.shapes.space import Space, Variable
from trtd.runtime.failures import Refused
from trtd.runtime.protocol import AxisRequest, ChosenAxis, Range, ShapesRequest, ShapesResult

_BOUNDS = ("min", "opt", "max")


def choose_shapes(request: ShapesRequest) -> ShapesResult:
    evidence = Evidence(request["facts"], encoded=_encoded(request))
    evidence.is_cached_step = any(
        is_cache(n) and v in (True, 1) for n, v in request["fixed"].items()
    )
    model = load_for_tracing(Path(request["model"]), request["fixed"])
    if data := request["data"]:
        evidence.samples = _sample_shapes(Path(data), model.graph)
    try:
        analysis = Analysis(model, evidence, request["values"])
        result = analysis.of(request["axes"], request.get("served"))
    except CannotRunGraph as error:
        raise Refused(str(error)) from None
    switches = list(map(name_of, switches_of(model.graph)))
    return {**result, "switches": switches, "weights_read": analysis.prover.weights_read}


def _sample_shapes(path: Path, graph: ir.Graph) -> list[dict[str, tuple[int, ...]]]:
    try:
        return Dataset.open(path, model_inputs(graph), "the sample data").shapes()
    except (Refused, CannotRunGraph):  # The step that needs the samples reports this.
        return []


def _encoded(request: ShapesRequest) -> dict[Role, Wanted]:
    """What the encoder beside a decoder gives, across the range that it gets itself."""
    if not (encoder := request["encoder"]):
        return {}
    try:
        model = load_for_tracing(Path(encoder["model"]), {})
        analysis = Analysis(model, Evidence(request["facts"]), {})
        chooser, fault = analysis.choose(encoder["axes"])
    except (Refused, CannotRunGraph):  # Its own slot reports this.
        return {}
    if fault:
        return {}
    traces = (analysis.prover.trace(chooser.space.shapes(chooser.corner(n))) for n in range(3))
    outputs = (trace.of(model.graph.outputs[0]) for trace in traces)
    shapes = [each.sizes for each in outputs if each.sizes and len(each.sizes) == 3]
    if len(shapes) < 3:
        return {}
    batch, length, _ = zip(*shapes, strict=True)
    reason = "that is what the encoder beside it gives"
    smaller = {Role.BATCH: Wanted(batch, reason)} if batch[2] < DEFAULT_BATCH[2] else {}
    is_open = (
        chooser.choices[v.name].is_open for v in chooser.space.free if v.role is not Role.BATCH
    )
    return {Role.ENCODED: Wanted(length, reason, any(is_open)), **smaller}


@dataclass
class Analysis:
    model: ir.Model
    evidence: Evidence
    values: dict[str, Range]

    def __post_init__(self) -> None:
        self.prover = Prover(self.model, {name: each["opt"] for name, each in self.values.items()})

    def of(self, axes: list[AxisRequest], served: Served | None = None) -> ShapesResult:
        if all(axis["span"] for axis in axes):
            self.prover.maker.guesses_positions = False
            space = Space(axes, self.model.graph, guess_masks=False)
            if not (found := self._check(space)):
                return self._result(space, _as_wanted(space, self.evidence))
        else:
            chooser, fault = self.choose(axes)
            if not fault:
                (budget := Budget(chooser)).spend()
                budget.cover(served or {})
                return self._result(chooser.space, chooser.choices)
            space, found = chooser.space, ("", fault)
        return self._after_fault(axes, space, *found)

    def choose(
        self, axes: list[AxisRequest], needs_runs: bool = False
    ) -> tuple[Chooser, Fault | None]:
        """Traces alone are tried first, since they cost a small part of what runs do."""
        attempts, plain = [], Space(axes, self.model.graph, guess_masks=False)
        ones = plain.shapes({variable.name: 1 for variable in plain.free})
        runs_one_item = any(axis["position"] for axis in axes) or not self.prover.trace(ones).fault
        for self.prover.uses_runtime in (True,) if needs_runs else (False, True):
            for guess_masks in (True, False):
                space = Space(axes, self.model.graph, guess_masks, runs_one_item)
                attempts.append(self._attempt(space))
                if not attempts[-1][1]:
                    return attempts[-1]
                if not any(variable.terms for variable in space.variables.values()):
                    break
        return attempts[0]

    def _attempt(self, space: Space) -> tuple[Chooser, Fault | None]:
        prover, start = self.prover, first_sizes(space, self.evidence)
        anchor, fault = find_anchor(space, prover, start)
        if fault and not prover.confirmed_fault(space.shapes(anchor)):
            fault = prover.fault(space.shapes(anchor))
        chooser = Chooser(space, prover, self.evidence, anchor, {})
        if fault or (fault := prover.prove(space.shapes(anchor))):
            return chooser, fault
        chooser.limits = explore(space, prover, anchor)
        return chooser, chooser.choose(narrows_by_runs=prover.uses_runtime)

    def _check(self, space: Space) -> tuple[str, Fault] | None:
        """The first bound of a written range at which the graph fails."""
        spans = {variable.name: variable.written or (0, 0, 0) for variable in space.free}
        least = {name: span[0] for name, span in spans.items()}
        for index, bound in enumerate(_BOUNDS):
            sizes = {name: span[index] for name, span in spans.items()}
            self.prover.values = {n: v[bound] for n, v in self.values.items()}  # type: ignore[literal-required]
            fault = self.prover.confirmed_fault(space.shapes(sizes))
            if fault := fault or prove_corner(space, self.prover, sizes, least):
                return bound, fault
        return None

    def _after_fault(
        self, axes: list[AxisRequest], space: Space, bound: str, fault: Fault
    ) -> ShapesResult:
        """Find the true limits, as though nothing were written, and hold the range to them."""
        is_written = any(axis["span"] for axis in axes)
        blank: list[AxisRequest] = [{**axis, "span": None} for axis in axes]
        needs_runs = fault.step == RUNTIME_STEP  # No trace would find its limit.
        chooser, again = self.choose(blank, needs_runs) if is_written else (None, fault)
        if again or not chooser:
            return self._runs_nowhere(axes, space, fault)
        written = {(axis["input"], axis["position"]): axis["span"] for axis in axes}
        errors = []
        for variable in chooser.space.free:
            if span := written[variable.places[0]]:
                errors += _hold_to_limits(variable, span, chooser)
        if chooser.narrow_until_it_runs():
            chooser.choose(narrows_by_runs=True)
        where = f"the profile's {bound}" if bound else "the written sizes"
        error = errors[0] if errors else f"it does not run at {where}: {fault.reason}"
        return {**self._result(chooser.space, chooser.choices), "error": error}

    def _runs_nowhere(self, axes: list[AxisRequest], space: Space, fault: Fault) -> ShapesResult:
        # A run may fail for its made-up values, and a trace that no run confirms may be wrong.
        is_in_doubt = fault.step == RUNTIME_STEP or not self.prover.has_runtime
        is_guessed = any(axis["position"] and not axis["span"] for axis in axes)
        if is_in_doubt and (self.prover.has_shape_tensors or not is_guessed):
            self.prover.unproved = f"it did not run on made-up inputs: {fault.message}"
            return self._result(space, _as_wanted(space, self.evidence))
        error = f"no sizes were found at which it runs: {fault.message}"
        return {"axes": [], "notes": [], "error": error, "switches": []}

    def _result(self, space: Space, choices: dict[str, Choice]) -> ShapesResult:
        corners = [{name: choice.span[n] for name, choice in choices.items()} for n in range(3)]
        axes = [
            ChosenAxis(
                name=variable.name,
                places=variable.places,
                span=[max(space.size(variable.name, corner, {}), 0) for corner in corners],
                reason=_reason(variable, choices),
            )
            for variable in space.variables.values()
        ]
        unproved = self.prover.unproved
        notes = [f"the range of shapes is not proved, since {unproved}"] if unproved else []
        return {"axes": axes, "notes": notes, "error": None, "switches": []}


def _as_wanted(space: Space, evidence: Evidence) -> dict[str, Choice]:
    wanted = {variable.name: evidence.wanted(variable) for variable in space.free}
    return {name: Choice(list(each.span), [each.reason]) for name, each in wanted.items()}


def _reason(variable: Variable, choices: dict[str, Choice]) -> str:
    if variable.written:
        return ""
    if not variable.terms:
        return "; ".join(choices[variable.name].reasons)
    terms = [name if factor == 1 else f"{factor}*{name}" for name, factor in variable.terms.items()]
    return "it is " + " + ".join(terms + [str(variable.offset)] * bool(variable.offset))


def _hold_to_limits(variable: Variable, span: list[int], chooser: Chooser) -> list[str]:
    """Sets the variable's choice to as much of `span` as runs, and says what does not."""
    limits, errors, sizes = chooser.limits[variable.name], [], []
    tensor, position = variable.places[0]
    name = position if variable.name == f"{tensor}[{position}]" else f'"{variable.name}"'
    for asked in span:
        if not (fault := limits.fault_at(asked)):
            sizes.append(asked if limits.step else limits.anchor)
            continue
        sizes.append(limits.snap(max(asked, limits.step or 1)))
        if not limits.step:
            sizes[-1], limit = limits.anchor, f"must be {limits.anchor}"
        elif (bound := limits.furthest(asked)).beyond:
            sizes[-1], fault = bound.size, bound.beyond
            limit = f"{'may be at most' if asked > bound.size else 'must be at least'} {bound.size}"
        else:
            limit = f"runs only at sizes {limits.step} apart, such as {sizes[-1]}"
        subject = f'axis {name} of input "{tensor}"'
        errors.append(f"{subject} {limit}, and the profile asks for {asked}: {fault.reason}")
    chooser.choices[variable.name] = Choice(sorted(sizes), [])
    return errors[::-1]
