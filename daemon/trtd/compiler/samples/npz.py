"""Reads an .npz file a row at a time, where `numpy.load` would hold whole arrays in memory."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trtd.runtime.arrays import Array


class NotNpz(Exception):
    """The file is not an .npz archive, or is damaged."""


@dataclass(frozen=True)
class StoredArray:
    path: Path
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self) -> Array:
        with _archive(self.path) as archive, archive.open(self.member) as file:
            return npy.read_array(file, allow_pickle=False)

    def rows(self) -> Iterator[Array]:
        """The slices along the first axis. Raw bytes only: nothing is ever unpickled."""
        with _archive(self.path) as archive, archive.open(self.member) as file:
            _, column_major, _ = _read_header(file)
            if column_major:  # its rows are spread over the whole file
                yield from np.frombuffer(file.read(), self.dtype).reshape(self.shape, order="F")
                return
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for _ in range(self.shape[0]):
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])


def list_arrays(path: Path) -> dict[str, StoredArray]:
    arrays = {}
    with _archive(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                shape, _, dtype = _read_header(file)
            arrays[member.removesuffix(".npy")] = StoredArray(path, member, shape, dtype)
    return arrays


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = npy.read_magic(file)
    return npy.read_array_header_1_0(file) if major == 1 else npy.read_array_header_2_0(file)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.header_offset < 0 for member in archive.infolist()):
                raise NotNpz  # its start is missing, which zipfile would report as an OSError
            yield archive
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,  # encrypted, or compressed in an unknown way
        ValueError,
        tokenize.TokenError,  # from parsing a damaged header
    ) as error:
        raise NotNpz from error
