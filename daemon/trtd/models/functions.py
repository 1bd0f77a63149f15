"""Measures what a model's functions inline to, without inlining them.

Every reader of the graph inlines them, and thirty that each call the next twice make 2^30 nodes.
"""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, IntEnum, auto

from trtd.base.errors import ModelError
from trtd.models.wire import Region, Wire

# Beyond what the file itself holds.
MOST_INLINED_NODES = 100_000
# Checking a node takes 1 ms and 40 KB, so a small file gets fewer: the first figure, the second
# for each node and weight that it holds, and one for each so many of its bytes.
_FREE_NODES, _NODES_EACH, _BYTES_A_NODE = 5_000, 50, 1_000
MOST_INLINED_BYTES = 256 << 20
DEEPEST_CALLS = 64  # Subgraphs count too.


# Field numbers, from onnx.proto.
class _Function(IntEnum):
    NAME, NODE, DOMAIN, DEFAULT, OVERLOAD = 1, 7, 10, 11, 13


class _Node(IntEnum):
    OPERATOR, ATTRIBUTE, DOMAIN, OVERLOAD = 4, 5, 7, 8


class _Attribute(IntEnum):
    NAME, GRAPH, GRAPHS, REFERENCE = 1, 6, 11, 21


_GRAPH_NODE, _GRAPH_WEIGHT = 1, 5


class _Unit(Enum):
    NODES, BYTES = auto(), auto()


# Text is the name of an attribute of the function around it, and counts the copies of that.
_Size = Counter[_Unit | str]
_Id = tuple[str, str, str]  # Name, domain and overload.


def check_inlined_size(wire: Wire, graphs: list[Region], functions: list[Region]) -> None:
    sizes = _Sizes(wire, functions)
    size = _total(sizes.of_nodes(graph, _GRAPH_NODE, 0) for graph in graphs)
    stored = sum(map(_length, (*graphs, *functions)))
    held = sizes.nodes_read + sum(1 for graph in graphs for _ in wire.parts(graph, _GRAPH_WEIGHT))
    most = min(MOST_INLINED_NODES, _FREE_NODES + _NODES_EACH * held + stored // _BYTES_A_NODE)
    if size[_Unit.NODES] > sizes.nodes_read + most:
        excess = f"{most:,} nodes"
    elif size[_Unit.BYTES] > stored + MOST_INLINED_BYTES:
        excess = f"{MOST_INLINED_BYTES >> 20} MiB"
    else:
        return
    raise ModelError(
        f"inlining its functions would add more than {excess}, which is past trtd's limit for "
        "a file of its size. Split the model, or export its repeated calls as a Loop."
    )


class _Sizes:
    def __init__(self, wire: Wire, functions: list[Region]) -> None:
        self.nodes_read = 0
        self._wire = wire
        self._definitions: dict[_Id, list[Region]] = {}
        for each in functions:
            id = self._id(each, _Function.NAME, _Function.DOMAIN, _Function.OVERLOAD)
            self._definitions.setdefault(id, []).append(each)
        self._by_name = {id[0]: id for id in self._definitions}
        self._measured: dict[_Id, tuple[_Size, dict[str, _Size]]] = {}
        self._open: set[_Id] = set()

    def of_nodes(self, message: Region, number: int, depth: int) -> _Size:
        if depth > DEEPEST_CALLS:
            raise ModelError(f"its functions nest deeper than {DEEPEST_CALLS}. Flatten them.")
        return _total(self._of_node(node, depth) for node in self._wire.parts(message, number))

    def _of_node(self, node: Region, depth: int) -> _Size:
        self.nodes_read += 1
        attributes = list(self._wire.parts(node, _Node.ATTRIBUTE))
        given = self._of_attributes(attributes, depth)
        size = _Size({_Unit.NODES: 1, _Unit.BYTES: _length(node) - sum(map(_length, attributes))})
        if not (callee := self._callee(node)):
            return _total([size, *given.values()])
        body, defaults = self._of_function(callee, depth + 1)
        for key, copies in body.items():
            copied = given.get(key, defaults.get(key, {})) if isinstance(key, str) else {key: 1}
            size.update({each: copies * count for each, count in copied.items()})
        return size

    def _callee(self, node: Region) -> _Id | None:
        id = self._id(node, _Node.OPERATOR, _Node.DOMAIN, _Node.OVERLOAD)
        if id in self._open:
            raise ModelError(
                f'its function "{id[0]}" calls itself, which ONNX does not allow. '
                "Export it with a Loop."
            )
        if id in self._definitions:
            return id
        # TensorRT goes by the name alone. Inside such a function, the name is an operator's.
        alike = self._by_name.get(id[0])
        return None if alike in self._open else alike

    def _of_function(self, id: _Id, depth: int) -> tuple[_Size, dict[str, _Size]]:
        """Its body, and the defaults of its attributes."""
        if id not in self._measured:
            self._open.add(id)
            messages = self._definitions[id]
            body = _total(self.of_nodes(each, _Function.NODE, depth) for each in messages)
            defaults = (a for each in messages for a in self._wire.parts(each, _Function.DEFAULT))
            self._measured[id] = body, self._of_attributes(defaults, depth)
            self._open.remove(id)
        return self._measured[id]

    def _of_attributes(self, attributes: Iterable[Region], depth: int) -> dict[str, _Size]:
        sizes: dict[str, _Size] = {}
        for attribute in attributes:
            name, size = "", _Size({_Unit.BYTES: _length(attribute)})
            for number, value in self._wire.fields(attribute):
                if number == _Attribute.NAME:
                    name = self._wire.text(value)
                elif number == _Attribute.REFERENCE:
                    size[self._wire.text(value)] += 1
                elif number in (_Attribute.GRAPH, _Attribute.GRAPHS) and isinstance(value, Region):
                    size.update(self.of_nodes(value, _GRAPH_NODE, depth + 1))
                    size[_Unit.BYTES] -= sum(map(_length, self._wire.parts(value, _GRAPH_NODE)))
            sizes.setdefault(name, _Size()).update(size)
        return sizes

    def _id(self, message: Region, *numbers: int) -> _Id:
        fields = self._wire.message(message)
        name, domain, overload = (self._wire.text(fields.get(number)) for number in numbers)
        return name, domain, overload


def _total(sizes: Iterable[_Size]) -> _Size:
    total = _Size()
    for size in sizes:
        total.update(size)
    return total


def _length(region: Region) -> int:
    return region.end - region.start
