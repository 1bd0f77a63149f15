"""Keeps a Triton model repository, and asks a running Triton to load what is in it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from trtd.base import audience, disk
from trtd.base.audience import Audience
from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.base.names import suggest_model
from trtd.base.scratch import claimed_folder
from trtd.builds.runner import Runner
from trtd.config import text_format
from trtd.config.exports import TritonExport, matches_slot
from trtd.controller.desired import DesiredState
from trtd.controller.published import Publication
from trtd.controller.retries import summarise
from trtd.exports import names, ownership
from trtd.exports.exporter import Assignment, Claim, Exporter, why_refused
from trtd.exports.formats.base import Loader
from trtd.exports.triton import pbtxt, profiles
from trtd.exports.triton.batching import BatchProofs
from trtd.exports.triton.control import TritonRefused, ask_triton, why_unroutable
from trtd.exports.triton.folder import (
    CONFIG,
    RECEIPT,
    FolderContents,
    ModelFolder,
    Receipt,
    newest_receipts,
    read_contents,
    users_version,
)
from trtd.exports.triton.interface import Interface, misfit
from trtd.exports.triton.pbtxt import merged
from trtd.exports.triton.records import ModelRecords, prunable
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
        self._remarks: dict[Slot, list[str]] = {}
        self._owner: ownership.Owner | None = None

    def prepare(self) -> None:
        self._records.load_once()
        super().prepare()
        found = newest_receipts(self.export.repository)
        entries = map(self._entry_of, found.values())
        owners = [each.owner for each in found.values()]
        me = ownership.claim(
            self.export, self.layout, owners, lambda: any(map(Path.exists, entries))
        )
        for version, receipt in found.items():
            if not receipt.owner or receipt.owner.name != me.name:
                path, own = version / RECEIPT, structs.replace(receipt, owner=me)
                with claimed_folder(self.staging) as scratch:
                    disk.replace_file(path, msgspec.json.encode(own), scratch, audience.of(path))
        self._owner = me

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
        yield from summarise((s.label, text) for s in slots for text in self._remarks.get(s, ()))
        for key in self.export.config if slots else ():
            if not any(self._matches(key, slot) for slot in slots):
                hint = suggest_model(key, {slot.model for slot in slots})
                yield f'"{key}" in config matches no model, and has no effect.{hint}'

    async def examine(
        self, name: str, publication: Publication, desired: DesiredState, runner: Runner
    ) -> bool:
        contents = await in_thread(read_contents, self._folder(name).path)
        if contents.has_users_config or "max_batch_size" in self._extra(name, publication.slot):
            self._unbatched.pop(publication.slot, None)
        elif verdict := await self._proofs.verdict(publication.entry, desired, runner):
            self._unbatched[publication.slot] = verdict.error
            self._proved[name] = None if verdict.error else publication.entry.id
        else:
            return False
        return True

    def place(self, name: str, publication: Publication) -> None:
        folder, slot = self._folder(name), publication.slot
        contents, known = read_contents(folder.path), self._records[name]
        if theirs := users_version(folder.path, contents, known.highest if known.slot else 0):
            raise TrtdError(
                f"{theirs} is in the way, and is not trtd's: Triton would serve trtd's instead. "
                "Move it away, or choose another name in the export's names."
            )
        config = None if contents.has_users_config else self._generated(name, publication)
        outdated = self._check(name, publication, contents, config)
        known = structs.replace(known, slot=slot)
        if config and contents.config not in (None, config):
            known = structs.replace(known, reconfigured=True)
        if not config:
            folder.remove(outdated)
        if number := contents.version_of(publication.mark):
            self._records.save(structs.replace(known, highest=max(known.highest, number)))
            self._reopen(folder, publication)
        else:
            number = max(known.highest, contents.highest) + 1
            first = pbtxt.serving_only(config, number) if config and outdated else config
            with folder.staged(publication, number, first):
                # Before Triton can see the number, and after all that is likely to fail.
                self._records.save(structs.replace(known, highest=number))
            log.info("exported", slot=str(slot), to=str(folder.path), version=number)
        if config:
            folder.remove(outdated)
            folder.offer_config(config, publication.audience)
        self._prune(name)
        self._versions[name] = number
        self._remarks[slot] = list(_LOADER.needs(publication.entry.manifest.recipe))
        if not config and self._extra(name, slot):
            self._remarks[slot].append(f"config has no effect: its {CONFIG} is yours.")

    def limit(self, name: str, readers: Audience) -> None:
        self._folder(name).limit(readers)

    def files(self, name: str) -> Mapping[Path, bool]:
        folder = self._folder(name).path
        return {folder / str(self._versions[name]) / pbtxt.PLAN: False, folder / CONFIG: True}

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

    def _reopen(self, folder: ModelFolder, publication: Publication) -> None:
        """An earlier version may be of a more private model, so it goes by its own entry too."""
        for number, receipt in read_contents(folder.path).ours.items():
            if receipt.mark == publication.mark:
                folder.open_version(number, publication.audience)
            elif (entry := self._entry_of(receipt)).is_dir():
                folder.open_version(number, publication.audience & audience.of(entry))

    def _entry_of(self, receipt: Receipt) -> Path:
        return self.layout.entries / receipt.mark.rpartition("@")[0]

    def _matches(self, key: str, slot: Slot) -> bool:
        return matches_slot(slot.model, slot.profile, key) or self._records[key].slot == slot

    def _extra(self, name: str, slot: Slot) -> text_format.Message:
        given = self.export.config.items()
        own = (each for key, each in given if key == name or self._matches(key, slot))
        return functools.reduce(merged, own, {})

    def _generated(self, name: str, publication: Publication) -> bytes:
        manifest, extra = publication.entry.manifest, self._extra(name, publication.slot)
        may_batch = publication.entry.id == self._proved.get(name)
        # The user's own max_batch_size decides whether `dims` have the batch axis.
        given = text_format.numbers(extra, "max_batch_size")
        config = pbtxt.render(
            name,
            profiles.inputs_of(manifest),
            manifest.outputs,
            may_batch=given[-1] > 0 if given else may_batch,
            gpus=self.export.gpus or (),
            profiles=len(manifest.profiles),
        )
        return pbtxt.extended(config, extra)

    def _check(
        self, name: str, publication: Publication, contents: FolderContents, generated: bytes | None
    ) -> list[str]:
        """Refuse a configuration that does not fit. Returns the versions that must make way."""
        why: str | None
        try:
            config = pbtxt.parsed(generated or contents.config or b"")
            named = pbtxt.named_versions(config)
        except ValueError as error:
            config, named, why = {}, [], str(error)
        else:
            why = misfit(config, name, Interface.of(publication.entry.manifest))
        outdated = []
        # With no policy, Triton looks only at the newest.
        for number, receipt in contents.ours.items() if "version_policy" in config else ():
            if receipt.interface and (fault := misfit(config, name, receipt.interface)):
                if number in (named or contents.shared):
                    why = why or f"its version_policy serves version {number}, for which {fault}"
                elif not named:
                    outdated.append(str(number))
        if why and generated:
            raise TrtdError(f"the export's config does not fit its plan: {why}. Correct it.")
        if why:
            raise TrtdError(
                f"{self._folder(name).path / CONFIG} is yours, and does not fit its plan: {why}. "
                "Correct it, or delete it and put your own lines in the export's config."
            )
        return outdated

    def _update(self, name: str, /, **changes: object) -> None:
        self._records.save(structs.replace(self._records[name], **changes))

    def _prune(self, name: str) -> None:
        folder, export = self._folder(name), self.export
        contents = read_contents(folder.path)
        old = prunable(contents.ours, export.keep, self._records[name] if export.url else None)
        versions = [str(number) for number in old if number not in contents.shared]
        if not contents.config_names_versions:
            folder.remove(versions)

    def _folder(self, name: str) -> ModelFolder:
        assert self._owner
        return ModelFolder(self.export.repository / name, self.staging, self._owner)
