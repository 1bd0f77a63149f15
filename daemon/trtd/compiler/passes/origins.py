"""Traces a tensor back through copies and scalings, and tells when two hold the same values."""

import math

from onnx import NodeProto, TensorProto

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import HEAVY, MEASURING
from trtd.compiler.graph.traversal import bodies, constants, element_types, walk

# They give the values that they are given, or their sizes.
SAME_SIZES = frozenset(
    {"Abs", "Cast", "Expand", "Flatten", "Identity", "Neg", "Reshape", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze"}
)
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_MOST_COMPARED = 16  # Elements of a constant. Larger ones are told apart by name.


class Origins:
    def __init__(self, model: OnnxModel) -> None:
        self.constants = constants(model.graph)
        self.makers: dict[str, NodeProto] = {}
        # What does not grow with the activations: constants, sizes, counts and masks.
        self.settings = {name for name, t in element_types(model.graph).items() if t not in _FLOATS}
        self.settings |= {each.name for each in model.graph.input if "mask" in each.name.lower()}
        self.settings |= self.constants.keys()
        self._first: dict[str, str] = {}  # Of the tensors that are computed in the same way.
        seen: dict[object, str] = {}
        for name, tensor in self.constants.items():
            if math.prod(tensor.dims) <= _MOST_COMPARED:
                content = tensor.data_type, tuple(tensor.dims), model.array(tensor).tobytes()
                self._first[name] = seen.setdefault(content, name)
        for node in walk(model.graph.node):
            self.makers |= dict.fromkeys(node.output, node)
            if node.input and not bodies(node):
                self._visit(node, seen)

    def _visit(self, node: NodeProto, seen: dict[object, str]) -> None:
        is_layer = node.op_type in HEAVY or (
            node.op_type == "Gather" and node.input[0] in self.constants
        )
        is_setting = not is_layer and self.settings.issuperset(filter(None, node.input))
        if is_setting or node.op_type in MEASURING:
            self.settings.update(node.output)
        attributes = tuple(each.SerializeToString() for each in node.attribute)
        operands = tuple(self._first.get(name, name) for name in node.input)
        for index, name in enumerate(node.output):
            first = seen.setdefault((node.op_type, attributes, operands, index), name)
            self._first.setdefault(name, first)

    def copies(self, name: str) -> list[str]:
        """The tensor, and those that it is a reshaped copy of, the first one last."""
        names = [name]
        while (node := self.makers.get(names[-1])) and node.op_type in SAME_SIZES:
            names.append(node.input[0])
        return names

    def multiples(self, name: str) -> list[str]:
        """Like `copies`, and also through a product with a setting, such as 1/n or a mask."""
        names = self.copies(name)
        while (node := self.makers.get(names[-1])) and node.op_type in ("Div", "Mul"):
            scaled = [each for each in node.input if each not in self.settings]
            if len(scaled) != 1 or (node.op_type == "Div" and scaled[0] != node.input[0]):
                break
            names += self.copies(scaled[0])
        return names

    def of(self, name: str) -> str:
        """One name for all the multiples of a tensor, even if it is computed twice."""
        origin = self.multiples(name)[-1]
        return self._first.get(origin, origin)
