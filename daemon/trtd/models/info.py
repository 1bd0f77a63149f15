"""What the daemon needs to know of an ONNX file, read without loading its weights."""

import os
from enum import IntEnum
from typing import BinaryIO

from msgspec import Struct

from trtd.base.errors import ModelError
from trtd.base.patterns import AXIS_PLACEHOLDERS
from trtd.models.checkpoints import starts_as_checkpoint
from trtd.models.contents import GraphContents, dtype_name
from trtd.models.functions import check_inlined_size
from trtd.models.wire import MOST_NAMES, Malformed, Region, TooMany, Wire, bounded, integer

MOST_AXES = 32
LARGEST_GRAPH = 2**31 - 1  # Protobuf's own limit.
REVISION = 2  # Raise it to have files that were read by an earlier trtd read again.

Axis = int | str | None  # Fixed, dynamic with a name, or dynamic without.


class Tensor(Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[Axis, ...] | None  # None when even the rank is unknown.
    placeholders: tuple[int, ...] = ()  # The axes called "?" or "-1", which `shape` leaves unnamed.


class ModelInfo(Struct, frozen=True):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    opset: int | None
    metadata: dict[str, str]
    external: dict[str, int]  # Each location, and how many bytes the graph needs it to hold.
    operators: frozenset[str]
    main_dtype: str | None  # Of the most bytes of weights.
    node_patterns: dict[str, bool]  # Whether each one asked about matches a node.
    broadcast_rank: int | None = None  # As in `GraphContents`.
    revision: int = 0
    has_float64: bool = False
    model_version: int = 0


# Field numbers, from onnx.proto.
class _Model(IntEnum):
    VERSION, GRAPH, OPSET, METADATA, FUNCTION = 5, 7, 8, 14, 25


class _Opset(IntEnum):
    DOMAIN, VERSION = 1, 2


class _Graph(IntEnum):
    INPUT, OUTPUT = 11, 12


class _Value(IntEnum):
    NAME, TYPE = 1, 2


class _TensorType(IntEnum):
    DTYPE, SHAPE = 1, 2


class _Dim(IntEnum):
    SIZE, NAME = 1, 2


_TYPE_TENSOR, _SHAPE_DIM = 1, 1


def read_info(file: BinaryIO, node_patterns: frozenset[str] = frozenset()) -> ModelInfo:
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        raise ModelError("the file is empty. Copy or export the model again.")
    if os.pread(file.fileno(), 64, 0).startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not a model. Run `git lfs pull` to fetch it.")
    if starts_as_checkpoint(os.pread(file.fileno(), 64, 0)):
        raise ModelError(
            "this is a checkpoint or an archive, not ONNX. Give it back its own suffix, and "
            "`trtd build FILE` prints the command that exports a .pt or .safetensors file."
        )
    if size > LARGEST_GRAPH:
        raise ModelError("an ONNX file cannot pass 2 GiB. Export it with external data.")
    try:
        return _model(file.fileno(), Region(0, size), node_patterns)
    except Malformed as error:
        raise ModelError(
            f"the file is cut short, damaged or not ONNX ({error}). Copy or export it again."
        ) from None
    except TooMany as error:
        raise ModelError(f"{error}, which is past trtd's limit. Split the model.") from None


def _model(fd: int, message: Region, node_patterns: frozenset[str]) -> ModelInfo:
    wire = Wire(fd)
    contents = GraphContents(wire, node_patterns)
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    opsets: dict[str, int] = {}
    metadata: dict[str, str] = {}
    graphs: list[Region] = []
    functions: list[Region] = []
    version = 0
    for number, value in wire.fields(message):
        if not isinstance(value, Region):
            version = integer(value) if number == _Model.VERSION else version
            continue
        if number == _Model.GRAPH:
            graphs.append(value)
            inputs += _tensors(wire, value, _Graph.INPUT)
            outputs += _tensors(wire, value, _Graph.OUTPUT)
            # Old exporters list every weight as an input too.
            weights = contents.graph(value)
            inputs = [tensor for tensor in inputs if tensor.name not in weights]
        elif number == _Model.OPSET:
            opset = wire.message(value)
            opsets[wire.text(opset.get(_Opset.DOMAIN))] = integer(opset.get(_Opset.VERSION))
        elif number == _Model.METADATA:
            metadata.update([wire.pair(value)])
        elif number == _Model.FUNCTION:
            functions.append(value)
            contents.function(value)
            bounded("functions", functions)
        bounded("inputs, outputs or metadata keys", inputs, outputs, opsets, metadata, graphs)
    # A file cut between two fields parses, and can build an engine that is not the model's.
    if not outputs or not opsets:
        raise Malformed("it has no opset import" if outputs else "it has no graph with outputs")
    if functions:
        check_inlined_size(Wire(fd), graphs, functions)
    return ModelInfo(
        tuple(inputs),
        tuple(outputs),
        opsets.get("", opsets.get("ai.onnx")),
        metadata,
        contents.external,
        frozenset(contents.operators),
        contents.main_dtype,
        contents.matched,
        contents.broadcast_rank,
        REVISION,
        contents.has_float64 or any(each.dtype == "float64" for each in inputs),
        version,
    )


def _tensors(wire: Wire, graph: Region, number: int) -> list[Tensor]:
    declarations = wire.at_most(MOST_NAMES, "inputs or outputs", graph, number)
    return [_tensor(wire, declaration) for declaration in declarations]


def _tensor(wire: Wire, message: Region) -> Tensor:
    value = wire.message(message)
    tensor_type = wire.message(wire.message(value.get(_Value.TYPE)).get(_TYPE_TENSOR))
    name, dtype = wire.text(value.get(_Value.NAME)), dtype_name(tensor_type.get(_TensorType.DTYPE))
    if not isinstance(shape := tensor_type.get(_TensorType.SHAPE), Region):
        return Tensor(name, dtype, None)
    dims = wire.at_most(MOST_AXES, "axes in a shape", shape, _SHAPE_DIM)
    axes = [_axis(wire, dim) for dim in dims]
    placeholders = tuple(n for n, axis in enumerate(axes) if axis in AXIS_PLACEHOLDERS)
    return Tensor(
        name, dtype, tuple(None if a in AXIS_PLACEHOLDERS else a for a in axes), placeholders
    )


def _axis(wire: Wire, message: Region) -> Axis:
    dim = wire.message(message)
    # Some exporters write -1 for a dynamic axis.
    if isinstance(size := dim.get(_Dim.SIZE), int) and size < 1 << 63:
        return size
    return wire.text(dim.get(_Dim.NAME)) or None
