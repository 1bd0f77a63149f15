"""Follows a tensor's values through the nodes that pass them on."""

from collections.abc import Container

import onnx_ir as ir

from trtd.compiler.graph.operators import HEAVY, MEASURING, RESHAPING

# These give only values that they are given.
MOVING = RESHAPING | frozenset(
    {"Cast", "CastLike", "Concat", "DepthToSpace", "Dropout", "Expand", "Gather", "GatherElements"}
    | {"GatherND", "Pad", "Slice", "SpaceToDepth", "Split", "Tile", "Where"}
)
SCALING = frozenset({"Add", "Div", "Mul", "Neg", "Sub"})
# Each value of the result is a weighted sum of many.
LAYERS = HEAVY - {"DequantizeLinear", "GridSample", "QuantizeLinear", "RoiAlign"}

# The other inputs of these are places, sizes or settings.
_FIRST_ONLY = (MOVING - {"Concat", "Where"}) | frozenset(
    {"Compress", "CumSum", "GridSample", "Resize", "RoiAlign", "TopK", "Trilu", "Upsample"}
)


def sources(node: ir.Node) -> list[ir.Value]:
    """The inputs that the values of a node's result are made of."""
    operator, inputs = node.op_type, node.inputs
    if operator in MEASURING or (operator.endswith(("Like", "OfShape")) and operator != "CastLike"):
        inputs = ()
    elif operator in _FIRST_ONLY or operator.startswith("Reduce"):
        inputs = inputs[:1]
    elif operator.startswith("Scatter"):
        inputs = inputs[::2]
    elif operator in ("OneHot", "Where"):
        inputs = inputs[-1 if operator == "OneHot" else 1 :]
    return [value for value in inputs if value is not None]


def reached(
    value: ir.Value, through: Container[str], ends: Container[ir.Value] = ()
) -> list[ir.Node]:
    """The nodes that take its values, or what these operators make of them, but for `ends`."""
    found: dict[ir.Node, None] = {}
    values = [value]
    while values:
        for node, _ in (value := values.pop()).uses():
            if node not in found and value in sources(node):
                found[node] = None
                if node.op_type in through:
                    values += [each for each in node.outputs if each not in ends]
    return list(found)
