"""Writes one of a format's files, and finds what the user added to the one that it replaces."""

from pathlib import Path
from typing import BinaryIO

from trtd.base import disk
from trtd.base.errors import TrtdError
from trtd.base.text import NotText, decode_text
from trtd.exports.formats.base import ADD_BELOW, ExportFile
from trtd.store.entries import Entry


def write_content(file: ExportFile, entry: Entry, sink: BinaryIO, replaces: Path) -> None:
    sink.write(file.head)
    if file.is_extensible:
        sink.write(split_additions(replaces)[1])
    if file.cache:
        with file.cache.open("rb") as cache:
            disk.copy(cache, sink)
    if file.has_plan:
        with entry.main.open("rb") as plan:
            if disk.digest(plan, sink) != entry.manifest.files[entry.manifest.main].sha256:
                raise TrtdError("its engine does not match its digest. Run `trtd audit --deep`.")


def split_additions(path: Path) -> tuple[bytes, bytes]:
    """An extensible file as trtd's part and the user's, however an editor saved it."""
    try:
        text = decode_text(path.read_bytes() if path.is_file() else b"", "surrogateescape")
    except NotText:  # So it is not as trtd wrote it.
        text = ""
    head, line, rest = text.encode(errors="surrogateescape").partition(ADD_BELOW)
    return head + line + b"\n", rest.removeprefix(b"\n")
