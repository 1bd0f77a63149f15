"""Keeps a Triton model repository, and asks a running Triton to load what is in it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import structs

from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.config.exports import TritonExport
from trtd.controller.desired import DesiredState
from trtd.controller.published import Publication
from trtd.controller.retry_tracker import summarise
from trtd.exports import names
from trtd.exports.exporter import Assignment, Claim, Exporter, why_refused
from trtd.exports.formats.loader import Loader
from trtd.exports.triton import pbtxt, profiles
from trtd.exports.triton.batching import BatchProofs
from trtd.exports.triton.contents import read_contents
from trtd.exports.triton.control import TritonRefused, ask_triton, why_unroutable
from trtd.exports.triton.records import ModelRecords, prunable
from trtd.exports.triton.writing import ModelFolder
from trtd.store.layout import Layout, Slot
from trtd.store.manifest import Manifest

_LOADER = Loader(
    "start Triton with --backend-config=tensorrt,version-compatible=true",
    "start Triton with --backend-config=tensorrt,plugins=PATHS",
)


class TritonExporter(Exporter[TritonExport]):
    def __init__(self, export: TritonExport, layout: Layout) -> None:
        super().__init__(export, layout)
        self._records = ModelRecords(layout, export.repository)
        self._versions: dict[str, int] = {}  # The one that was last placed, by name.
        self._proofs = BatchProofs(layout)
        self._proved: dict[str, str | None] = {}  # By name, the entry that may be batched.
        self._unbatched: dict[Slot, str | None] = {}  # Why, if it is.
        self._needs: dict[Slot, list[str]] = {}

    def prepare(self) -> None:
        self._records.load_once()
        super().prepare()

    def exported(self) -> Mapping[str, Slot]:
        return self._records.holders()

    def assign(self, claims: Iterable[Claim]) -> Assignment:
        return names.assign(claims, self.export.names, self.exported())

    def why_refused(self, name: str, manifest: Manifest) -> str | None:
        why = why_refused("Triton", manifest.kind, manifest.recipe.backend, self.export.allow_rtx)
        return why or (why_unroutable(name) if self.export.url else None)

    def notes(self, slots: Sequence[Slot]) -> Iterator[str]:
        yield from names.unused(self.export.names, slots)
        unbatched = ((slot.label, why) for slot in slots if (why := self._unbatched.get(slot)))
        yield from summarise((label, f"max_batch_size is 0: {why}.") for label, why in unbatched)
        yield from summarise((s.label, text) for s in slots for text in self._needs.get(s, ()))

    async def examine(self, name: str, publication: Publication, desired: DesiredState) -> bool:
        contents = await in_thread(read_contents, self._folder(name).path)
        if contents.has_users_config:
            self._unbatched.pop(publication.slot, None)
        elif verdict := await self._proofs.verdict(publication.entry, desired):
            self._unbatched[publication.slot] = verdict.error
            self._proved[name] = None if verdict.error else publication.entry.id
        else:
            return False
        return True

    def place(self, name: str, publication: Publication) -> None:
        folder, manifest = self._folder(name), publication.entry.manifest
        contents, config = read_contents(folder.path), None
        if not contents.has_users_config:
            is_proved = publication.entry.id == self._proved.get(name)
            config = pbtxt.render(
                name,
                profiles.inputs_of(manifest),
                manifest.outputs,
                may_batch=is_proved or bool(manifest.batchable and not manifest.profiles),
                gpus=self.export.gpus or (),
                profiles=len(manifest.profiles),
            )
        known = structs.replace(self._records[name], slot=publication.slot)
        if config and contents.config not in (None, config):
            known = structs.replace(known, reconfigured=True)
        if number := contents.version_of(publication.mark):
            self._records.save(structs.replace(known, highest=max(known.highest, number)))
        else:
            number = max(known.highest, contents.highest) + 1
            with folder.staged(publication, number, config):
                # Before Triton can see the number, and after all that is likely to fail.
                self._records.save(structs.replace(known, highest=number))
            log.info("exported", slot=str(publication.slot), to=str(folder.path), version=number)
        if config:
            folder.offer_config(config)
        self._prune(name)
        self._versions[name] = number
        self._needs[publication.slot] = list(_LOADER.needs(manifest.recipe))

    def withdraw(self, name: str) -> None:
        folder = self._folder(name)
        folder.withdraw(read_contents(folder.path))
        self._update(name, slot=None)
        log.info("withdrew an export", model=str(folder.path))

    def pending_load(self, name: str) -> str | None:
        known = self._records[name]
        is_pending = self.export.url and (
            known.accepted != self._versions[name] or known.reconfigured
        )
        return f"version {self._versions[name]} of {name}" if is_pending else None

    async def load(self, name: str) -> None:
        assert self.export.url
        number = self._versions[name]
        try:
            await ask_triton(self.export.url, "load", name, self.export.timeout)
        except TritonRefused:
            known = self._records[name]
            if number != known.accepted:  # Otherwise only its new configuration was refused.
                await in_thread(self._update, name, refused=known.refused | {number})
            raise
        await in_thread(
            self._update, name, accepted=number, refused=frozenset(), reconfigured=False
        )
        with contextlib.suppress(OSError, TrtdError):  # `place` meets it again, and reports it.
            await in_thread(self._prune, name)

    async def unload(self, name: str) -> None:
        if self.export.url:
            # If the slot returns before its files are gone, Triton must be asked to load it again.
            await in_thread(self._update, name, accepted=0)
            await ask_triton(self.export.url, "unload", name, self.export.timeout)

    def _update(self, name: str, /, **changes: object) -> None:
        self._records.save(structs.replace(self._records[name], **changes))

    def _prune(self, name: str) -> None:
        folder, export = self._folder(name), self.export
        contents = read_contents(folder.path)
        old = prunable(contents.ours, export.keep, self._records[name] if export.url else None)
        versions = [str(number) for number in old if number not in contents.shared]
        if versions and not contents.config_names_versions:
            folder.remove(versions)

    def _folder(self, name: str) -> ModelFolder:
        return ModelFolder(self.export.repository / name, self.staging)
