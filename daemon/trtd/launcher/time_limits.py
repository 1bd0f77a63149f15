"""How much processor time a worker may use. A busy host does not make it run out sooner."""

import errno
import signal
from dataclasses import dataclass

from trtd.config.schema import Workers
from trtd.config.units import format_duration
from trtd.launcher.errors import Overran
from trtd.models.results import SampleSet, SourceModel

_MB = 1e6
# Each is seconds, and seconds for each MB.
_RUN, _STEP, _ANALYSIS = (15, 15), (300, 10), (180, 1)
_END_THE_LOOP = (
    "If it has a Loop, export it with one that ends, or set the input that ends it with `fixed`."
)
_MORE = "If it only needs more, raise workers.timeout, and this limit grows with it."


@dataclass(frozen=True)
class TimeLimits:
    """In seconds, and 0 for none. `runtime/parent_link.py` keeps to them."""

    run: float = 0  # Of one run of a graph, and as much again for each MB of its inputs.
    step: float = 0  # Of the whole task.
    step_counts_runs: bool = False
    step_cure: str = "Simplify the graph."
    may_loop: bool = True

    @classmethod
    def for_step(cls, model: SourceModel, timeout: float) -> "TimeLimits":
        sets = (each for each in model.data.values() if isinstance(each, SampleSet))
        samples = (*model.data.values(), *(f for each in sets for f in each.members.values()))
        size = model.size + sum(file.stamp.size for file in samples)
        run, step = _scaled(_RUN, model.size, timeout), _scaled(_STEP, size, timeout)
        return cls(run, step, may_loop="Loop" in model.info.operators)

    @classmethod
    def for_analysis(cls, model_size: int, timeout: float) -> "TimeLimits":
        run, step = (_scaled(limit, model_size, timeout) for limit in (_RUN, _ANALYSIS))
        return cls(run, step, True, "Write a profile with a smaller max for each axis.")

    def overrun(self, code: int, phase: str) -> Overran | None:
        """What a worker's exit code says, if one of these stopped it while it was in `phase`."""
        numbers = (-code, code - 128)  # Directly, or as a container runner says it.
        if self.run and (signal.SIGPROF in numbers or code == errno.ENOMEM):
            time = f"processor time, {format_duration(round(self.run))} or more"
            cure = _END_THE_LOOP if self.may_loop else "Make its tensors smaller."
            return Overran(
                f"a run of the graph did not end within its limit of "
                f"{'memory' if code == errno.ENOMEM else time}, while {phase}. {cure} {_MORE}"
            )
        if self.step and signal.SIGVTALRM in numbers:
            return Overran(
                f"it was stopped after {format_duration(round(self.step))} of processor time, "
                f"while {phase}. {self.step_cure} {_MORE}"
            )
        return None


def _scaled(limit: tuple[int, int], size: int, timeout: float) -> float:
    return (limit[0] + limit[1] * size / _MB) * max(1, timeout / Workers().timeout)
