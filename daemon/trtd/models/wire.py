"""Walks the protobuf wire format in a file, skipping over what it is not asked to read.

`onnx.load` takes twice a model's size in memory, and the daemon must not hold weights. The file
is read rather than mapped, since a mapped file that a writer truncates kills the process.
"""

import itertools
import os
from collections.abc import Iterator, Sized
from typing import NamedTuple

from trtd.base.disk import stop_if_abandoned

VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5
LONGEST_TEXT = 1 << 20
# Budgets for one file, so that a hostile one costs bounded time and memory. A graph of 300,000
# nodes is within them.
MOST_FIELDS = 8_000_000
MOST_TEXT = 64 << 20
MOST_NAMES = 50_000  # Of each kind: inputs, outputs, metadata keys, external files, operators.
_BLOCK = 1 << 16
_LONGEST_HEADER = 20


class Malformed(Exception):
    pass


class TooMany(Exception):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"it has more than {limit:,} {what}")


class Region(NamedTuple):
    start: int
    end: int


def bounded(what: str, *collections: Sized) -> None:
    if max(map(len, collections)) > MOST_NAMES:
        raise TooMany(what, MOST_NAMES)


def integer(value: int | Region | None) -> int:
    return value if isinstance(value, int) else 0


class Wire:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._block = b""
        self._offset = 0
        self._fields_read = 0
        self._text_read = 0

    def fields(self, message: Region) -> Iterator[tuple[int, int | Region]]:
        """Each field's number, with its integer or the place of its bytes."""
        position, end = message
        while position < end:
            self._fields_read += 1
            if self._fields_read > MOST_FIELDS:
                raise TooMany("fields", MOST_FIELDS)
            tag, position = self._varint(position)
            number, kind = tag >> 3, tag & 7
            if number == 0 or kind not in (VARINT, FIXED64, LENGTH, FIXED32):
                raise Malformed(f"byte {position - 1} does not start a field")
            value: int | Region | None = None
            if kind == VARINT:
                value, position = self._varint(position)
            elif kind == LENGTH:
                length, start = self._varint(position)
                value, position = Region(start, start + length), start + length
            else:
                position += 8 if kind == FIXED64 else 4
            if position > end:
                raise Malformed(f"a field runs to byte {position}, past the end at {end}")
            if value is not None:
                yield number, value

    def parts(self, message: Region, number: int) -> Iterator[Region]:
        for found, value in self.fields(message):
            if found == number and isinstance(value, Region):
                yield value

    def integers(self, message: Region, number: int) -> Iterator[int]:
        """The values of a repeated field, packed or not."""
        for value in (value for found, value in self.fields(message) if found == number):
            if isinstance(value, int):
                yield value
                continue
            position = value.start
            while position < value.end:
                each, position = self._varint(position)
                yield each

    def at_most(self, limit: int, what: str, message: Region, number: int) -> list[Region]:
        found = list(itertools.islice(self.parts(message, number), limit + 1))
        if len(found) > limit:
            raise TooMany(what, limit)
        return found

    def message(self, value: int | Region | None) -> dict[int, int | Region]:
        """The last value of each field. ONNX numbers none of its own above 31."""
        fields = self.fields(value) if isinstance(value, Region) else ()
        return {number: found for number, found in fields if number < 32}

    def text(self, region: int | Region | None) -> str:
        if not isinstance(region, Region):
            return ""
        length = region.end - region.start
        if length > LONGEST_TEXT:
            raise Malformed(f"the name at byte {region.start} is longer than {LONGEST_TEXT} bytes")
        self._text_read += length
        if self._text_read > MOST_TEXT:
            raise TooMany("bytes of names and metadata", MOST_TEXT)
        start = self._load(region.start, length)
        return self._block[start : start + length].decode(errors="replace")

    def pair(self, message: Region) -> tuple[str, str]:
        """An entry of a map from text to text."""
        pair = self.message(message)
        key, value = self.text(pair.get(1)), pair.get(2)
        if isinstance(value, Region) and value.end - value.start > LONGEST_TEXT:
            return key, f"({value.end - value.start} bytes, left out)"
        return key, self.text(value)

    def _varint(self, position: int) -> tuple[int, int]:
        start, block = position - self._offset, self._block
        if 0 <= start < len(block) and block[start] < 0x80:  # Most are one byte.
            return block[start], position + 1
        start = self._load(position, _LONGEST_HEADER)
        value = 0
        for count, byte in enumerate(self._block[start : start + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, position + count + 1
        raise Malformed(f"the number at byte {position} has no end")

    def _load(self, position: int, length: int) -> int:
        """Have these bytes in the block, and return where in it they start."""
        start = position - self._offset
        if start >= 0 and start + length <= len(self._block):
            return start
        stop_if_abandoned()
        self._block = os.pread(self._fd, max(length, _BLOCK), position)
        self._offset = position
        return 0
