"""The interface of an exporter, which keeps a folder for one consumer, and where it stages."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from trtd.backends.tensorrt import TensorRt
from trtd.base import disk, scratch
from trtd.base.audience import Audience
from trtd.base.errors import TrtdError
from trtd.builds.runner import Runner
from trtd.config.exports import Export
from trtd.controller.desired import DesiredState
from trtd.controller.published import Publication
from trtd.store.layout import Layout, Slot
from trtd.store.manifest import Manifest

# Not in the repository, where Triton would take even a hidden folder for a model.
BESIDE = ".trtd-staging"
E = TypeVar("E", bound=Export)


class Claim(NamedTuple):
    slot: Slot
    retiring: bool = False
    # Its plan's profiles, if several. It is exported from the first.
    combined: tuple[str, ...] = ()
    is_empty: bool = False  # It has no engine, and none has been planned.


class Assignment(NamedTuple):
    slots: dict[str, Slot | None]  # By exported name. None while two slots claim the name.
    refusals: dict[Slot, str]


class ServerSilent(TrtdError):
    """The consumer's server gave no answer, so it may or may not have acted."""


class Exporter(ABC, Generic[E]):
    """`prepare`, `place`, `limit` and `withdraw` run in a thread, and must be safe to repeat.

    An exception from any method is a problem in `status`, and the step is retried.
    """

    def __init__(self, export: E, layout: Layout) -> None:
        self.export = export
        self.layout = layout
        self.staging = layout.scratch  # A folder from which a rename reaches the export's.

    def prepare(self) -> None:
        self.staging = prepare_staging(self.export.folder, self.layout.scratch)

    @abstractmethod
    def exported(self) -> Mapping[str, Slot]:
        """The names that it has placed and not withdrawn, each with its slot."""

    @abstractmethod
    def place(self, name: str, publication: Publication) -> None:
        """Write the consumer's files for an entry, unless they are there already.

        A file that it writes or finds gets `publication.audience`.
        """

    @abstractmethod
    def withdraw(self, name: str) -> None:
        """Remove what `place` wrote."""

    def limit(self, name: str, readers: Audience) -> None:
        """Close every version of a name to all but these, even if `place` cannot succeed."""

    def files(self, name: str) -> Mapping[Path, bool]:
        """What the consumer loads of a placed name, and whether users may edit each file."""
        return {}

    def assign(self, claims: Iterable[Claim]) -> Assignment:
        return Assignment({claim.slot.label: claim.slot for claim in claims}, {})

    def why_refused(self, name: str, manifest: Manifest) -> str | None:
        return None

    def notes(self, slots: Sequence[Slot]) -> Iterable[str]:
        return ()

    async def examine(
        self, name: str, publication: Publication, desired: DesiredState, runner: Runner
    ) -> bool:
        """Learn what `place` needs and the manifest lacks. False puts `place` off for now."""
        return True

    def pending_load(self, name: str) -> str | None:
        """For a consumer with a server: what it has yet to load of a placed name, in words."""
        return None

    async def load(self, name: str) -> None:
        """Called while `pending_load` says so."""

    async def unload(self, name: str) -> None:
        """Called before `withdraw`."""


def why_refused(consumer: str, kind: str, backend: str, allow_rtx: bool) -> str | None:
    hint = f'Export a target with backend = "{TensorRt.name}"'
    if kind != "plan":
        return f'{backend} made an engine of kind "{kind}", and only plans are exported. {hint}.'
    if backend != TensorRt.name and not allow_rtx:
        return (
            f"{consumer} loads classic TensorRT plans, and {backend} built this one. "
            f"{hint}, or set allow_rtx = true if your {consumer} can load it."
        )
    return None


def make_writable(folder: Path) -> None:
    try:
        disk.make_folder(folder)
        if not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only to trtd")
    except OSError as error:
        raise TrtdError(
            f"cannot write there: {error.strerror}. Give trtd's user that folder, "
            "and under systemd add its parent to ReadWritePaths."
        ) from None


def prepare_staging(repository: Path, store_scratch: Path) -> Path:
    """Also creates the repository, and clears away what a crash left."""
    make_writable(repository)
    if _on_one_mount(store_scratch, repository):
        return store_scratch
    parent = repository.resolve().parent
    if not _on_one_mount(parent, repository):
        raise TrtdError(
            "it is a mount of its own, so nothing can be staged outside it and renamed in. "
            "Use a folder inside it as the repository, or mount its parent instead "
            "(under systemd, name the parent in ReadWritePaths)."
        )
    try:
        disk.make_folder(parent / BESIDE, 0o700)
        scratch.sweep(parent / BESIDE)
    except OSError as error:
        raise TrtdError(
            f"cannot stage in {parent / BESIDE}: {error.strerror}. "
            "Create that folder for trtd's user."
        ) from None
    return parent / BESIDE


def _on_one_mount(one: Path, other: Path) -> bool:
    # Device numbers would miss a bind mount. Linux compares mounts before it looks for the file.
    absent = os.urandom(8).hex()
    try:
        os.rename(one / absent, other / absent)
    except OSError as error:
        return error.errno != errno.EXDEV
    return True
