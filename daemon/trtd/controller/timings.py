"""Keeps a stopwatch on each slot that has work, from its first job to its publish."""

from dataclasses import dataclass

from trtd.builds.job_status import JobStatus
from trtd.builds.stopwatch import Stopwatch
from trtd.config.schema import CurrentConfig
from trtd.controller.decide import Fail, NoOp
from trtd.controller.review import is_rebuild
from trtd.controller.slot_table import SlotState
from trtd.models.results import ReadResult, SourceModel
from trtd.store.build_times import BuildKind, BuildTimes
from trtd.store.layout import Layout


@dataclass
class Timings:
    config: CurrentConfig
    layout: Layout

    def follow(self, state: SlotState, reading: ReadResult | None, job: JobStatus | None) -> None:
        """Called with each of its steps. `job` is the one that it claims."""
        if isinstance(state.action, NoOp | Fail):
            state.stopwatch = None
            return
        subject = _subject(state, reading)
        if state.stopwatch and subject not in (None, state.stopwatch.subject):
            state.stopwatch = None
        of_pieces = (each for p in state.pieces if p.stopwatch for each in p.stopwatch.jobs)
        if not (jobs := {each for each in (job, state.analysis, *of_pieces) if each}):
            return
        if not state.stopwatch:
            times = BuildTimes(self.layout, self.config().models_dir)
            state.stopwatch = Stopwatch(times, state.slot.model, _kind(state), subject)
        state.stopwatch.expect(_kind(state))
        state.stopwatch.jobs |= jobs


def _subject(state: SlotState, reading: ReadResult | None) -> object:
    """Not its key where there is a choice, since choosing and proving the shapes changes that."""
    if not reading:
        return state.spec.key if state.spec else None
    model = reading.outcome
    return (model.digest, reading.layers) if isinstance(model, SourceModel) else None


def _kind(state: SlotState) -> BuildKind:
    target, _, profile = state.slot
    if not (spec := state.spec):
        return BuildKind(target, profile)
    is_again = state.is_served or (
        state.entry and is_rebuild(state.entry.manifest.recipe, spec.recipe)
    )
    return BuildKind(target, profile, spec.recipe.settings.precision, bool(is_again))
