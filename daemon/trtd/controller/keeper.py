"""Puts on disk what the ledger notes, and the files that its sources name."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from trtd.base.concurrency import Wakeup, in_thread
from trtd.base.logs import log
from trtd.base.text import listed
from trtd.controller.decide import Fail
from trtd.controller.ledger import Ledger
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.controller.subscriber import Subscriber
from trtd.models import snapshots
from trtd.models.results import SampleSet, SourceFile, SourceModel
from trtd.store import eviction
from trtd.store.layout import Layout, Slot
from trtd.store.locks import Locks
from trtd.store.sources import Sources, model_name, samples_name
from trtd.store.versions import VersionRecords, encoded, place_of
from trtd.watch.catalogue import Catalogue


class _Original(NamedTuple):
    name: str  # That it is kept under.
    size: int
    copy_to: Callable[[Path], None]


@dataclass
class Keeper(Subscriber):
    layout: Layout
    ledger: Ledger
    sources: Sources
    table: SlotTable
    catalogue: Catalogue
    locks: Locks
    on_change: Callable[[str], None]

    def __post_init__(self) -> None:
        self.lacking: dict[str, tuple[int, str]] = {}  # By model: the bytes not kept, and why.
        self._records = VersionRecords(self.layout)
        self._saved = {name: hash(encoded(each)) for name, each in self.ledger.by_model.items()}
        self._unsaved: set[str] = set()
        self._unkept: set[str] = set()
        self._save_due, self._keep_due = Wakeup(), Wakeup()
        self._keeping = asyncio.Lock()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self.ledger.on_change = self._note_change

    def notify(self) -> None:
        self._save_due.set()
        self._keep_due.set()

    async def run(self) -> None:
        """Apart, since a site that has just been upgraded may have much to copy."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._save_due.run_debounced(self.save_all))
            tasks.create_task(self._keep_due.run_debounced(self._keep_all))

    async def finish(self) -> None:
        await self._keep_all()
        await self.save_all()

    def notes(self) -> Iterable[str]:
        if self.lacking:
            yield (
                f"No copy is kept of {listed(sorted(self.lacking))}, since "
                f"{max(self.lacking.values())[1]}. Once its files change, what it serves cannot "
                "be built again for another library or GPU."
            )

    async def before_publish(self, state: SlotState) -> None:
        """So that no crash leaves an engine without its source. A full disk does not stop it."""
        if not state.slot.is_piece:
            await self._keep(state.slot.model, _of_spec(state))
            await self.save(state.slot.model)

    async def save_all(self) -> None:
        for name in list(self._unsaved):
            await self.save(name)

    async def save(self, name: str) -> None:
        async with self._locks.setdefault(f"record {name}", asyncio.Lock()):
            if not self.locks.are_intact or name in self.ledger.incomplete:
                return
            self._unsaved.discard(name)
            content = encoded(each) if (each := self.ledger.by_model.get(name)) else None
            try:
                if hash(content) != self._saved.get(name) or not self._records.has(name):
                    await in_thread(self._records.save, name, content)
                    self._saved[name] = hash(content)
            except OSError as error:
                self._unsaved.add(name)
                if self._saved.pop(name, None):
                    log.warning("cannot save a model's versions", model=name, error=str(error))
            except asyncio.CancelledError:
                self._unsaved.add(name)
                raise
            if not content:
                self._saved.pop(name, None)

    def in_use(self) -> set[str]:
        """The kept files of what the slots serve, or are about to."""
        names: set[str] = set()
        for state in self.table:
            if state.spec and (state.candidate or state.publishing) and not _has_failed(state):
                names.update(each.name for each in _of_spec(state))
            names.update(self.owed_to(state))
        return names

    def reachable(self) -> set[str]:
        """The kept files of every version that a rollback could take."""
        sources = (
            each for versions in self.ledger.by_model.values() for each in versions.sources()
        )
        return {name for source in sources for name in source.names}

    def restart_grace(self, slot: Slot) -> None:
        """Of the source that the slot is about to leave."""
        versions = self.ledger.by_model.get(slot.model)
        engine = self.ledger.engine(
            slot, versions.serving.get(place_of(slot)) if versions else None
        )
        self.sources.touch(engine.source.names if engine and engine.source else ())

    def owed_to(self, state: SlotState) -> list[str]:
        engine = self.ledger.engine(state.slot, self.ledger.owed_key(state))
        return engine.source.names if engine and engine.source else []

    async def verify(self, state: SlotState) -> None:
        """Remove what is damaged, so that it is kept afresh if the model's files still match."""
        engine = self.ledger.engine(state.slot, self.ledger.owed_key(state))
        if not engine or not (source := engine.source):
            return
        with contextlib.suppress(OSError):
            damaged = await in_thread(self.sources.disown_damaged, source.recipe, source.samples)
            if damaged:
                log.warning("a kept source is damaged", slot=str(state.slot))
                self.on_change(state.slot.model)

    def _note_change(self, name: str) -> None:
        self._unsaved.add(name)
        self._unkept.add(name)

    async def _keep_all(self) -> None:
        async with self._keeping:
            while self._unkept:
                await self._keep(name := self._unkept.pop(), self._originals(name))

    def _originals(self, name: str) -> Iterator[_Original]:
        """Those of the model's present files that a slot serves, or has an engine for."""
        tracked, states = self.catalogue.models.get(name), self.table.of_model(name).values()
        model = tracked.reading.outcome if tracked and tracked.reading else None
        if isinstance(model, SourceModel):
            owed = {each for state in states for each in self.owed_to(state)}
            yield from (each for each in _of(model, model.data.values()) if each.name in owed)
        for state in states:
            if state.candidate and not _has_failed(state):
                yield from _of_spec(state)

    async def _keep(self, model: str, originals: Iterable[_Original]) -> None:
        lack = None
        for each in {each.name: each for each in originals}.values():
            async with self._locks.setdefault(each.name, asyncio.Lock()):
                if self.sources.has(each.name) or not self.locks.are_intact:
                    continue
                if why := await self._try_to_keep(each):
                    lack = each.size, why
                elif self.sources.has(each.name):
                    self.on_change(model)
        if not lack:
            self.lacking.pop(model, None)
            return
        if model not in self.lacking:
            log.warning("cannot keep a model's source", model=model, error=lack[1])
        self.lacking[model] = lack

    async def _try_to_keep(self, original: _Original) -> str | None:
        name, size, copy_to = original
        try:
            taken = 0 if self.sources.is_taken_in(name) else size
            if not eviction.has_room_after(self.layout, taken, size):
                return "engines_dir would have no room left for another build"
            await in_thread(self.sources.keep, name, copy_to)
        except snapshots.SourceChanged:  # It is about to be read again.
            pass
        except OSError as error:
            return f"it cannot be written to engines_dir ({error.strerror})"
        return None


def _has_failed(state: SlotState) -> bool:
    return isinstance(state.action, Fail)


def _of_spec(state: SlotState) -> Iterator[_Original]:
    if spec := state.spec:
        yield from _of(spec.model, (spec.model.data[path] for path in spec.build.data_files()))


def _of(model: SourceModel, samples: Iterable[SourceFile]) -> Iterator[_Original]:
    yield _Original(model_name(model.digest), model.size, partial(snapshots.copy_model, model))
    for each in samples:
        files = each.members.values() if isinstance(each, SampleSet) else [each]
        copy = partial(snapshots.copy_samples, each, model.allowed)
        yield _Original(samples_name(each.sha256), sum(file.stamp.size for file in files), copy)
