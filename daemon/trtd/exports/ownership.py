"""Which trtd an export's folder belongs to. Each record of what was written there names it."""

import hashlib
import os
import socket
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from msgspec import Struct

from trtd.base import disk
from trtd.base.errors import TrtdError
from trtd.config.exports import Export
from trtd.store.layout import Layout
from trtd.store.records import Record, read_record, write_record

_EARLIER = "earlier"  # Stands for a version of trtd that did not name itself.
_naming = threading.Lock()


class Owner(Struct, frozen=True):
    id: str  # Kept in `engines_dir`, so that it moves with it.
    host: str
    engines_dir: str
    folder: str

    @property
    def name(self) -> str:
        """Without the host, whose name changes with each pod. A copied store has another."""
        parts = "\0".join((self.id, self.engines_dir, self.folder))
        return hashlib.sha256(os.fsencode(parts)).hexdigest()[:12]


class _Identity(Record, frozen=True):
    id: str


def claim(
    export: Export, layout: Layout, owners: Collection[Owner | None], made_any: Callable[[], bool]
) -> Owner:
    """This trtd, unless one of the folder's `owners` is another.

    For files that name no owner, `made_any` says whether one of them came from this store.
    """
    host = os.environ.get("TRTD_HOST_NAME") or socket.gethostname()
    me = Owner(_own_id(layout), host, str(layout.engines_dir), str(export.folder))
    named = {owner for owner in owners if owner}
    for owner in named:
        if owner.name != export.take_over and not _is_same(owner, me):
            whose = f"the trtd on {owner.host} whose engines_dir is {owner.engines_dir}"
            raise _refusal(f"it belongs to another trtd: {whose}", owner.name)
    if owners and not named and export.take_over != _EARLIER and not made_any():
        raise _refusal("another trtd wrote it: its engines are not in engines_dir", _EARLIER)
    return me


def _is_same(owner: Owner, me: Owner) -> bool:
    if owner.id != me.id:  # Its store may have been lost, or not be mounted.
        return (owner.host, owner.engines_dir) == (me.host, me.engines_dir)
    # Its store was moved or copied. A copy must leave the original's folder to the original.
    theirs = Layout(Path(owner.engines_dir), Path(os.devnull))
    is_copy = _are_two(owner.engines_dir, me.engines_dir) and _may_have_id(theirs, me.id)
    return not is_copy or _are_two(owner.folder, me.folder)


def _are_two(path: str, other: str) -> bool:
    return disk.identity(path) not in (None, disk.identity(other))


def _may_have_id(layout: Layout, id: str) -> bool:
    try:
        return read_record(_id_file(layout), _Identity) == _Identity(id)
    except OSError:
        return True


def _own_id(layout: Layout) -> str:
    with _naming:
        if not (identity := read_record(_id_file(layout), _Identity)):
            identity = _Identity(os.urandom(16).hex())
            write_record(_id_file(layout), identity, layout.scratch)
    return identity.id


def _id_file(layout: Layout) -> Path:
    return layout.records / "identity.json"


def _refusal(cause: str, owner: str) -> TrtdError:
    return TrtdError(
        f"{cause}. Give this export a folder of its own. Or, if that trtd has gone for good, "
        f'add take_over = "{owner}" to the export.'
    )
