"""Answers a client whose shapes missed: with a profile that is on its way, or a new one."""

import asyncio
from dataclasses import dataclass

from trtd.config.build import Build
from trtd.control.messages import Demand, Promised
from trtd.errors import ModelError, TrtdError, did_you_mean, quoted
from trtd.logs import log
from trtd.models.catalogue import Catalogue
from trtd.models.outline import Tensor
from trtd.models.reading import Invalid, Model
from trtd.recipes import learning, requests
from trtd.recipes.learning import Learned
from trtd.recipes.shapes import Resolved
from trtd.service.board import SlotState
from trtd.service.decide import Fail
from trtd.service.parts import Parts
from trtd.store.layout import Slot
from trtd.store.names import owner_of

POLL = 0.02
READING_PATIENCE = 2.0


@dataclass(frozen=True)
class _Subject:
    """The model or piece that missed."""

    build: Build
    inputs: tuple[Tensor, ...]
    states: list[SlotState]
    sums: dict[str, str]
    known: Resolved  # A piece's trace; for a model, the values that its own profiles give.
    piece: str | None = None


async def await_reading(catalogue: Catalogue, demand: Demand) -> None:
    """The model may have arrived this instant. A large one is not waited for."""
    if (name := owner_of(demand.model)) not in catalogue.models:
        await catalogue.scan()
    for _ in range(round(READING_PATIENCE / POLL)):
        if name not in catalogue.models or not catalogue.models[name].changed:
            return
        await asyncio.sleep(POLL)


def answer(parts: Parts, demand: Demand) -> Promised:
    """Asking again changes nothing but the order of use, so any number may miss at once."""
    name = owner_of(demand.model)
    if not (tracked := parts.catalogue.models.get(name)):
        hint = did_you_mean(name, parts.catalogue.models) or " `trtd status` lists them."
        raise TrtdError(f'There is no model "{name}".{hint}')
    reading = tracked.reading
    if reading and isinstance(reading.outcome, Invalid) and not tracked.changed:
        raise TrtdError(reading.outcome.message)
    if tracked.changed or not reading or not isinstance(model := reading.outcome, Model):
        return Promised("The daemon has yet to read the whole model.")
    assert reading.layers
    if not (build := reading.layers.builds.get(demand.target)):
        raise TrtdError(
            f'It has no target "{demand.target}", only {quoted(reading.layers.builds)}.'
        )
    if name != demand.model:
        return Promised(_promise(parts, demand, _piece(parts, demand, build)))
    states = [s for s in parts.board.of_model(name).values() if s.slot.target == demand.target]
    if any(_is_rolled_back(state, model) for state in states):
        raise TrtdError(f"It is rolled back, so it learns nothing until `trtd unpin {name}`.")
    values = next((s.order.recipe.values for s in states if s.order), {})
    dims = (dim for profile in reading.layers.profiles.values() for dim in profile.dims.items())
    sums = {axis: dim for axis, dim in dims if isinstance(dim, str)}
    subject = _Subject(build, model.outline.inputs, states, sums, Resolved({}, values))
    version = " ".join(file.sha256 for file in (model.graph, *model.external.values()))
    return Promised(_promise(parts, demand, subject), model.graph.path, version)


def _is_rolled_back(state: SlotState, model: Model) -> bool:
    """Its files then hold what the operator rejected, which must be neither built nor run."""
    if not state.record.pin or not state.entry:
        return False
    pinned = state.entry.manifest.recipe
    external = {location: file.sha256 for location, file in model.external.items()}
    return (pinned.model, pinned.external) != (model.graph.sha256, external)


def _piece(parts: Parts, demand: Demand, build: Build) -> _Subject:
    states = [
        state
        for slot, state in parts.board.pieces_of(owner_of(demand.model)).items()
        if slot[:2] == (demand.target, demand.model)
    ]
    traced = (s.order for s in states if not s.slot.is_learned)
    if not (order := next(filter(None, traced), None)):
        raise TrtdError("The model no longer has that piece.")
    outline, known = order.model.outline, Resolved(order.recipe.shapes, order.recipe.values)
    return _Subject(build, outline.inputs, states, {}, known, outline.outputs[0].name)


def _promise(parts: Parts, demand: Demand, subject: _Subject) -> str:
    requests.check(subject.inputs, demand.shapes)
    covering = [
        state
        for state in subject.states
        if state.order
        and requests.covers(state.order.recipe.shapes, demand.shapes)
        and requests.covers(state.order.recipe.values, demand.values)
    ]
    if hopeful := [state for state in covering if not isinstance(state.action, Fail)]:
        return _on_its_way(hopeful[0].slot.profile)
    # A wide profile may fail where a narrow one builds, but a learned one would fail again.
    learns = subject.build.learns_pieces if subject.piece else subject.build.on_demand
    for state in covering:
        is_final = not learns or state.slot.is_learned
        if is_final and isinstance(state.action, Fail):
            raise TrtdError(f'The profile "{state.slot.profile}" failed: {state.action.message}')
    if problem := parts.survey.targets[demand.target].library_problem:
        return problem
    if not learns:
        raise TrtdError("Add a profile for those shapes, or set on_demand = true under [build].")
    return _learn(parts, demand, subject)


def _profile_for(demand: Demand, subject: _Subject) -> Learned:
    values = {n: numbers for n, numbers in demand.values.items() if n in subject.known.values}
    ranges = learning.learn(subject.inputs, demand.shapes, values, subject.sums, subject.known)
    implied = {n: limits.min for n, limits in ranges.shapes.items()}
    count, most = requests.elements(implied | demand.shapes, values), subject.build.most_elements
    if count > most:
        raise ModelError(
            f"Those are {count} elements, and on_demand_max_elements is {most}. "
            "Raise it, or send less at once."
        )
    learned = Learned(ranges.shapes, ranges.values, subject.piece)
    if not learned.fits(subject.inputs):
        raise ModelError("No profile of those shapes suits the model. Write one in its sidecar.")
    return learned


def _learn(parts: Parts, demand: Demand, subject: _Subject) -> str:
    build, name, learned = subject.build, owner_of(demand.model), _profile_for(demand, subject)
    others = parts.learned.of(demand.target, name)
    is_new = not others.pop(learned.name, None)
    # Forgetting what is still being built would let rival misses cancel each other for ever.
    kept = _busy_profiles(parts, demand.target, name)
    # A piece's engine is of no use without the profile of the model that leads to it.
    kept |= {profile for profile, other in others.items() if subject.piece and not other.piece}
    while len(others) >= build.most_learned:
        if not (oldest := next((n for n in reversed(others) if n not in kept), None)):
            return f"All {build.most_learned} of its on_demand_profiles are in use or being built."
        del others[oldest]
    parts.learned.keep(demand.target, name, [learned, *others.values()])
    parts.mark(name)
    if is_new:
        slot = Slot(demand.target, demand.model, learned.name)
        log.info("learned", slot=str(slot), shapes={n: str(r) for n, r in learned.shapes.items()})
    return _on_its_way(learned.name)


def _busy_profiles(parts: Parts, target: str, name: str) -> set[str]:
    states = parts.board.of_model(name) | parts.board.pieces_of(name)
    return {
        slot.profile
        for slot, state in states.items()
        if slot.target == target and not state.published and state.row and not state.row.is_at_rest
    }


def _on_its_way(profile: str) -> str:
    return f'The profile "{profile}" will, once it is built.'
