"""The one reader and the one writer of ONNX files. Large weights stay on disk in between.

`onnx_ir.load` would hold every weight that is inside the file, and `onnx_ir.save` two more copies.
"""

import io
import logging
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto, TypeProto, helper

from trtd.compiler.graph.structure import scopes
from trtd.compiler.graph.wire import Field, fields_of, header
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

Tensor = ir.TensorProtocol

# Protobuf stops at 2 GiB; the rest is room for the graph, and for the probes that the gate adds.
ONE_FILE_BYTES = 1900 * 2**20
MOST_CONSTANT_BYTES = 512 << 20  # Of a tensor that a few bytes of a file ask for.
# Smaller tensors may be shapes or axes, which shape inference reads only from inside the graph.
_INLINE_ELEMENTS = 1024
_LEAST_LEFT_BYTES = 64 << 10
_GRAPH, _INITIALIZER = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_MAP = "trtd.map"

# The libraries warn of each node that they skip, which would bury the builder's log.
for _library in ("onnx_ir", "onnx_shape_inference", "onnxscript"):
    logging.getLogger(_library).setLevel(logging.ERROR)


class _OnDisk(ir.ExternalTensor):
    """Read at each use. The library's own would map the whole file for each tensor, and keep it."""

    def tobytes(self) -> bytes:
        try:
            self.tofile(content := io.BytesIO())
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno and Path(self.path).is_file():
                raise  # The disk's fault, not the model's.
            raise _damaged(self) from error
        if content.tell() != self.nbytes:
            raise _damaged(self)
        return content.getvalue()

    def numpy(self) -> Array:
        if self.dtype.bitwidth < 8:
            return _inline(self).numpy()
        return np.frombuffer(self.tobytes(), self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)


def array(tensor: Tensor) -> Array:
    """Read-only. A weight on disk is read again at each call."""
    try:
        return tensor.numpy()
    except ValueError as error:
        raise _damaged(tensor) from error


def _damaged(tensor: Tensor) -> Refused:
    return Refused(
        f'the data of weight "{tensor.name}" is missing or cut short. Export or copy it again.'
    )


def read_model(path: Path) -> ir.Model:
    """The model as it is written. `normalisation.load_model` gives the normal form."""
    folder = path.parent.resolve()

    def located(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        place = tensor.location, tensor.offset, tensor.length
        found = _OnDisk(*place, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=folder)
        return found if _is_large(found) else _inline(found)

    try:
        model = from_proto(_read_proto(path))
    except DecodeError as error:
        raise Refused("the file is not a whole ONNX model. Export or copy it again.") from error
    _replace_tensors(model, located)
    return model


def _read_proto(path: Path) -> ModelProto:
    """Its large weights become external data of that same file."""
    is_link = path.is_symlink() or path.stat().st_nlink > 1  # ONNX refuses one as external data.
    if is_link or path.stat().st_size < _LEAST_LEFT_BYTES:
        return ModelProto.FromString(path.read_bytes())
    model = ModelProto()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        for field in fields_of(data, slice(0, len(data))):
            if field.number == _GRAPH:
                _read_graph(data, field, model.graph, path.name)
            else:
                model.MergeFromString(data[field.whole])
    return model


def _read_graph(data: mmap.mmap, message: Field, graph: GraphProto, location: str) -> None:
    rest = []
    for field in fields_of(data, message.content):
        if field.number == _INITIALIZER:
            _read_tensor(data, field, graph.initializer.add(), location)
        else:
            rest.append(data[field.whole])
    graph.MergeFromString(b"".join(rest))


def _read_tensor(data: mmap.mmap, message: Field, tensor: TensorProto, location: str) -> None:
    if message.content.stop - message.content.start < _LEAST_LEFT_BYTES:
        tensor.MergeFromString(data[message.content])
        return
    fields = list(fields_of(data, message.content))
    raw = [field for field in fields if field.number == _RAW_DATA]
    tensor.MergeFromString(b"".join(data[field.whole] for field in fields if field not in raw))
    if raw and tensor.data_location != TensorProto.EXTERNAL:
        start, end = raw[-1].content.start, raw[-1].content.stop
        tensor.data_location = TensorProto.EXTERNAL
        tensor.ClearField("external_data")
        for key, value in {"location": location, "offset": start, "length": end - start}.items():
            tensor.external_data.add(key=key, value=str(value))


def write_model(
    model: ir.Model, folder: Path, name: str = "model.onnx", data: str = "model.onnx.data"
) -> Path:
    """Write `name`, and `data` if one file cannot hold it, one weight at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    if sum(each.nbytes for each in stored_tensors(model) if _is_large(each)) > ONE_FILE_BYTES:
        with (folder / data).open("wb") as file:

            def moved(tensor: Tensor) -> Tensor:
                offset = file.tell()
                return _reference(tensor, data, offset, file.write(tensor.tobytes()))

            parts: list[bytes | Tensor] = [to_proto(model, moved).SerializeToString()]
    else:
        parts = _one_file(model)
    with (folder / name).open("wb") as file:
        file.writelines(part if isinstance(part, bytes) else part.tobytes() for part in parts)
    return folder / name


def _one_file(model: ir.Model) -> list[bytes | Tensor]:
    """The bytes that protobuf would write, with each large weight in place of its own."""
    large = [each for each in model.graph.initializers.tensors() if _is_streamed(each)]
    streamed = {id(each) for each in large}
    proto = to_proto(model, lambda t: _reference(t, "") if id(t) in streamed else _inline(t))
    pending, weights = iter(large), list[bytes | Tensor]()
    for each in proto.graph.initializer:
        content: list[bytes | Tensor] = [each.SerializeToString()]
        if each.data_location == TensorProto.EXTERNAL:
            described = TensorProto(name=each.name, dims=each.dims, data_type=each.data_type)
            content = [described.SerializeToString(), *_field(_RAW_DATA, [next(pending)])]
        weights += _field(_INITIALIZER, content)
    proto.graph.ClearField("initializer")
    graph = _inserted(proto.graph, _INITIALIZER, weights)
    proto.ClearField("graph")
    return _inserted(proto, _GRAPH, _field(_GRAPH, graph))


def _is_streamed(tensor: Tensor) -> bool:
    return _is_large(tensor) and not isinstance(tensor, ir.serde.TensorProtoTensor)


def _field(number: int, parts: list[bytes | Tensor]) -> list[bytes | Tensor]:
    size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    return [header(number, size), *parts]


def _inserted(
    message: GraphProto | ModelProto, number: int, parts: list[bytes | Tensor]
) -> list[bytes | Tensor]:
    """Fields go in the order of their numbers."""
    rest = message.SerializeToString(deterministic=True)
    later = (each for each in fields_of(rest, slice(0, len(rest))) if each.number > number)
    place = next((each.whole.start for each in later), len(rest))
    return [rest[:place], *parts, rest[place:]]


def from_proto(proto: ModelProto) -> ir.Model:
    """Mutates `proto`. Sparse tensors and maps, which onnx-ir lacks, get forms that it has."""
    for graph in _proto_scopes(proto.graph):
        inputs = {each.name: each for each in graph.input}
        for output in graph.output:  # onnx-ir would let its declaration replace the input's.
            if output.name in inputs:
                output.CopyFrom(inputs[output.name])
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        for node in graph.node:
            for given in node.attribute if node.op_type == "Constant" else ():
                if given.HasField("sparse_tensor"):
                    given.CopyFrom(helper.make_attribute("value", _dense(given.sparse_tensor)))
    hide_maps(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, MemoryError):
            raise cause from None
        fault = str(cause).partition(". ")[0].partition("\n")[0][:300].rstrip(".")
        raise Refused(f"the graph is not valid ONNX: {fault}. Export it again.") from error
    if "ai.onnx" in (imports := model.opset_imports):
        imports[""] = max(imports.pop("ai.onnx"), imports.get("", 0))
    return model


def to_proto(model: ir.Model, large: Callable[[Tensor], Tensor] = lambda each: each) -> ModelProto:
    """`large` gives what is to be written for each large tensor."""
    with _without_weight_types(model):
        undo = _replace_tensors(
            model, lambda each: large(each) if _is_large(each) else _inline(each)
        )
        try:
            proto = ir.serde.serialize_model(model)
        except ir.serde.SerdeError as error:
            cause: BaseException = error
            while isinstance(cause, ir.serde.SerdeError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None
        finally:
            _replace_tensors(model, lambda each: undo.get(id(each), each))
    for declared in _map_candidates(proto):
        if declared.opaque_type.domain == _MAP:
            declared.ParseFromString(bytes.fromhex(declared.opaque_type.name))
    return proto


def skeleton(model: ir.Model) -> tuple[ModelProto, list[Tensor]]:
    """For ONNX's own tools: the model without its large tensors, and those tensors."""
    left_out: list[Tensor] = []

    def placeholder(tensor: Tensor) -> Tensor:
        left_out.append(tensor)
        return _reference(tensor, str(len(left_out) - 1))

    return to_proto(model, placeholder), left_out


def rewrite_with(tool: Callable[[ModelProto], ModelProto], model: ir.Model) -> ir.Model:
    """What one of ONNX's own tools makes of the model. The two share their weights."""
    proto, left_out = skeleton(model)
    rewritten = from_proto(tool(proto))
    _replace_tensors(
        rewritten,
        lambda t: left_out[int(str(t.location))] if isinstance(t, ir.ExternalTensor) else t,
    )
    return rewritten


@contextmanager
def _without_weight_types(model: ir.Model) -> Iterator[None]:
    """onnx-ir would write each weight's type and shape a second time."""
    weights = [
        (value, value.type, value.shape)
        for graph in scopes(model.graph)
        for value in graph.initializers.values()
        if not (value.is_graph_input() or value.is_graph_output())
        # It writes an entry for these in any case, and inference would believe a blank one.
        if not (value.metadata_props or value.doc_string)
    ]
    for value, _, _ in weights:
        value.type = value.shape = None
    try:
        yield
    finally:
        for value, type, shape in weights:
            value.type, value.shape = type, shape


def stored_tensors(model: ir.Model) -> list[Tensor]:
    """Every tensor whose data is part of the model."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _replace_tensors(model, note)
    return found


def _replace_tensors(model: ir.Model, replace: Callable[[Tensor], Tensor]) -> dict[int, Tensor]:
    """Returns the old ones, by the `id` of the new."""
    old: dict[int, Tensor] = {}
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in graphs:
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                value.const_value = replace(tensor)
                old[id(value.const_value)] = tensor
        for node in graph:
            for name, attribute in node.attributes.data.items():
                if (given := attribute.value) is None:  # It refers to a function's attribute.
                    continue
                if attribute.type is ir.AttributeType.GRAPH:
                    graphs.append(given)
                elif (
                    attribute.type is ir.AttributeType.TENSOR
                    and (new := replace(given)) is not given
                ):
                    old[id(new)] = given
                    node.attributes[name] = ir.AttrTensor(name, new)
    return old


def _is_large(tensor: Tensor) -> bool:
    return tensor.size > _INLINE_ELEMENTS and tensor.dtype != ir.DataType.STRING


def _inline(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    proto = TensorProto(name=tensor.name, dims=tensor.shape.numpy(), data_type=tensor.dtype.value)
    proto.raw_data = tensor.tobytes()
    return ir.serde.TensorProtoTensor(proto)


def _reference(
    tensor: Tensor, location: str, offset: int | None = None, length: int | None = None
) -> Tensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, length, tensor.dtype, shape=shape, name=tensor.name or ""
    )


def _proto_scopes(graph: GraphProto) -> list[GraphProto]:
    """The graph and every body inside it."""
    found = [graph]
    for scope in found:
        found += (each.g for node in scope.node for each in node.attribute if each.HasField("g"))
    return found


def _dense(sparse: SparseTensorProto) -> TensorProto:
    values, indices = map(ir.serde.TensorProtoTensor, (sparse.values, sparse.indices))
    if math.prod(sparse.dims) * values.dtype.itemsize > MOST_CONSTANT_BYTES:
        raise Refused(
            f'sparse weight "{values.name}" is over {MOST_CONSTANT_BYTES >> 20} MiB when written '
            "out. Export it as a dense weight."
        )
    dense, places = np.zeros(sparse.dims, values.dtype.numpy()), array(indices)
    try:
        (dense if places.ndim > 1 else dense.reshape(-1))[*np.atleast_2d(places.T)] = array(values)
    except (IndexError, ValueError) as error:
        raise _damaged(values) from error
    return ir.serde.serialize_tensor(ir.Tensor(dense, name=values.name))


def hide_maps(proto: ModelProto) -> None:
    """Each map becomes an opaque type, which `to_proto` turns back."""
    for declared in _map_candidates(proto):
        if declared.HasField("map_type"):
            hidden = TypeProto.Opaque(domain=_MAP, name=declared.SerializeToString().hex())
            declared.opaque_type.CopyFrom(hidden)


def _map_candidates(proto: ModelProto) -> Iterator[TypeProto]:
    """The types of values, or of their elements. Only the classical operators take maps."""
    if any(each.domain == "ai.onnx.ml" for each in proto.opset_import):
        for graph in _proto_scopes(proto.graph):
            for value in (*graph.input, *graph.output, *graph.value_info):
                is_sequence = value.type.HasField("sequence_type")
                yield value.type.sequence_type.elem_type if is_sequence else value.type
