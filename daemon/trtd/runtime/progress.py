"""Turns the builder's nested phases into one name and one fraction."""

from __future__ import annotations

from dataclasses import dataclass

from trtd.runtime import parent_link
from trtd.runtime.bindings import trt


@dataclass
class _Phase:
    steps: int
    done: int = 0


class Monitor(trt.IProgressMonitor):
    def __init__(self) -> None:
        trt.IProgressMonitor.__init__(self)
        self._phases: dict[str, _Phase] = {}
        self._furthest = 0.0

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self._phases[phase_name] = _Phase(max(num_steps, 1))
        self._report()

    def step_complete(self, phase_name: str, step: int) -> bool:
        if phase := self._phases.get(phase_name):
            phase.done = min(step + 1, phase.steps)
            self._report()
        return True

    def phase_finish(self, phase_name: str) -> None:
        self._phases.pop(phase_name, None)

    def _report(self) -> None:
        fraction, share = 0.0, 1.0
        for phase in list(self._phases.values()):
            share /= phase.steps
            fraction += share * phase.done
        # Inner phases repeat within a step, and a bar should not move backwards.
        self._furthest = min(1.0, max(self._furthest, fraction))
        parent_link.report(list(self._phases)[:3][-1].lower(), round(self._furthest, 3))
