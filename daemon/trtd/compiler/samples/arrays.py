"""An .npz file: one array per input, with samples along the first axis.

It is read a row at a time, where `numpy.load` would hold whole arrays in memory.
"""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress, islice, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trtd.base.modes import FixedInputs
from trtd.base.patterns import NOT_A_BATCH
from trtd.compiler.graph.inputs import Input
from trtd.compiler.samples.source import Case, Fitting, Shapes
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

_HOW = "Write it with numpy.savez: one array per input, with samples along the first axis."
# What is read at once is too large if it is past both: its bytes, and its ratio to the file's.
_MOST_UNPACKED, _MOST_PACKING = 100 << 20, 10


class _NotNpz(Exception):
    """The file is not an .npz archive, or is damaged."""


@dataclass(frozen=True)
class _StoredArray:
    path: Path
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_column_major: bool  # its rows are spread over the whole file

    def read(self) -> Array:
        with _archive(self.path) as archive, archive.open(self.member) as file:
            return npy.read_array(file, allow_pickle=False)

    def rows(self) -> Iterator[Array]:
        """The slices along the first axis. Raw bytes only: nothing is ever unpickled."""
        with _archive(self.path) as archive, archive.open(self.member) as file:
            _read_header(file)
            if self.is_column_major:
                yield from np.frombuffer(file.read(), self.dtype).reshape(self.shape, order="F")
                return
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for _ in range(self.shape[0]):
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])


def _list_arrays(path: Path) -> dict[str, _StoredArray]:
    arrays = {}
    with _archive(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                shape, by_column, dtype = _read_header(file)
            arrays[member.removesuffix(".npy")] = _StoredArray(
                path, member, shape, dtype, by_column
            )
    return arrays


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = npy.read_magic(file)
    return npy.read_array_header_1_0(file) if major == 1 else npy.read_array_header_2_0(file)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.header_offset < 0 for member in archive.infolist()):
                raise _NotNpz  # its start is missing, which zipfile would report as an OSError
            yield archive
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,  # encrypted, or compressed in an unknown way
        ValueError,
        tokenize.TokenError,  # from parsing a damaged header
    ) as error:
        raise _NotNpz from error


@dataclass(frozen=True)
class _Column:
    input: Input
    array: _StoredArray
    batched: bool  # samples are rows of the input, rather than each a whole value of it
    is_one_sample: bool = False  # the array is the input's value as it is

    def samples(self) -> Iterable[Array]:
        return [self.array.read()] if self.is_one_sample else self.array.rows()

    def bytes_at_once(self) -> int:
        is_whole = self.is_one_sample or self.array.is_column_major
        width = max(self.array.dtype.itemsize, self.input.dtype.itemsize)
        return math.prod(self.array.shape[0 if is_whole else 1 :]) * width

    def shape(self, step: int) -> tuple[int, ...]:
        """Of the input's value, when a case takes `step` samples."""
        sample = self.array.shape if self.is_one_sample else self.array.shape[1:]
        return (self.batch_size({}) or step, *sample) if self.batched else sample

    def batch_size(self, batches: Mapping[str, int]) -> int | None:
        """How many samples make one value of the input; None if any number does."""
        if not self.batched:
            return 1
        static = self.input.dims[0] if self.input.dims else None
        return static or batches.get(self.input.name)


@dataclass(frozen=True)
class ArrayFile:
    title: str  # what errors call it
    columns: tuple[_Column, ...]
    count: int
    taken: tuple[bool, ...] | None = None  # For each row, if some are for another mode.

    @classmethod
    def open(
        cls,
        path: Path,
        inputs: Sequence[Input],
        title: str,
        fixed: FixedInputs,
        *,
        in_folder: bool = False,
    ) -> "ArrayFile":
        """It has only the samples in which the `fixed` inputs, if given, have their values."""
        try:
            arrays = _list_arrays(path)
            given = {name: arrays.pop(name) for name in fixed.constants.keys() & arrays.keys()}
            values = {n: _values(given[n], n, title) for n in given.keys() & fixed.read.keys()}
        except _NotNpz as error:
            raise _not_npz(title) from error
        whole = cls._of(arrays, inputs, title, in_folder)

        def is_taken(row: int) -> bool:
            own = {n: x[row] if x.shape[:1] == (whole.count,) else x for n, x in values.items()}
            return fixed.answer_for({name: x.ravel().tolist() for name, x in own.items()})

        if not values:
            return whole
        taken = tuple(map(is_taken, range(whole.count)))
        return replace(whole, count=sum(taken), taken=taken)

    @classmethod
    def _of(
        cls, arrays: dict[str, _StoredArray], inputs: Sequence[Input], title: str, in_folder: bool
    ) -> "ArrayFile":
        """A file in a folder may also hold one sample with no batch axis."""
        _check_names(list(arrays), [each.name for each in inputs], title)
        for each in inputs:
            _check_type(each, arrays[each.name], title)
        if _is_one_feed(inputs, arrays) or (in_folder and _has_no_batch(inputs, arrays)):
            whole = (_Column(each, arrays[each.name], False, is_one_sample=True) for each in inputs)
            return cls(title, tuple(whole), 1)
        if in_folder and _lacks_batch_axis(inputs, arrays):
            rows = (_Column(each, arrays[each.name], True, is_one_sample=True) for each in inputs)
            return cls(title, tuple(rows), 1)
        columns = tuple(_column(each, arrays[each.name], title) for each in inputs)
        counts = {name: array.shape[0] for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            found = ", ".join(f'{count} of "{name}"' for name, count in counts.items())
            raise Refused(f"{title} has unequal numbers of samples: {found}. Make them equal.")
        if not any(counts.values()):
            raise Refused(f"{title} has no samples. {_HOW}")
        return cls(title, columns, max(counts.values()))

    def __len__(self) -> int:
        return self.count

    def shapes(self) -> Iterator[Shapes]:
        step = max(column.batch_size({}) or 1 for column in self.columns)
        yield {column.input.name: column.shape(step) for column in self.columns}

    def cases(self, fitting: Fitting) -> Iterator[Case]:
        sizes = [column.batch_size(fitting.batches) for column in self.columns]
        step = max(size or 1 for size in sizes)
        streams = [self._samples(column) for column in self.columns]
        for _ in range(0, self.count, step):
            case = {}
            for column, size, stream in zip(self.columns, sizes, streams, strict=True):
                rows = list(islice(stream, step))
                # A short last batch is filled by repeating it: zeros would skew a calibration.
                batch = np.stack([rows[index % len(rows)] for index in range(size or step)])
                case[column.input.name] = batch if column.batched else batch[0, ...]
            yield case

    def _samples(self, column: _Column) -> Iterator[Array]:
        dtype, size = column.input.dtype, column.bytes_at_once()
        if size > max(_MOST_UNPACKED, _MOST_PACKING * column.array.path.stat().st_size):
            raise Refused(
                f'"{column.input.name}" in {self.title} unpacks to {size >> 20:,} MiB at once, and '
                f"the limit for a compressed file is {_MOST_UNPACKED >> 20} MiB. "
                "Use smaller samples, or save them with numpy.savez."
            )
        try:
            for index, row in compress(enumerate(column.samples()), self.taken or repeat(True)):
                subject = f'sample {index} of "{column.input.name}" in {self.title}'
                if not np.isfinite(row).all():
                    raise Refused(f"{subject} holds NaN or infinity. Remove that sample.")
                with np.errstate(over="ignore", invalid="ignore"):
                    sample = np.asarray(row).astype(dtype)
                if not np.all(np.isfinite(sample) if dtype.kind == "f" else sample == row):
                    raise Refused(
                        f"{subject} holds values that the input's type, {dtype}, cannot. "
                        "Save the values that the model is really given."
                    )
                yield sample
        except _NotNpz as error:
            raise _not_npz(self.title) from error


def _values(array: _StoredArray, name: str, title: str) -> Array:
    if array.dtype.kind not in "biuf" or math.prod(array.shape) * 8 > _MOST_UNPACKED:
        raise Refused(f'array "{name}" in {title} does not fit that input. Save its real values.')
    return array.read()


def _check_names(found: list[str], wanted: list[str], title: str) -> None:
    faults = [f'no array for input "{name}"' for name in wanted if name not in found]
    faults += [f'an array "{name}" that is not an input' for name in found if name not in wanted]
    if faults:
        names = ", ".join(f'"{name}"' for name in wanted)
        raise Refused(f"{title} has {' and '.join(faults)}. Save one array for each of: {names}.")


def _is_one_feed(inputs: Sequence[Input], arrays: Mapping[str, _StoredArray]) -> bool:
    """Whether the arrays fit the inputs as they are, and cannot be cut into samples."""
    if not all(each.accepts(arrays[each.name].shape) for each in inputs):
        return False
    counts = {array.shape[:1] for array in arrays.values()}
    named = {(each.first_axis, arrays[each.name].shape[0]) for each in inputs if each.first_axis}
    return (len(counts) > 1 or () in counts) and len(named) == len(dict(named))


def _has_no_batch(inputs: Sequence[Input], arrays: Mapping[str, _StoredArray]) -> bool:
    fits = all(each.accepts(arrays[each.name].shape) for each in inputs)
    first_axes = (each.first_axis.lower() for each in inputs)
    return fits and any(NOT_A_BATCH.search(name) and "batch" not in name for name in first_axes)


def _lacks_batch_axis(inputs: Sequence[Input], arrays: Mapping[str, _StoredArray]) -> bool:
    return all(
        each.dims and each.accepts((each.dims[0] or 1, *arrays[each.name].shape)) for each in inputs
    )


def _check_type(wanted: Input, array: _StoredArray, title: str) -> None:
    subject = f'array "{wanted.name}" in {title}'
    if array.dtype.kind not in "biuf":
        held = "Python objects, which are never unpickled" if array.dtype.hasobject else array.dtype
        raise Refused(f"{subject} holds {held}. Save it as {wanted.dtype}, all samples one shape.")


def _column(wanted: Input, array: _StoredArray, title: str) -> _Column:
    subject = f'array "{wanted.name}" in {title}'
    if array.shape:
        batch = wanted.dims[0] if wanted.dims else None
        if wanted.accepts((batch or 1, *array.shape[1:])):
            return _Column(wanted, array, batched=True)
        if wanted.accepts(array.shape[1:]):
            return _Column(wanted, array, batched=False)
    dims = ["any" if dim is None else str(dim) for dim in wanted.dims or ()]
    raise Refused(
        f"{subject} has shape {list(array.shape)}, but the input's is [{', '.join(dims)}]. "
        f"Save N samples as [{', '.join(['N', *dims[1:]])}]"
        + (f", or N whole inputs as [{', '.join(['N', *dims])}]." if dims else ".")
    )


def _not_npz(title: str) -> Refused:
    return Refused(f"{title} is not an .npz file, or is damaged. {_HOW}")
