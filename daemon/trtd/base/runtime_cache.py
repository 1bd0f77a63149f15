"""Where TensorRT-RTX's runtime cache of an entry lies. Light: the client imports it."""

import os
import re
from pathlib import Path

SUFFIX = ".runtime-cache"


def path_for(entry: Path, gpu: str) -> Path:
    """Beside the entry's folder, since one plan serves several kinds of GPU and never changes."""
    return entry.with_name(f"{entry.name}.{re.sub(r'[^A-Za-z0-9]+', '-', gpu)}{SUFFIX}")


def found(entry: Path, gpu: str | None) -> Path | None:
    """`gpu` is the target's, as `status` names it."""
    return path if gpu and os.path.exists(path := path_for(entry, gpu)) else None
