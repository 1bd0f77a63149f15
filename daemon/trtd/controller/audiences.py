"""Opens and closes entries and logs as far as their models allow. Entries are stored private."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from trtd.base import audience
from trtd.base.audience import EVERYONE, PRIVATE, Audience
from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.controller.ledger import Ledger
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.models.results import ReadResult
from trtd.store.entries import Entries, Entry
from trtd.store.layout import Layout
from trtd.watch.catalogue import Catalogue

# Among an entry's grants: what it had before trtd knew of any. An earlier release opened them all.
_AT_FIRST = ""


class Audiences:
    """A model's **grant** on an entry is the audience that the entry's version of it last had.

    The model's present files may be another version. Their mode then limits the grant, and never
    widens it.
    """

    def __init__(
        self,
        layout: Layout,
        entries: Entries,
        table: SlotTable,
        catalogue: Catalogue,
        ledger: Ledger,
    ) -> None:
        self._ledger = ledger
        self._layout = layout
        self._entries = entries
        self._table = table
        self._catalogue = catalogue
        self._grants: dict[str, dict[str, Audience]] = {}  # By entry, then model.
        self._granted: defaultdict[str, set[str]] = defaultdict(set)  # By model, its entries.
        self._given: dict[str, Audience] = {}  # By entry, to save system calls.
        self._has_started = False
        self._saving = threading.Lock()  # Or a slow write could undo a later one.

    def start_once(self) -> None:
        """Close whatever no model accounts for. Call it once the slots have been read."""
        if self._has_started:
            return
        self._has_started = True
        held = {state.published.id for state in self._table.everything() if state.published}
        keys = {id.partition("/")[0] for id in held}
        with _logged(self._layout.store):
            ids = [*chain.from_iterable(map(self._entries.ids, os.listdir(self._layout.entries)))]
            for id in ids:
                with _logged(id):
                    grants = self._grants_on(id)
                    if id not in held and len(grants) == 1 and grants[_AT_FIRST] != PRIVATE:
                        self._save(id, grants)  # For a rollback.
                        self._entries.set_audience(id, PRIVATE)
            self._entries.keep_grants_of(ids)
        for path in self._layout.logs.glob("*.log"):
            if path.stem not in keys:
                with _logged(path):
                    audience.give(path, PRIVATE)

    def follow(self, name: str) -> None:
        """Bring all that was made from a model in line with its files."""
        for state in (states := self._states(name)):
            if state.published and not state.publishing:
                with _logged(state.published.id):
                    self._note_grant(name, state.published.id, state.entry, self._served(name))
        self._note_stored(name)
        for id in list(self._granted.get(name, ())):
            with _logged(id):
                self._apply(id)
        for state in states:
            self.note_in(state)

    async def open_for(self, state: SlotState, entry: Entry) -> None:
        """Before it is published in this slot. Its pieces must be readable by then too."""
        name = state.slot.owner
        # It was built again from a kept source, whose files are no longer to be seen.
        earlier = self._ledger.audience_of(name, entry.manifest.recipe) if state.source else None
        if earlier and name not in (grants := self._grants_on(entry.id)):
            grants[_AT_FIRST] = earlier
        if self._set_grant(name, entry.id, entry, self._served(name)):
            await in_thread(self._save, entry.id, self._grants[entry.id])  # At every publish.
        self._apply(entry.id, name)
        for piece in state.pieces:
            if piece.entry:
                self._note_grant(name, piece.entry.id, piece.entry, [entry, *self._served(name)])
                self._apply(piece.entry.id)
        if earlier and not self._present(name):
            for id in (entry.id, *(piece.entry.id for piece in state.pieces if piece.entry)):
                self._give(id, state.audience or earlier)

    def note_in(self, state: SlotState) -> None:
        """A slot's exports are no more open than its own model, even if its entry is shared."""
        name, entry = state.slot.owner, state.entry
        if not entry:
            state.audience = self._present(name)
        elif given := self._given.get(entry.id):
            state.audience = given & (self._allowed_by(name, entry.id) or state.audience or given)
        else:
            state.audience = None

    def prepare_log(self, state: SlotState, will_write: bool) -> None:
        if not state.spec or not (allowed := self._present(state.slot.owner)):
            return
        with _logged(path := self._layout.log(state.spec.key)):
            if will_write and not path.exists():
                audience.create(path, allowed).close()
            audience.give(path, allowed)

    def _note_stored(self, name: str) -> None:
        """An entry that no slot holds may be of the present version too, for another library."""
        ids, present = self._granted.get(name, set()), self._present(name)
        behind = {id for id in ids if self._grants[id][name] != present}
        if not present or all(self._holds(name, id) for id in behind):
            return
        stored: list[Entry] = []
        for id in ids:
            with _logged(id):
                stored += filter(None, [self._entries.described(id)])
        cuts = [each for each in stored if each.manifest.pieces]
        for entry in sorted(stored, key=lambda each: each not in cuts):
            if entry.id in behind and not self._holds(name, entry.id):
                self._note_grant(name, entry.id, entry, cuts)

    def _note_grant(self, name: str, id: str, entry: Entry | None, cuts: Iterable[Entry]) -> None:
        if self._set_grant(name, id, entry, cuts):
            self._save(id, self._grants[id])

    def _set_grant(self, name: str, id: str, entry: Entry | None, cuts: Iterable[Entry]) -> bool:
        """Whether it changed. `cuts` are the entries that it may be a piece of."""
        grants = self._grants_on(id)
        grant = self._grant_now(name, entry, cuts) if entry else None
        if not grant:
            last = self._ledger.audience_of(name, entry.manifest.recipe) if entry else None
            grant = (grants.get(name) or grants[_AT_FIRST]) & (last or EVERYONE)
        if is_new := grants.get(name) != grant:
            grants[name] = grant
            self._granted[name].add(id)
        return is_new

    def _grant_now(self, name: str, entry: Entry, cuts: Iterable[Entry]) -> Audience | None:
        """None if the entry's version of the model is not to be seen."""
        recipe = entry.manifest.recipe
        if (reading := self._reading(name)) and reading.is_version(recipe.model, recipe.external):
            return reading.audience
        grants = [
            self._grants.get(each.id, {}).get(name, PRIVATE)
            for each in cuts
            if any(file.sha256 == recipe.model for file in each.manifest.files.values())
        ]
        return audience.widest(grants) if grants else None

    def _apply(self, id: str, arriving: str | None = None) -> None:
        """Models with equal bytes share an entry, and the most open of them has no secret in it."""
        names = self._grants_on(id).keys() - {_AT_FIRST}
        holders = [name for name in names if name == arriving or self._holds(name, id)]
        allowed = [each for name in holders or names if (each := self._allowed_by(name, id))]
        try:
            if allowed and any(map(self._is_unread, holders)):  # That one may be more open.
                allowed.append(self._entries.audience(id))
            if not allowed:
                self._given[id] = self._entries.audience(id)
            elif self._given.get(id) != (wanted := audience.widest(allowed)) or arriving:
                self._give(id, wanted)
        except FileNotFoundError:  # It was evicted.
            self._given.pop(id, None)
            for name in self._grants.pop(id):
                self._granted.get(name, set()).discard(id)

    def _give(self, id: str, wanted: Audience) -> None:
        self._entries.set_audience(id, wanted)
        with _logged(path := self._layout.log(id.partition("/")[0])):
            audience.limit(path, wanted)
        self._given[id] = wanted

    def _holds(self, name: str, id: str) -> bool:
        return any(
            (state.published and state.published.id == id)
            or (state.publishing and any(lane.candidate == id for lane in state.lanes))
            for state in self._states(name)
        )

    def _served(self, name: str) -> list[Entry]:
        return [state.entry for state in self._table.of_model(name).values() if state.entry]

    def _states(self, name: str) -> tuple[SlotState, ...]:
        """Pieces come last, since they take their grants from their model's entries."""
        return (*self._table.of_model(name).values(), *self._table.pieces_of(name).values())

    def _allowed_by(self, name: str, id: str) -> Audience | None:
        """None while the model's files are gone or unread, which changes nothing."""
        present = self._present(name)
        return present and present & self._grants[id].get(name, PRIVATE)

    def _is_unread(self, name: str) -> bool:
        return name in self._catalogue.models and not self._reading(name)

    def _present(self, name: str) -> Audience | None:
        return reading.audience if (reading := self._reading(name)) else None

    def _reading(self, name: str) -> ReadResult | None:
        return tracked.reading if (tracked := self._catalogue.models.get(name)) else None

    def _grants_on(self, id: str) -> dict[str, Audience]:
        if id not in self._grants:
            self._grants[id] = {_AT_FIRST: self._entries.audience(id)} | self._entries.grants(id)
            for name in self._grants[id].keys() - {_AT_FIRST}:
                self._granted[name].add(id)
        return self._grants[id]

    def _save(self, id: str, grants: dict[str, Audience]) -> None:
        # A full disk must not keep an entry from being closed, or published.
        with _logged(id), self._saving:
            self._entries.save_grants(id, grants)


@contextlib.contextmanager
def _logged(subject: str | Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        log.warning("cannot set who may read it", path=str(subject), error=error.strerror)
