"""Lists an ONNX file's nodes and weights, wherever they are nested."""

from enum import IntEnum

from trtd.base.errors import ModelError
from trtd.base.patterns import matches
from trtd.models.wire import Malformed, Region, Wire, bounded, integer

DEEPEST_NESTING = 32

# In the order of TensorProto.DataType.
_DTYPES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
)


# Field numbers, from onnx.proto.
class _Graph(IntEnum):
    NODE, INITIALIZER, SPARSE_INITIALIZER = 1, 5, 15


class _Function(IntEnum):
    NODE, ATTRIBUTE = 7, 11


class _Node(IntEnum):
    OUTPUT, NAME, OPERATOR, ATTRIBUTE = 2, 3, 4, 5


class _Tensor(IntEnum):
    DIMS, DTYPE, NAME, EXTERNAL_DATA, LOCATION = 1, 2, 8, 13, 14


_ELEMENTWISE = frozenset(
    {"Abs", "Add", "Cast", "Clip", "Div", "Exp", "Identity", "Log", "Max", "Min", "Mul", "Neg"}
    | {"Pow", "Relu", "Sigmoid", "Softmax", "Sqrt", "Sub", "Tanh"}
)
_ATTRIBUTE_TENSORS, _ATTRIBUTE_GRAPHS, _ATTRIBUTE_SPARSE = (5, 10), (6, 11), (22, 23)
_ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER = 1, 3
_NAMING_A_TYPE = ("to", "dtype", "output_datatype")
_FLOAT64 = _DTYPES.index("float64")


class GraphContents:
    """Each method takes in one message of its kind, and adds to what has been found."""

    def __init__(self, wire: Wire, node_patterns: frozenset[str]) -> None:
        self.wire = wire
        self.matched = dict.fromkeys(sorted(node_patterns), False)
        self.external: dict[str, int] = {}
        self.operators: set[str] = set()
        self.weight_bytes: dict[str, int] = {}
        self._weight_rank = 0
        self._makes_float64 = False

    @property
    def main_dtype(self) -> str | None:
        return max(self.weight_bytes, key=self.weight_bytes.__getitem__, default=None)

    @property
    def has_float64(self) -> bool:
        return self._makes_float64 or "float64" in self.weight_bytes

    @property
    def broadcast_rank(self) -> int | None:
        """If every node is elementwise, how many of an input's last axes the weights reach."""
        return self._weight_rank if self.operators <= _ELEMENTWISE else None

    def graph(self, message: Region, depth: int = 0) -> set[str]:
        """Walk a graph, and return the names of its weights."""
        if depth > DEEPEST_NESTING:
            raise ModelError(f"its subgraphs nest deeper than {DEEPEST_NESTING}. Flatten them.")
        weights = set()
        for number, value in self.wire.fields(message):
            if not isinstance(value, Region):
                continue
            if number == _Graph.NODE:
                self.node(value, depth)
            elif number == _Graph.INITIALIZER:
                weights.add(self.tensor(value))
            elif number == _Graph.SPARSE_INITIALIZER:
                weights.update(self.sparse_tensor(value))
        return weights

    def function(self, message: Region) -> None:
        for node in self.wire.parts(message, _Function.NODE):
            self.node(node, depth=1)
        for attribute in self.wire.parts(message, _Function.ATTRIBUTE):
            self.attribute(attribute, depth=1)

    def node(self, message: Region, depth: int) -> None:
        for number, value in self.wire.fields(message):
            if number == _Node.ATTRIBUTE and isinstance(value, Region):
                self.attribute(value, depth)
            if number == _Node.OPERATOR:
                self.operators.add(self.wire.text(value))
                bounded("kinds of operator", self.operators)
            if self.matched and number in (_Node.NAME, _Node.OPERATOR, _Node.OUTPUT):
                name = self.wire.text(value)
                self.matched.update({p: True for p in self.matched if matches(name, p)})

    def attribute(self, message: Region, depth: int) -> None:
        for number, value in self.wire.fields(message):
            if number == _ATTRIBUTE_INTEGER and value == _FLOAT64:
                name = self.wire.text(self.wire.message(message).get(_ATTRIBUTE_NAME))
                self._makes_float64 |= name in _NAMING_A_TYPE
            if not isinstance(value, Region):
                continue
            if number in _ATTRIBUTE_TENSORS:
                self.tensor(value)
            elif number in _ATTRIBUTE_GRAPHS:
                self.graph(value, depth + 1)
            elif number in _ATTRIBUTE_SPARSE:
                self.sparse_tensor(value)

    def sparse_tensor(self, message: Region) -> list[str]:
        return [self.tensor(part) for n in (1, 2) for part in self.wire.parts(message, n)]

    def tensor(self, message: Region) -> str:
        fields, size = self.wire.message(message), message.end - message.start
        if self.broadcast_rank is not None:
            dims = (value for number, value in self.wire.fields(message) if number == _Tensor.DIMS)
            # Packed, they take at least a byte each.
            rank = sum(dim.end - dim.start if isinstance(dim, Region) else 1 for dim in dims)
            self._weight_rank = max(self._weight_rank, rank)
        if integer(fields.get(_Tensor.LOCATION)):
            pairs = self.wire.at_most(16, "external data keys", message, _Tensor.EXTERNAL_DATA)
            where = dict(map(self.wire.pair, pairs))
            offset, size = (_count(where.get(key, "0")) for key in ("offset", "length"))
            location = where.get("location", "")
            self.external[location] = max(self.external.get(location, 0), offset + size)
            bounded("external files", self.external)
        dtype = dtype_name(fields.get(_Tensor.DTYPE))
        if "float" in dtype:
            self.weight_bytes[dtype] = self.weight_bytes.get(dtype, 0) + size
        return self.wire.text(fields.get(_Tensor.NAME))


def dtype_name(value: int | Region | None) -> str:
    number = integer(value)
    return _DTYPES[number] if number < len(_DTYPES) else f"type {number}"


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise Malformed(f'"{text[:40]}" is not an offset or length of external data')
    return int(text)
