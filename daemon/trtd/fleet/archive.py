"""Archives of entries: a plain tar of `<key>/manifest.json` and `<key>/<file>`.

Members are looked up and read, never extracted, so no name or link in one becomes a path here.
"""

import contextlib
import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from trtd.base import audience, disk
from trtd.base.audience import PRIVATE, Audience
from trtd.base.errors import TrtdError
from trtd.fleet import validation
from trtd.fleet.errors import Unusable
from trtd.fleet.signatures import Keyring
from trtd.fleet.validation import VerifyingWriter
from trtd.store import manifest as manifests
from trtd.store.entries import Entry
from trtd.store.manifest import Manifest

_NO_KEYS = Keyring.for_archives(None)


def write_archive(
    path: Path, entries: Iterable[Entry], keyring: Keyring = _NO_KEYS, readers: Audience = PRIVATE
) -> None:
    if path.is_file() or not path.exists():  # A link must not be replaced.
        path = Path(os.path.realpath(path))
    with disk.output_file(path, readers) as sink, tarfile.open(fileobj=sink, mode="w|") as tar:
        for entry in entries:
            _add_entry(tar, entry, keyring)


def _add_entry(tar: tarfile.TarFile, entry: Entry, keyring: Keyring) -> None:
    mode = 0o644 if audience.of(entry.folder).is_everyone else 0o600  # For whoever unpacks it.

    def add(name: str, size: int, content: IO[bytes]) -> None:
        member = tarfile.TarInfo(f"{entry.manifest.key}/{name}")
        member.size, member.mode = size, mode
        tar.addfile(member, content)

    text = keyring.encode(entry.manifest)
    add(manifests.NAME, len(text), io.BytesIO(text))
    for name, file in entry.manifest.files.items():
        with (entry.folder / name).open("rb") as content:
            add(name, file.size, content)


class Archive:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._members = {member.name: member for member in tar if member.isreg()}
        # tarfile takes a cut in or between headers for the end, and would lose entries unsaid.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end marker")
        places = (name.partition("/") for name in self._members)
        self.keys = [
            key
            for key, _, name in places
            if name == manifests.NAME and validation.DIGEST.fullmatch(key)
        ]

    def manifest(self, key: str, keyring: Keyring = _NO_KEYS) -> Manifest:
        return keyring.decode(
            self._open(key, manifests.NAME).read(validation.LARGEST_MANIFEST), key
        )

    def unpack(self, manifest: Manifest, folder: Path) -> None:
        validation.require_room((file.size for file in manifest.files.values()), folder)
        for name, file in manifest.files.items():
            with self._open(manifest.key, name) as source, (folder / name).open("xb") as sink:
                intake = VerifyingWriter(sink, name, file.size, file.sha256)
                while chunk := source.read(disk.CHUNK):
                    disk.stop_if_abandoned()
                    intake.write(chunk)
                intake.finish()

    def _open(self, key: str, name: str) -> IO[bytes]:
        member = self._members.get(f"{key}/{name}")
        if not member or not (content := self._tar.extractfile(member)):
            raise Unusable(f"{name} is missing")
        return content


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    hint = "Copy it again, or make it with `trtd export`."
    try:
        with tarfile.open(path, "r:") as tar:
            if not (archive := Archive(tar)).keys:
                raise TrtdError(f"{path} holds no entries. {hint}")
            yield archive
    except tarfile.TarError as error:
        raise TrtdError(f"{path} is not a whole archive ({error}). {hint}") from None
