"""Protobuf's encoding, for reading and writing a model without all of its weights at once."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto
from onnx_ir import TensorProtocol

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_GRAPH, _INITIALIZER = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_LEAST_LEFT_BYTES = 64 << 10

Part = bytes | TensorProtocol  # Of a file. A tensor stands for its data.


class _Field(NamedTuple):
    number: int
    whole: slice
    content: slice


def read_proto(path: Path) -> ModelProto:
    """Its large weights become external data of that same file. Raises DecodeError."""
    is_link = path.is_symlink() or path.stat().st_nlink > 1  # ONNX refuses one as external data.
    if is_link or path.stat().st_size < _LEAST_LEFT_BYTES:
        return ModelProto.FromString(path.read_bytes())
    model = ModelProto()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        for field in _fields_of(data, slice(0, len(data))):
            if field.number == _GRAPH:
                _read_graph(data, field, model.graph, path.name)
            else:
                model.MergeFromString(data[field.whole])
    return model


def _read_graph(data: mmap.mmap, message: _Field, graph: GraphProto, location: str) -> None:
    rest = []
    for field in _fields_of(data, message.content):
        if field.number == _INITIALIZER:
            _read_tensor(data, field, graph.initializer.add(), location)
        else:
            rest.append(data[field.whole])
    graph.MergeFromString(b"".join(rest))


def _read_tensor(data: mmap.mmap, message: _Field, tensor: TensorProto, location: str) -> None:
    if message.content.stop - message.content.start < _LEAST_LEFT_BYTES:
        tensor.MergeFromString(data[message.content])
        return
    fields = list(_fields_of(data, message.content))
    raw = [field for field in fields if field.number == _RAW_DATA]
    tensor.MergeFromString(b"".join(data[field.whole] for field in fields if field not in raw))
    if raw and tensor.data_location != TensorProto.EXTERNAL:
        start, end = raw[-1].content.start, raw[-1].content.stop
        tensor.data_location = TensorProto.EXTERNAL
        tensor.ClearField("external_data")
        for key, value in {"location": location, "offset": start, "length": end - start}.items():
            tensor.external_data.add(key=key, value=str(value))


def encode(model: ModelProto, weights: Iterator[TensorProtocol]) -> list[Part]:
    """What protobuf would write if the external initializers held `weights`. Mutates the model."""
    initializers: list[Part] = []
    for each in model.graph.initializer:
        content: list[Part] = [each.SerializeToString()]
        if each.data_location == TensorProto.EXTERNAL:
            described = TensorProto(name=each.name, dims=each.dims, data_type=each.data_type)
            content = [described.SerializeToString(), *_delimited(_RAW_DATA, [next(weights)])]
        initializers += _delimited(_INITIALIZER, content)
    model.graph.ClearField("initializer")
    graph = _inserted(model.graph, _INITIALIZER, initializers)
    model.ClearField("graph")
    return _inserted(model, _GRAPH, _delimited(_GRAPH, graph))


def _inserted(message: GraphProto | ModelProto, number: int, parts: list[Part]) -> list[Part]:
    """Fields go in the order of their numbers."""
    rest = message.SerializeToString(deterministic=True)
    later = (each for each in _fields_of(rest, slice(0, len(rest))) if each.number > number)
    place = next((each.whole.start for each in later), len(rest))
    return [rest[:place], *parts, rest[place:]]


def _fields_of(data: bytes | mmap.mmap, message: slice) -> Iterator[_Field]:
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
        yield _Field(tag >> 3, slice(start, end), slice(content, end))


def _varint(data: bytes | mmap.mmap, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError


def _delimited(number: int, parts: list[Part]) -> list[Part]:
    """The field that holds these."""
    size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    encoded = bytearray()
    for value in (number << 3 | _DELIMITED, size):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return [bytes(encoded), *parts]
