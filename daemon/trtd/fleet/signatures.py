"""Signs manifests that leave this host, and checks those that arrive.

A manifest holds the key and every file's digest. Its signature is one more field of the same JSON
object, so the two cannot part, and a version of trtd that knows no signatures still reads it.
"""

import base64
import contextlib
import functools
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from trtd.base.errors import ConfigError
from trtd.config.fleet import Remote
from trtd.config.keys import parse_public_key, public_key_bytes, public_key_of, read_private_key
from trtd.fleet import validation
from trtd.fleet.errors import Untrusted, Unusable
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.manifest import Manifest

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_FIELD = "signature"
_CONTEXT = b"trtd manifest 1\n"  # So that nothing else that the key signs can pass for a manifest.
_UNCHECKED = "unchecked"


class _Signature(Struct, frozen=True):
    public_key: str
    value: str


class Keyring:
    """A host trusts its own key, and those of `trusted_keys`."""

    def __init__(self, remote: Remote | None = None, *, takes_unsigned: bool = False) -> None:
        self._key_file = remote.signing_key if remote else None
        self._listed = (remote and remote.trusted_keys) or ()
        self.signs = bool(self._key_file)
        self.takes_unsigned = takes_unsigned or bool(remote and remote.allow_unsigned)
        self.takes_nothing = not (self.signs or self._listed or self.takes_unsigned)

    @classmethod
    def for_archives(cls, remote: Remote | None) -> "Keyring":
        """A user who names a file vouches for it, unless the host has keys to check it by."""
        return cls(remote, takes_unsigned=not (remote and remote.has_keys))

    @functools.cached_property
    def _private_key(self) -> "Ed25519PrivateKey | None":
        return read_private_key(self._key_file) if self._key_file else None

    @property
    def public_key(self) -> str | None:
        return public_key_of(self._private_key) if self._private_key else None

    def encode(self, manifest: Manifest) -> bytes:
        content = msgspec.json.encode(manifest)
        if not (key := self._private_key):
            return content
        fields = _fields(content)
        value = base64.b64encode(key.sign(_CONTEXT + _canonical(fields))).decode()
        return msgspec.json.encode(fields | {_FIELD: _Signature(public_key_of(key), value)})

    def decode(self, content: bytes, key: str) -> Manifest:
        """`key` is the one that it was filed under."""
        signer, content = _verified(content)
        if not self.takes_unsigned and not self._trusts(signer):
            raise Untrusted(
                f"it is signed by {signer}, which is not in remote.trusted_keys"
                if signer
                else "it is not signed, and remote.allow_unsigned is not set"
            )
        return validation.read_manifest(content, key)

    @property
    def may_replace(self) -> bool:
        """Whether hosts like this one would take what it put in the place of another entry."""
        return self.signs or self.takes_unsigned

    def would_replace(self, content: bytes, is_same_entry: bool) -> bool:
        """Whether an upload is called for because of how the remote's manifest is signed."""
        try:
            signer, _ = _verified(content)
        except Unusable:
            return self.may_replace
        if not self.signs or signer == self.public_key:
            return False
        # The same entry is signed again, so that an old key can be withdrawn without new builds.
        return is_same_entry or not signer or not (self.takes_unsigned or self._trusts(signer))

    def _trusts(self, signer: str | None) -> bool:
        # A read-only host that lists its keys need not have the file of its own.
        with contextlib.suppress(ConfigError):
            return signer is not None and (signer in self._listed or signer == self.public_key)
        return False


def _verified(content: bytes) -> tuple[str | None, bytes]:
    """The signer's public key, if it has one, and exactly the bytes that it signed."""
    if _FIELD not in (fields := _fields(content)):
        return None, content
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        signature, signed = msgspec.convert(fields.pop(_FIELD), _Signature), _canonical(fields)
        verifier = Ed25519PublicKey.from_public_bytes(public_key_bytes(signature.public_key))
        verifier.verify(base64.b64decode(signature.value, validate=True), _CONTEXT + signed)
    except (InvalidSignature, msgspec.ValidationError, ValueError, RecursionError):
        raise Untrusted("its signature does not match, so it was altered after signing") from None
    return parse_public_key(signature.public_key), signed


def _fields(content: bytes) -> dict[str, Any]:
    """Untyped, so that a field from a later version of trtd is covered too."""
    try:
        return msgspec.json.decode(content, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Unusable("its manifest cannot be read") from None


def _canonical(fields: dict[str, Any]) -> bytes:
    return msgspec.json.encode(fields, order="sorted")


def note_arrival(entries: Entries, entry: Entry, keyring: Keyring) -> None:
    """Mark an entry that came unchecked. Signing it would vouch for whoever put it there."""
    if keyring.takes_unsigned:
        with contextlib.suppress(OSError):
            entries.save_verdict(entry.id, _UNCHECKED, Verdict())


def may_send(entries: Entries, entry: Entry, keyring: Keyring) -> bool:
    return not (keyring.signs and entries.verdict(entry.id, _UNCHECKED))
