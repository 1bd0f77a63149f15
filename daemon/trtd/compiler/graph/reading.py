"""Reads an ONNX file and leaves its large weights there, as external data of that same file.

Shape inference, a copy and a session each serialise the model, which is then small.
"""

import mmap
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto

from trtd.compiler.graph.wire import Field, fields_of

_LEAST_BYTES = 64 << 10


def read_model(path: Path) -> ModelProto:
    """Raises DecodeError."""
    is_link = path.is_symlink() or path.stat().st_nlink > 1  # ONNX refuses one as external data.
    if is_link or path.stat().st_size < _LEAST_BYTES:
        return ModelProto.FromString(path.read_bytes())
    model = ModelProto()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        for field in fields_of(data, slice(0, len(data))):
            if field.number == ModelProto.GRAPH_FIELD_NUMBER:
                _read_graph(data, field, model.graph, path.name)
            else:
                model.MergeFromString(data[field.whole])
    return model


def _read_graph(data: mmap.mmap, message: Field, graph: GraphProto, location: str) -> None:
    rest = []
    for field in fields_of(data, message.content):
        if field.number == GraphProto.INITIALIZER_FIELD_NUMBER:
            _read_tensor(data, field, graph.initializer.add(), location)
        else:
            rest.append(data[field.whole])
    graph.MergeFromString(b"".join(rest))


def _read_tensor(data: mmap.mmap, message: Field, tensor: TensorProto, location: str) -> None:
    if message.content.stop - message.content.start < _LEAST_BYTES:
        tensor.MergeFromString(data[message.content])
        return
    fields = list(fields_of(data, message.content))
    raw = [field for field in fields if field.number == TensorProto.RAW_DATA_FIELD_NUMBER]
    tensor.MergeFromString(b"".join(data[field.whole] for field in fields if field not in raw))
    if raw and tensor.data_location != TensorProto.EXTERNAL:
        start, end = raw[-1].content.start, raw[-1].content.stop
        tensor.data_location = TensorProto.EXTERNAL
        tensor.ClearField("external_data")
        for key, value in {"location": location, "offset": start, "length": end - start}.items():
            tensor.external_data.add(key=key, value=str(value))
