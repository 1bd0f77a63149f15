"""Names a model less its learned weights, so that a retrained one is known for the same graph."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from trtd.base import disk
from trtd.models.contents import dtype_name
from trtd.models.weights import stored_data
from trtd.models.wire import Region, Wire

# Field numbers, from onnx.proto. A model's other fields hold its metadata, such as a date.
_IR_VERSION, _GRAPH, _OPSET, _FUNCTION = 1, 7, 8, 25
_INITIALIZER = 5
_DTYPE, _NAME = 2, 8


def outline_of(graph: Path, external: Iterable[str], kept: Collection[str]) -> str:
    """A digest of all that it computes with, but the values of its float initializers.

    Those that `kept` names do count.
    """
    sha256, left_out = hashlib.sha256(), defaultdict[Path, list[Region]](list)
    counted = [(path := graph.parent / each, _whole(path)) for each in sorted(external)]
    with graph.open("rb") as file:
        wire = Wire(file.fileno())
        for number, value in wire.fields(_whole(graph)):
            if number == _IR_VERSION:
                sha256.update(f"{value} ".encode())
            elif number in (_GRAPH, _OPSET, _FUNCTION) and isinstance(value, Region):
                counted.append((graph, value))
                for tensor in wire.parts(value, _INITIALIZER) if number == _GRAPH else ():
                    fields = wire.message(tensor)
                    is_float = "float" in dtype_name(fields.get(_DTYPE))
                    if is_float and wire.text(fields.get(_NAME)) not in kept:
                        for path, data in stored_data(wire, tensor, graph):
                            left_out[path].append(data)
    for path, region in counted:
        with path.open("rb") as file:
            for start, end in _without(region, left_out[path]):
                sha256.update(f"{end - start} ".encode())
                for at in range(start, end, disk.CHUNK):
                    disk.stop_if_abandoned()
                    sha256.update(os.pread(file.fileno(), min(disk.CHUNK, end - at), at))
    return sha256.hexdigest()


def _whole(path: Path) -> Region:
    return Region(0, path.stat().st_size)


def _without(region: Region, gaps: list[Region]) -> Iterator[Region]:
    position = region.start
    for gap in sorted(gaps):
        if region.start <= gap.start < region.end:
            yield Region(position, max(position, gap.start))
            position = max(position, gap.end)
    yield Region(position, max(position, region.end))
