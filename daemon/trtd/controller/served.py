"""Keeps what a slot serves loadable, while its model's files hold another version or none.

A pinned, held or failed slot gets a second `SlotState`, which wants the version that the slot must
go on serving, and builds it from its kept source. It is decided on like any slot. The slot's own
state goes on following the model.
"""

from dataclasses import dataclass, replace

from trtd.builds.queue import Queue
from trtd.builds.rebuilds import kept_model, spec_again
from trtd.builds.spec import BuildSpec, HostNotReady, Unbuildable
from trtd.config.layers import layer
from trtd.config.schema import CurrentConfig, Sidecar
from trtd.controller import inheritance, pieces, staleness
from trtd.controller.decide import (
    Action,
    Fail,
    Hold,
    KeptBack,
    NoOp,
    Publish,
    Step,
    Trial,
    Wait,
    decide,
)
from trtd.controller.desired import DesiredState, Idle, Outgoing, Removed
from trtd.controller.ledger import Ledger, graph_of
from trtd.controller.observer import Assessment, Observer
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.models.discovery import SUFFIX
from trtd.models.results import BeingWritten
from trtd.recipes.versions import version_key
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.sources import Sources

AWAITS_SERVED = Wait("waiting until the version that it replaces has been built again")
_REJECTED = KeptBack(
    "its model is pinned, and its files hold a rejected version. Replace them, then `trtd unpin`",
    stuck=True,
)
_NOT_KEPT = Unbuildable("no copy of its model is kept. Put that model back in models_dir")
_LEFT_AS_IT_IS = Idle("its engine loads, and cannot be checked")


@dataclass
class ServedVersions:
    config: CurrentConfig
    table: SlotTable
    ledger: Ledger
    sources: Sources
    entries: Entries
    prober: HostProber
    observer: Observer
    queue: Queue

    def inherit(self, name: str) -> list[inheritance.Pin]:
        states = self.table.of_model(name).values()
        return list(inheritance.inherit(states, self.config().targets, self.ledger, self.sources))

    def is_needed(self, state: SlotState) -> bool:
        """Goes by the slot's own last step."""
        key, action, desired = self.ledger.owed_key(state), state.action, state.desired
        if state.record.pin:
            return True
        is_leaving = isinstance(desired, Removed) and desired.at_once
        if not key or is_leaving or state.slot.target not in self.prober.targets:
            return False
        is_unfit = not self._is_fit(state.published, state)
        if state.spec and state.spec.version_key == key:
            # Its kept settings may pass where today's do not.
            return is_unfit and isinstance(action, Fail) and not state.cancelled
        if isinstance(action, Fail) or (isinstance(action, Wait) and action.stuck):
            return True
        if isinstance(desired, BeingWritten):
            return is_unfit
        if not state.spec:  # It will soon be known.
            return bool(state.served)
        # A new version that may well be published is not kept waiting for the one that it replaces.
        wanted = self.ledger.wanted(state)
        return is_unfit and (not state.entry or bool(wanted and wanted.stopped))

    def plan(self, state: SlotState) -> None:
        """Sets `state.served`, which `is_needed`."""
        served = state.served = state.served or SlotState(state.slot, state.record, is_served=True)
        served.record, served.published, served.pin = state.record, state.published, None
        pin, served.source = state.record.pin, None
        try:
            entry = self.entries.open(pin) if pin and not _shows(state, pin) else state.published
            spec, is_fit = self._spec(served), self._is_fit(entry, state)
        except OSError:  # The next look meets it too, and reports it.
            entry, spec, is_fit = None, None, True
        if served.audience and state.audience:
            served.audience &= state.audience
        if spec and (not is_fit or self._can_check(state, spec, entry)):
            served.want(spec)
        elif pin:
            served.pin = pin
            served.want(spec if isinstance(spec, BuildSpec) else state.desired)
        else:
            served.want(_LEFT_AS_IT_IS if is_fit else _NOT_KEPT)

    def decide(self, state: SlotState, now: float, is_building: bool) -> tuple[Assessment, Action]:
        served = state.served
        assert served
        assessment = self.observer.look(served, 0.0, is_building)
        if served.desired is _LEFT_AS_IT_IS:
            return assessment, NoOp()
        observed, engine = (
            assessment.observed,
            self.ledger.engine(state.slot, self.ledger.owed_key(state)),
        )
        if (entry := observed.candidate) and engine and engine.graph == graph_of(entry.manifest):
            observed = replace(observed, has_served=True)
        for_pieces = pieces.wait_for(served.pieces, entry == served.published)
        # A rollback is urgent, and its pieces can run on ONNX Runtime meanwhile.
        awaited = for_pieces if self.is_in_place(state) else None
        return assessment, decide(served.desired, observed, now, awaited)

    def is_in_place(self, state: SlotState) -> bool:
        """Whether the published engine is of the version that the slot must serve."""
        if state.served and state.served.pin:
            return _shows(state, state.served.pin)
        return bool(
            state.entry and version_key(state.entry.manifest.recipe) == self.ledger.owed_key(state)
        )

    def is_pinned(self, state: SlotState) -> bool:
        """A new slot of a pinned model counts, or it would serve what the others do not."""
        if state.record.pin or state.published or not state.spec or state.slot.is_piece:
            return bool(state.record.pin)
        others = [each for each in self.table.of_model(state.slot.model).values() if each.entry]
        return bool(others) and all(
            each.record.pin and each.entry
            and not each.entry.manifest.recipe.has_model_of(state.spec.recipe)
            for each in others
        )  # fmt: skip

    def own_step(self, state: SlotState, action: Action) -> Action:
        """What is left of a slot's next step towards its model's present version."""
        if not self.is_pinned(state):
            served = state.served.action if state.served else None
            # Without the served engine, there is nothing to compare a new version with.
            is_early = state.publishing or (not state.entry and isinstance(served, Step))
            is_judged = isinstance(action, Publish | Trial | Hold)
            return AWAITS_SERVED if is_early and is_judged else action
        spec = state.spec
        if spec and spec.version_key == self.ledger.owed_key(state):
            return NoOp()
        is_stuck = isinstance(action, Wait) and action.stuck
        has_no_version = isinstance(state.desired, Idle | Outgoing) or (not spec and is_stuck)
        if has_no_version:
            return NoOp()
        if self.ledger.wants_rejected(state):
            return NoOp() if state.record.pin else _REJECTED
        if isinstance(action, Publish | NoOp):
            cure = f"Run `trtd unpin {state.slot.model}` to publish it"
            return KeptBack(
                f"a new version is built, but the pin keeps it back. {cure}", stuck=True
            )
        return action

    def _spec(self, served: SlotState) -> BuildSpec | Unbuildable | HostNotReady | None:
        engine = self.ledger.engine(served.slot, self.ledger.owed_key(served))
        target = self.prober.targets.get(served.slot.target)
        if not target or not engine or not (source := engine.source):
            return None
        if not (model := kept_model(source, self.sources)):
            return None
        config, served.source = self.config(), source
        served.audience = self.ledger.audience_of(served.slot.model, source.recipe)
        today = layer(config, source.file[: -len(SUFFIX)], Sidecar()).builds.get(target.name)
        return spec_again(source, model, today or config.build, target, self.prober.tools)

    def _is_fit(self, entry: Entry | Damaged | None, state: SlotState) -> bool:
        target = self.prober.targets.get(state.slot.target)
        return isinstance(entry, Entry) and staleness.is_loadable(entry, target) is not False

    def _can_check(
        self, state: SlotState, spec: DesiredState, entry: Entry | Damaged | None
    ) -> bool:
        """An engine that loads is never built again for a new converter, repair or plugin."""
        if not isinstance(spec, BuildSpec) or not isinstance(entry, Entry):
            return False
        must_wait = spec.target.problem or (self.queue.paused and entry != state.entry)
        return not must_wait and not staleness.why_stale(entry, spec, None)


def _shows(state: SlotState, id: str) -> bool:
    return bool(state.published and state.published.id == id)
