"""Checks that configured folders stand apart."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from trtd.config.exports import Export
from trtd.errors import ConfigError


def is_inside(path: Path, folder: Path) -> bool:
    """Links are followed, and a folder is inside itself."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def check_repositories(exports: tuple[Export, ...], own: Mapping[str, Path], label: str) -> None:
    """Triton takes every folder in a repository for a model, so each must stand apart."""
    repositories = [(f"exports[{n}].repository", e.repository) for n, e in enumerate(exports)]
    for (key, path), (other_key, other) in (
        *itertools.product(repositories, own.items()),
        *itertools.combinations(repositories, 2),
    ):
        if is_inside(path, other) or is_inside(other, path):
            raise ConfigError(
                f"{label}: {key} ({path}) overlaps {other_key} ({other}). "
                "Give the repository a folder of its own."
            )
