"""How far a new version's answers are from the serving version's, by the gate's own measures."""

from itertools import chain
from pathlib import Path
from typing import Any

from trtd.base.accuracy import Criteria, Limits
from trtd.compiler.steps import Step
from trtd.runtime.failures import Refused
from trtd.runtime.protocol import ProfileRanges


class MeasureDrift(Step[tuple[float, str]], frozen=True):
    """Gives the drift, and the same in words. Is refused if the two cannot be compared."""

    task, heading, phase = "drift", "compare with the serving version", "measuring its drift"
    serving: str
    serving_fixed: dict[str, Any]
    model: str
    fixed: dict[str, Any]
    profile: ProfileRanges
    data: str
    criteria: Criteria

    def work(self, out: Path) -> tuple[float, str]:
        from trtd.compiler.graph.session import CannotRunGraph
        from trtd.compiler.verify.oracle import CaseSpec, Oracle
        from trtd.compiler.verify.references import References

        cases = CaseSpec(Path(self.data), self.profile["shapes"], self.profile["values"])
        with (
            Oracle.of(Path(self.serving), self.serving_fixed, ()) as old,
            Oracle.of(Path(self.model), self.fixed, ()) as new,
        ):
            (inputs, outputs), (new_inputs, new_outputs) = (
                ({value.name for value in graph.inputs}, {value.name for value in graph.outputs})
                for graph in (old.model.graph, new.model.graph)
            )
            if inputs != new_inputs or not outputs <= new_outputs:
                raise Refused("the two have different inputs or outputs")
            try:
                references = References(old, cases, self.criteria, engine_runs=False)
                if references.are_generated:
                    raise Refused("the serving version does not run on the samples")
                every = chain(references.first, references.rest())
                found = old.judge(every, new.run, Limits(-1, 0), self.criteria.classes, 0)
            except CannotRunGraph as error:
                raise Refused(f"ONNX Runtime cannot run both: {error}") from None
        if found.agreement is None:
            raise Refused("no output can be compared")
        return round(1 - found.agreement, 6), found.summary or found.fault or ""
