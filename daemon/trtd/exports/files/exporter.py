"""The exporter of every kind that is a few files for each slot."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from trtd.base.audience import Audience
from trtd.base.logs import log
from trtd.config.exports import FileExport, is_file_name
from trtd.controller.published import Publication
from trtd.controller.retries import summarise
from trtd.exports import names, ownership
from trtd.exports.exporter import Assignment, Claim, Exporter, make_writable, why_refused
from trtd.exports.files.folder import ExportFolder, Receipt
from trtd.exports.formats import FORMATS
from trtd.store.layout import Layout, Slot
from trtd.store.manifest import NAME, Manifest
from trtd.store.records import Records


class FileExporter(Exporter[FileExport]):
    def __init__(self, export: FileExport, layout: Layout) -> None:
        super().__init__(export, layout)
        self._format = FORMATS[export.kind]
        self._folder = ExportFolder(export.directory)
        self._records = Records(layout)
        self._warnings: dict[str, tuple[Slot, list[str]]] = {}

    def prepare(self) -> None:
        make_writable(self.export.directory)
        self._folder.receipts.load(self._claim)

    def exported(self) -> Mapping[str, Slot]:
        return self._folder.receipts.holders()

    def assign(self, claims: Iterable[Claim]) -> Assignment:
        return names.assign(claims, self.export.names, self.exported(), "file name")

    def why_refused(self, name: str, manifest: Manifest) -> str | None:
        if not is_file_name(name + self._format.suffix):
            return "its file name would be too long. Give it one in the export's names."
        loads_rtx = self.export.allow_rtx or self._format.loads_rtx
        why = why_refused(self._format.consumer, manifest.kind, manifest.recipe.backend, loads_rtx)
        return why or self._format.why_refused(manifest.recipe)

    def notes(self, slots: Sequence[Slot]) -> Iterator[str]:
        yield from names.unused(self.export.names, slots)
        if self.export.allow_rtx and self._format.loads_rtx:
            yield f"allow_rtx has no effect: {self._format.consumer} loads both kinds of plan."
        warnings = self._warnings.values()
        yield from summarise((slot.label, text) for slot, texts in warnings for text in texts)

    def place(self, name: str, publication: Publication) -> None:
        slot, entry = publication.slot, publication.entry
        target = self._records.targets().get(slot.target)
        files = self._format.caches(entry, str(target.gpu) if target and target.gpu else None)
        files += self._format.files(name + self._format.suffix, entry.manifest)
        if self._folder.place(name, slot, files, entry, publication.audience):
            log.info("exported", slot=str(slot), to=str(self._folder.path / files[-1].name))
        self._warnings[name] = (slot, list(self._format.warnings(entry.manifest)))

    def limit(self, name: str, readers: Audience) -> None:
        self._folder.limit(name, readers)

    def files(self, name: str) -> Mapping[Path, bool]:
        current = (each for each in self._folder.receipts[name].current if not each.is_cache)
        return {self._folder.path / each.name: each.is_extensible for each in current}

    def withdraw(self, name: str) -> None:
        self._folder.withdraw(name)
        self._warnings.pop(name, None)
        log.info("withdrew an export", model=name, folder=str(self._folder.path))

    def _claim(self, receipts: list[Receipt]) -> ownership.Owner:
        def made_any() -> bool:
            plans = {file.plan.encode() for each in receipts for file in each.files if file.plan}
            manifests = map(Path.read_bytes, self.layout.entries.glob(f"*/*/{NAME}"))
            return not plans or any(plan in text for text in manifests for plan in plans)

        return ownership.claim(
            self.export, self.layout, [each.owner for each in receipts], made_any
        )
