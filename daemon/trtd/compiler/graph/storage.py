"""The one reader and the one writer of ONNX files. Large weights stay on disk in between.

`onnx_ir.load` would hold every weight that is inside the file, and `onnx_ir.save` two more copies.
"""

import io
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto, TypeProto, helper

from trtd.compiler.graph.structure import collector_paused
from trtd.compiler.graph.wire import Part, encode, read_proto
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

Tensor = ir.TensorProtocol

# Protobuf stops at 2 GiB; the rest is room for the graph, and for the probes that the gate adds.
ONE_FILE_BYTES = 1900 * 2**20
MOST_CONSTANT_BYTES = 512 << 20  # Of a tensor that a few bytes of a file ask for.
# Smaller tensors may be shapes or axes, which shape inference reads only from inside the graph.
_INLINE_ELEMENTS = 1024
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
        return _whole(self, content.getvalue())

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


def _whole(tensor: Tensor, content: bytes) -> bytes:
    if len(content) != tensor.nbytes:
        raise _damaged(tensor)
    return content


def _damaged(tensor: Tensor) -> Refused:
    return Refused(
        f'the data of weight "{tensor.name}" is missing or cut short. Export or copy it again.'
    )


def read_model(path: Path) -> ir.Model:
    """The model as it is written. `normalisation.load_model` gives the normal form."""
    folder = path.parent.resolve()

    def located(tensor: ir.ExternalTensor) -> Tensor:
        place = tensor.location, tensor.offset, tensor.length
        found = _OnDisk(*place, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=folder)
        return found if _is_large(found) else _inline(found)

    try:
        model = from_proto(read_proto(path))
    except DecodeError as error:
        raise Refused("the file is not a whole ONNX model. Export or copy it again.") from error
    _replace_external(model, located)
    return model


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

            parts: list[Part] = [to_proto(model, moved).SerializeToString()]
    else:
        parts = _one_file(model)
    with (folder / name).open("wb") as file:
        for part in parts:
            file.write(part if isinstance(part, bytes) else _whole(part, part.tobytes()))
    return folder / name


def _one_file(model: ir.Model) -> list[Part]:
    large = [each for each in model.graph.initializers.tensors() if _is_streamed(each)]
    streamed = {id(each) for each in large}
    proto = to_proto(model, lambda t: _reference(t, "") if id(t) in streamed else _inline(t))
    return encode(proto, iter(large))


def _is_streamed(tensor: Tensor) -> bool:
    """One that was read as a list of numbers is written as it was."""
    is_list = isinstance(tensor, ir.serde.TensorProtoTensor) and not tensor.raw.HasField("raw_data")
    return _is_large(tensor) and not is_list


@collector_paused()
def from_proto(proto: ModelProto) -> ir.Model:
    """Mutates `proto`. Sparse tensors and maps, which onnx-ir lacks, get forms that it has."""
    graphs = _proto_scopes(proto.graph)
    for graph in graphs:
        inputs = {each.name: each for each in graph.input}
        for output in graph.output:  # onnx-ir would let its declaration replace the input's.
            if output.name in inputs:
                output.CopyFrom(inputs[output.name])
    _make_dense(graphs)
    hide_maps(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        if isinstance(cause := _cause(error), MemoryError):
            raise cause from None
        fault = str(cause).partition(". ")[0].partition("\n")[0][:300].rstrip(".")
        raise Refused(f"the graph is not valid ONNX: {fault}. Export it again.") from error
    if "ai.onnx" in (imports := model.opset_imports):
        imports[""] = max(imports.pop("ai.onnx"), imports.get("", 0))
    return model


@collector_paused()
def to_proto(model: ir.Model, large: Callable[[Tensor], Tensor] = lambda each: each) -> ModelProto:
    """`large` gives what is to be written for each large tensor."""
    with _substituted(model, lambda each: large(each) if _is_large(each) else _inline(each)):
        try:
            proto = ir.serde.serialize_model(model)
        except ir.serde.SerdeError as error:
            raise _cause(error) from None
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
    _replace_external(rewritten, lambda each: left_out[int(str(each.location))])
    return rewritten


def _cause(error: BaseException) -> BaseException:
    """onnx-ir wraps an error once for each level of the graph."""
    while isinstance(error, ir.serde.SerdeError) and error.__cause__:
        error = error.__cause__
    return error


_Holder = ir.Value | tuple[ir.Node, str]  # An initializer, or a node and its attribute's name.


def stored_tensors(model: ir.Model) -> list[Tensor]:
    """Every tensor whose data is part of the model."""
    return [tensor for _, tensor in _holders(model)]


def _holders(model: ir.Model) -> list[tuple[_Holder, Tensor]]:
    found: list[tuple[_Holder, Tensor]] = []
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in graphs:
        weights = graph.initializers.values()
        found += ((each, each.const_value) for each in weights if each.const_value is not None)
        for node in graph:
            for name, attribute in node.attributes.data.items():
                if attribute.value is None:  # It refers to a function's attribute.
                    continue
                if attribute.type is ir.AttributeType.GRAPH:
                    graphs.append(attribute.value)
                elif attribute.type is ir.AttributeType.TENSOR:
                    found.append(((node, name), attribute.value))
    return found


def _put(holder: _Holder, tensor: Tensor) -> None:
    if isinstance(holder, ir.Value):
        holder.const_value = tensor
    elif (node := holder[0]).attributes[holder[1]].value is not tensor:
        node.attributes.add(ir.AttrTensor(holder[1], tensor))


def _replace_external(model: ir.Model, replace: Callable[[ir.ExternalTensor], Tensor]) -> None:
    for holder, tensor in _holders(model):
        if isinstance(tensor, ir.ExternalTensor):
            _put(holder, replace(tensor))


@contextmanager
def _substituted(model: ir.Model, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Also hides each weight's type and shape, which onnx-ir would write a second time."""
    holders = _holders(model)
    weights = [
        (each, each.type, each.shape)
        for each, _ in holders
        if isinstance(each, ir.Value) and not (each.is_graph_input() or each.is_graph_output())
        # It writes an entry for these in any case, and inference would believe a blank one.
        if not (each.metadata_props or each.doc_string)
    ]
    try:
        for holder, tensor in holders:
            _put(holder, replace(tensor))
        for value, _, _ in weights:
            value.type = value.shape = None
        yield
    finally:
        for holder, tensor in holders:
            _put(holder, tensor)
        for value, type, shape in weights:
            value.type, value.shape = type, shape


def element_count(tensor: Tensor) -> int:
    """`tensor.size`, for which onnx-ir would make a shape at each call."""
    is_proto = isinstance(tensor, ir.serde.TensorProtoTensor)
    return math.prod(tensor.raw.dims) if is_proto else tensor.size


def _is_large(tensor: Tensor) -> bool:
    return element_count(tensor) > _INLINE_ELEMENTS and tensor.dtype != ir.DataType.STRING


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


def _make_dense(graphs: list[GraphProto]) -> None:
    room = MOST_CONSTANT_BYTES

    def dense(sparse: SparseTensorProto) -> TensorProto:
        nonlocal room
        values, indices = map(ir.serde.TensorProtoTensor, (sparse.values, sparse.indices))
        try:
            room -= math.prod(sparse.dims) * values.dtype.numpy().itemsize
            if room < 0:
                raise Refused(
                    f'with "{values.name}", the sparse weights are over '
                    f"{MOST_CONSTANT_BYTES >> 20} MiB when written out. Export them as dense ones."
                )
            content, places = np.zeros(sparse.dims, values.dtype.numpy()), indices.numpy()
            addressed = content if places.ndim > 1 else content.reshape(-1)
            addressed[tuple(np.atleast_2d(places.T))] = values.numpy()
        except (IndexError, TypeError, ValueError) as error:
            raise _damaged(values) from error
        return ir.serde.serialize_tensor(ir.tensor(content, name=values.name))

    for graph in graphs:
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        for node in graph.node:
            for given in node.attribute if node.op_type == "Constant" else ():
                if given.HasField("sparse_tensor"):
                    given.CopyFrom(helper.make_attribute("value", dense(given.sparse_tensor)))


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
