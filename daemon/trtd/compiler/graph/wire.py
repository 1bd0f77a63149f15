"""Protobuf's encoding, for reading and writing a model without all of its weights at once."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    whole: slice
    content: slice


def fields_of(data: bytes | mmap.mmap, message: slice) -> Iterator[Field]:
    end = message.start
    while (start := end) < message.stop:
        tag, content = _varint(data, start)
        if (kind := tag & 7) == _VARINT:
            _, end = _varint(data, content)
        elif kind == _DELIMITED:
            size, content = _varint(data, content)
            end = content + size
        else:
            end = content + _FIXED_BYTES.get(kind, message.stop)
        if end > message.stop:
            raise DecodeError
        yield Field(tag >> 3, slice(start, end), slice(content, end))


def _varint(data: bytes | mmap.mmap, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError


def header(number: int, size: int) -> bytes:
    """What goes before a field that holds a message of this size."""
    encoded = bytearray()
    for value in (number << 3 | _DELIMITED, size):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
