"""Marks an entry that arrived while unsigned ones were taken, so that this host never signs it.

Signing it would vouch for whatever someone put in the remote or in an archive.
"""

import contextlib

from trtd.fleet.signing import Keyring
from trtd.store.entries import Entries, Entry, Verdict

_UNCHECKED = "unchecked"


def note_arrival(entries: Entries, entry: Entry, keyring: Keyring) -> None:
    if keyring.takes_unsigned:
        with contextlib.suppress(OSError):
            entries.save_verdict(entry.id, _UNCHECKED, Verdict())


def may_send(entries: Entries, entry: Entry, keyring: Keyring) -> bool:
    return not (keyring.signs and entries.verdict(entry.id, _UNCHECKED))
