"""Answers a client whose shapes missed: with a profile that is on its way, or a new one."""

import asyncio
from dataclasses import dataclass

from trtd.base.errors import ModelError, TrtdError, did_you_mean, quoted
from trtd.base.logs import log
from trtd.base.names import owner_of
from trtd.builds.modes import may_have_modes
from trtd.builds.spec import ChoosingShapes
from trtd.config.build import BuildConfig
from trtd.control.messages import ShapeReply, ShapeRequest
from trtd.controller.decide import Build, Fail, Hold
from trtd.controller.dirty import DirtyModels
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.models.info import Tensor
from trtd.models.results import Invalid, SourceModel
from trtd.shapes import misses
from trtd.shapes.axes import Resolved
from trtd.shapes.misses import Learned
from trtd.store.layout import Slot
from trtd.store.records import LearnedProfiles
from trtd.watch.catalogue import Catalogue

POLL = 0.02
READING_TIMEOUT = 2.0


@dataclass(frozen=True)
class _Subject:
    """The model or piece that missed."""

    build: BuildConfig
    inputs: tuple[Tensor, ...]
    states: list[SlotState]
    sums: dict[str, str]
    known: Resolved  # A piece's trace; for a model, the values that its own profiles give.
    piece: str | None = None


@dataclass
class OnDemand:
    dirty: DirtyModels
    table: SlotTable
    catalogue: Catalogue
    prober: HostProber
    learned: LearnedProfiles

    async def await_reading(self, request: ShapeRequest) -> None:
        """The model may have arrived this instant. A large one is not waited for."""
        if (name := owner_of(request.model)) not in self.catalogue.models:
            await self.catalogue.scan()
        for _ in range(round(READING_TIMEOUT / POLL)):
            if name not in self.catalogue.models or not self.catalogue.models[name].changed:
                return
            await asyncio.sleep(POLL)

    def answer(self, request: ShapeRequest) -> ShapeReply:
        """Idempotent but for the order of use, so many clients may miss at once."""
        name = owner_of(request.model)
        if not (tracked := self.catalogue.models.get(name)):
            hint = did_you_mean(name, self.catalogue.models) or " `trtd status` lists them."
            raise TrtdError(f'There is no model "{name}".{hint}')
        reading = tracked.reading
        if reading and isinstance(reading.outcome, Invalid) and not tracked.changed:
            raise TrtdError(reading.outcome.message)
        if tracked.changed or not reading or not isinstance(model := reading.outcome, SourceModel):
            return ShapeReply("The daemon has yet to read the whole model.")
        assert reading.layers
        if not (build := reading.layers.builds.get(request.target)):
            raise TrtdError(
                f'It has no target "{request.target}", only {quoted(reading.layers.builds)}.'
            )
        if name != request.model:
            return ShapeReply(self._reply(request, self._piece(request, build)))
        states = [s for s in self.table.of_model(name).values() if s.slot.target == request.target]
        if any(_is_rolled_back(state, model) for state in states):
            raise TrtdError(f"It is rolled back, so it learns nothing until `trtd unpin {name}`.")
        if any(isinstance(state.action, Hold) for state in states):
            raise TrtdError(f"It is held, so it learns nothing until `trtd accept {name}`.")
        values = next((s.spec.recipe.values for s in states if s.spec), {})
        dims = (dim for profile in reading.layers.profiles.values() for dim in profile.dims.items())
        sums = {axis: dim for axis, dim in dims if isinstance(dim, str)}
        subject = _Subject(build, model.info.inputs, states, sums, Resolved({}, values))
        version = " ".join(file.sha256 for file in (model.graph, *model.external.values()))
        recipes = (state.entry.manifest.recipe for state in states if state.entry)
        served = {
            (reading.is_version(recipe.model, recipe.external), bool(recipe.settings.io_precision))
            for recipe in recipes
        }
        if served and (True, build.io_precision == "fp16") not in served:
            return ShapeReply(self._reply(request, subject))  # It may yet be held, so is not run.
        progress = self._reply(request, subject)
        return ShapeReply(progress, model.graph.path, version, build.io_precision)

    def _piece(self, request: ShapeRequest, build: BuildConfig) -> _Subject:
        states = [
            state
            for slot, state in self.table.pieces_of(owner_of(request.model)).items()
            if slot[:2] == (request.target, request.model)
        ]
        traced = (s.spec for s in states if not s.slot.is_learned)
        if not (spec := next(filter(None, traced), None)):
            raise TrtdError("The model no longer has that piece.")
        info, known = spec.model.info, Resolved(spec.recipe.shapes, spec.recipe.values)
        return _Subject(build, info.inputs, states, {}, known, info.outputs[0].name)

    def _reply(self, request: ShapeRequest, subject: _Subject) -> str:
        misses.check(subject.inputs, request.shapes, request.values)
        covering = [
            state
            for state in subject.states
            if state.spec
            and (own := state.spec.recipe.for_profile(state.slot.profile))
            and misses.covers(own.shapes, request.shapes)
            and misses.covers(own.values, request.values)
            and own.fixed_inputs.answer_for(request.values)
        ]
        if pending := [state for state in covering if not isinstance(state.action, Fail)]:
            return _on_its_way(pending[0].slot.profile)
        if any(map(_may_get_other_ranges, subject.states)):
            return "The daemon has yet to choose its shapes."
        # A wide profile may fail where a narrow one builds, but a learned one would fail again.
        learns = subject.build.learns_pieces if subject.piece else subject.build.on_demand
        for state in covering:
            is_final = not learns or state.slot.is_learned
            if is_final and isinstance(state.action, Fail):
                raise TrtdError(
                    f'The profile "{state.slot.profile}" failed: {state.action.message}'
                )
        if problem := self.prober.targets[request.target].library_problem:
            return problem
        if not learns:
            raise TrtdError(
                "Add a profile for those shapes, or set on_demand = true under [build]."
            )
        return self._learn(request, subject)

    def _learn(self, request: ShapeRequest, subject: _Subject) -> str:
        build, name, learned = (
            subject.build,
            owner_of(request.model),
            _profile_for(request, subject),
        )
        others = self.learned.of(request.target, name)
        is_new = not others.pop(learned.name, None)
        # Keep what is being built, or competing requests would cancel each other's builds.
        kept = self._busy_profiles(request.target, name)
        # A piece's engine is of no use without the profile of the model that leads to it.
        kept |= {profile for profile, other in others.items() if subject.piece and not other.piece}
        while len(others) >= build.most_learned:
            if not (oldest := next((n for n in reversed(others) if n not in kept), None)):
                return (
                    f"All {build.most_learned} of its on_demand_profiles are in use or being built."
                )
            del others[oldest]
        self.learned.keep(request.target, name, [learned, *others.values()])
        self.dirty.mark(name)
        if is_new:
            slot = Slot(request.target, request.model, learned.name)
            log.info(
                "learned", slot=str(slot), shapes={n: str(r) for n, r in learned.shapes.items()}
            )
        return _on_its_way(learned.name)

    def _busy_profiles(self, target: str, name: str) -> set[str]:
        states = self.table.of_model(name) | self.table.pieces_of(name)
        return {
            slot.whole.profile
            for slot, state in states.items()
            if slot.target == target
            and not state.published
            and state.row
            and not state.row.is_at_rest
        }


def _may_get_other_ranges(state: SlotState) -> bool:
    """A first build that is refused may give way to one for each mode."""
    if isinstance(state.desired, ChoosingShapes):
        return not state.desired.stuck
    is_first = isinstance(state.action, Build) and not state.published
    spec = state.spec
    return bool(is_first and spec and not spec.recipe.mode and may_have_modes(spec.model.info))


def _is_rolled_back(state: SlotState, model: SourceModel) -> bool:
    """Its files then hold what the operator rejected, which must be neither built nor run."""
    if not state.record.pin or not state.entry:
        return False
    pinned = state.entry.manifest.recipe
    external = {location: file.sha256 for location, file in model.external.items()}
    return (pinned.model, pinned.external) != (model.graph.sha256, external)


def _profile_for(request: ShapeRequest, subject: _Subject) -> Learned:
    values = {n: numbers for n, numbers in request.values.items() if n in subject.known.values}
    ranges = misses.learn(subject.inputs, request.shapes, values, subject.sums, subject.known)
    implied = {n: limits.min for n, limits in ranges.shapes.items()}
    count, most = misses.elements(implied | request.shapes, values), subject.build.most_elements
    if count > most:
        raise ModelError(
            f"Those are {count} elements, and on_demand_max_elements is {most}. "
            "Raise it, or send less at once."
        )
    learned = Learned(ranges.shapes, ranges.values, subject.piece)
    if not learned.fits(subject.inputs):
        raise ModelError("No profile of those shapes suits the model. Write one in its sidecar.")
    return learned


def _on_its_way(profile: str) -> str:
    return f'The profile "{profile}" will, once it is built.'
