"""A quick pass over a model's weights for NaN and infinity, with no graph library to load."""

import os
from pathlib import Path

from trtd.base.disk import stop_if_abandoned
from trtd.models.contents import GraphContents, dtype_name
from trtd.models.wire import Region, Wire, integer

_CHUNK = 1 << 20  # Other threads get no turn within one.
# Each type's width in bytes, and its exponent's bits. All of those are set in NaN and infinity.
_FORMATS = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80 << 16),
    "float64": (8, 0x7FF0 << 48),
}
# Field numbers, from onnx.proto. Packed floats and doubles are laid out as raw data is.
_GRAPH, _FUNCTION = 7, 25
_DIMS, _DTYPE, _INTEGERS, _EXTERNAL_DATA = 1, 2, 5, 13
_DATA = (4, 9, 10)


def may_have_bad_weights(graph: Path) -> bool:
    """False for most models. Only the graph can tell whether such a value is there on purpose."""
    with graph.open("rb") as file:
        scan = _Scan(file.fileno(), graph)
        for number, value in scan.wire.fields(Region(0, graph.stat().st_size)):
            if isinstance(value, Region) and number in (_GRAPH, _FUNCTION):
                (scan.graph if number == _GRAPH else scan.function)(value)
    return scan.has_found


def stored_data(wire: Wire, tensor: Region, graph: Path) -> list[tuple[Path, Region]]:
    """Where a float tensor's values lie, unless they are written as integers."""
    fields = wire.message(tensor)
    if _EXTERNAL_DATA in fields and integer(fields.get(_EXTERNAL_DATA + 1)):
        where = dict(map(wire.pair, wire.parts(tensor, _EXTERNAL_DATA)))
        path = graph.parent / where["location"]
        start, length = int(where.get("offset", 0)), int(where.get("length", 0))
        if not length:  # It is empty, or its shape tells. Other tensors may follow it.
            length, rest = _FORMATS[dtype_name(fields.get(_DTYPE))][0], path.stat().st_size - start
            for size in wire.integers(tensor, _DIMS):
                length = min(length * size, max(rest, 0))
        return [(path, Region(start, start + length))]
    return [(graph, value) for number in _DATA if isinstance(value := fields.get(number), Region)]


class _Scan(GraphContents):
    def __init__(self, fd: int, path: Path) -> None:
        super().__init__(Wire(fd), frozenset())
        self._path = path
        self.has_found = False

    def tensor(self, message: Region) -> str:
        self.has_found = self.has_found or self._is_suspect(message)
        return ""

    def _is_suspect(self, message: Region) -> bool:
        fields = self.wire.message(message)
        if not (form := _FORMATS.get(dtype_name(fields.get(_DTYPE)))):
            return False
        for path, data in stored_data(self.wire, message, self._path):
            with path.open("rb", buffering=0) as file:
                if _holds_any(file.fileno(), data, *form):
                    return True
        return _INTEGERS in fields


def _holds_any(fd: int, data: Region, width: int, exponent: int) -> bool:
    if data.end - data.start == width:  # Many models have a lone -inf, for a mask.
        sign = 1 << (8 * width - 1)
        return int.from_bytes(os.pread(fd, width, data.start), "little") & ~sign > exponent
    high, low = divmod(exponent >> (8 * width - 16), 256)
    in_high, in_low = _MATCHES[high], _MATCHES[low]
    for start in range(data.start, data.end, _CHUNK):
        stop_if_abandoned()
        chunk = os.pread(fd, min(_CHUNK, data.end - start), start)
        highs = chunk[width - 1 :: width].translate(in_high)
        if 1 in highs:
            lows = chunk[width - 2 :: width].translate(in_low)
            if int.from_bytes(highs, "little") & int.from_bytes(lows, "little"):
                return True
    return False


# By mask: a table for `translate` that gives 1 for each byte with all of those bits set.
_MATCHES = {
    mask: bytes(byte & mask == mask for byte in range(256))
    for mask in (0x00, 0x7C, 0x7F, 0x80, 0xF0)
}
