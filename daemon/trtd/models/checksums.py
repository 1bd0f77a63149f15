"""Checksum files, as `sha256sum`, `shasum --tag`, OpenSSL and PowerShell write them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from trtd.base.names import spellings
from trtd.base.text import NotText, decode_text

SUFFIX = ".sha256"
MOST_FOLDERS = 64  # Of a listed path, which may have been written in another folder.

_DIGEST = r"(?P<digest>[0-9a-f]{64})"
_NAMED_LINES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:SHA256\s+)?{_DIGEST}\s+\*?(?P<name>.+)",
        rf"SHA2?-?256 ?\((?P<name>.+)\) ?= ?{_DIGEST}",
    )
]
_ESCAPES = {"n": "\n", "r": "\r"}


def parse(content: bytes) -> dict[str | None, set[str]]:
    """The digests listed for each name. Those with no name, or only part of one, are under None."""
    listed: defaultdict[str | None, set[str]] = defaultdict(set)
    try:
        text = decode_text(content, "surrogateescape")  # A file's name may be any bytes.
    except NotText:  # It is cut short, so it vouches for nothing yet.
        return listed
    # Names are spelt as this locale spells paths. `sha256sum --zero` ends its lines with NUL.
    for line in re.split("[\n\0]", os.fsdecode(text.encode(errors="surrogateescape"))):
        line = line.strip()
        is_escaped, line = line.startswith("\\"), line.removeprefix("\\")
        match = next(filter(None, (form.fullmatch(line) for form in _NAMED_LINES)), None)
        if match and match["name"] != "-" and not match["name"].endswith(("...", "\u2026")):
            name = _unescaped(match["name"]) if is_escaped else match["name"]
            listed[name].add(match["digest"].lower())
        elif not line.startswith("#"):
            listed[None].update(re.findall(_DIGEST, line.lower()))
    return listed


def first_mismatch(
    subject: Path,
    content: bytes,
    own: Mapping[Path, str],
    exists: Callable[[Path], bool],
    digest_of: Callable[[Path], str],
) -> Path | str | None:
    """A file that is not what `subject`'s checksum file says, or the name of one that is missing.

    `own` has the digests of the model's graph and data, and `digest_of` reads any other file.
    """
    listed, folder = parse(content), subject.parent
    every, ours = set[str]().union(*listed.values()), set(own.values())
    if own[subject] not in every:
        return subject
    for name, digests in listed.items():
        if name is None:
            continue
        path = next((p for p in readings(folder, name) if p in own or exists(p)), None)
        if path and path in own:
            if own[path] not in digests:
                return path
        # The model may have been renamed since, and a file cannot hold its own digest.
        elif digests & ours or path == Path(f"{subject}{SUFFIX}"):
            continue
        elif not path or digest_of(path) not in digests:
            return path or name
    if listed[None] - ours:
        return next((path for path, digest in own.items() if digest not in every), None)
    return None


def _unescaped(name: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), name)


def readings(folder: Path, name: str) -> Iterator[Path]:
    """The paths that a listed name may mean: as it stands, then with fewer and fewer folders."""
    parts = re.split(r"[/\\]", name)[-MOST_FOLDERS:]
    for tail in (name, *("/".join(parts[start:]) for start in range(len(parts)))):
        # An absolute path may lead to the original, of which this model is a copy.
        for spelling in spellings(tail) if tail and not os.path.isabs(tail) else ():
            yield Path(os.path.normpath(folder / spelling))
