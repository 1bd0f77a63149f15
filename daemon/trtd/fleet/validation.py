"""What must hold of a manifest or a file from another host before anything relies on it."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec

from trtd.config.units import format_size
from trtd.fleet.errors import Unusable
from trtd.store import manifest as manifests
from trtd.store.manifest import Manifest
from trtd.store.upgrade import slow_note_among

LARGEST_MANIFEST = 16 << 20
NO_DRIVER = "none"
DIGEST = re.compile(r"[0-9a-f]{64}")
_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,254}")
_MOST_FILES = 4096


def read_manifest(content: bytes, key: str) -> Manifest:
    """`key` is the one that it was filed under."""
    try:
        manifest = msgspec.json.decode(content, type=Manifest)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Unusable("its manifest cannot be read") from None
    if manifest.schema != manifests.SCHEMA:
        raise Unusable(f"its manifest has schema {manifest.schema}, which this trtd does not know")
    if not key == manifest.key == manifest.recipe.key:
        raise Unusable("its manifest does not match its key")
    if manifest.pieces or manifest.recipe.partition:
        raise Unusable("it is a partitioned entry, which each host cuts for itself")
    if manifest.has_outdated_repairs:
        raise Unusable("an earlier version of trtd repaired its graph")
    # No digest covers these, and the client chooses engines by them.
    shapes = {binding.name: binding.range for binding in manifest.inputs if binding.range}
    values = {binding.name: binding.values for binding in manifest.inputs if binding.values}
    if (shapes, values) != (manifest.recipe.shapes, manifest.recipe.values):
        raise Unusable("the ranges in its manifest do not match its recipe")
    listed = [(each.index, each.name, each.shapes, each.values) for each in manifest.profiles]
    if listed != [(i, p.name, p.shapes, p.values) for i, p in enumerate(manifest.recipe.profiles)]:
        raise Unusable("the profiles in its manifest do not match its recipe")
    if manifest.main not in manifest.files or len(manifest.files) > _MOST_FILES:
        raise Unusable("its manifest lacks the main file, or lists too many")
    for name, file in manifest.files.items():
        if not _FILE_NAME.fullmatch(name) or name == manifests.NAME:
            raise Unusable(f"its manifest names a file that no entry may have, {name[:80]!r}")
        if file.size < 0 or not DIGEST.fullmatch(file.sha256):
            raise Unusable(f"its manifest has no valid size and digest for {name}")
    return manifest


def require_room(sizes: Iterable[int], folder: Path) -> None:
    if (size := sum(sizes)) > shutil.disk_usage(folder).free:
        raise Unusable(f"it has {format_size(size)}, more than is free in {folder.parent}")


def why_unshared(manifest: Manifest) -> str | None:
    """An engine that may be slow stays on its host."""
    return manifest.do_not_share or slow_note_among(manifest.notes)


def has_driver(manifest: Manifest, driver: str | None) -> bool:
    """With None, any driver will do. A host that has none asks for `NO_DRIVER`."""
    return driver in (None, manifest.built_with.driver or NO_DRIVER)


class VerifyingWriter:
    """Writes a file as it arrives, and holds it to the size and digest that were promised."""

    def __init__(self, file: BinaryIO, name: str, size: int, sha256: str) -> None:
        self._file = file
        self._name = name
        self._missing = size
        self._expected = sha256
        self._digest = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        self._missing -= len(chunk)
        if self._missing < 0:
            raise Unusable(f"{self._name} is larger than it should be")
        self._digest.update(chunk)
        self._file.write(chunk)

    def finish(self) -> None:
        if self._missing or self._digest.hexdigest() != self._expected:
            raise Unusable(f"{self._name} does not match its digest")
