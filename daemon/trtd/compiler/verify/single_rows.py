"""Whether it matters that a Squeeze with no axes drops the rows when the data selects only one.

A repair keeps that axis, as in `mask.nonzero().squeeze()`, so a later node may work along another.
Made-up inputs seldom select exactly one row, so copies of the original are made to.
"""

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.normalisation import raise_opset
from trtd.compiler.graph.operators import COUNTING
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.structure import (
    downstream,
    forget_types,
    name_of,
    new_constant,
    new_node,
    operands,
    walk,
)
from trtd.compiler.samples.dataset import Case
from trtd.runtime.arrays import Array

_AXES_AS_INPUT = 13  # From this opset.


def harmful_squeeze(original: ir.Model, case: Case) -> ir.Node | None:
    """The first such Squeeze, if keeping their axes changes any output."""
    if not (squeezes := _squeezes(original.graph)):
        return None
    raise_opset(dropping := original.clone(), _AXES_AS_INPUT)
    keeping = dropping.clone()
    for node in _squeezes(keeping.graph):
        if (shape := operands(node)[0].shape) is None:
            return squeezes[0]
        _set_axes(node, [axis for axis, size in enumerate(shape) if size == 1])
    try:
        expected = _with_one_row(dropping, case)
    except CannotRunGraph:  # Then it never gives an answer for one row.
        return None
    try:
        actual = _with_one_row(keeping, case)
    except CannotRunGraph:
        return squeezes[0]
    return None if all(map(_are_alike, expected, actual)) else squeezes[0]


def _squeezes(graph: ir.Graph) -> list[ir.Node]:
    nodes = (node for node in walk(graph) if node.op_type == "Squeeze")
    found = [node for node in nodes if len(operands(node)) == 1 and "axes" not in node.attributes]
    selected = downstream(graph, lambda node: node.op_type in COUNTING) if found else ()
    return [node for node in found if node.outputs[0] in selected]


def _set_axes(squeeze: ir.Node, axes: list[int]) -> None:
    squeeze.resize_inputs(1)
    if not axes:
        squeeze.op_type = "Identity"
    else:
        given = new_constant(f"{name_of(squeeze.outputs[0])}.axes", np.array(axes))
        squeeze.prepend(given)
        squeeze.resize_inputs(2)
        squeeze.replace_input_with(1, given.outputs[0])


def _with_one_row(model: ir.Model, case: Case) -> list[Array]:
    """Mutates the model. A mask keeps its last place, and NonMaxSuppression its best box."""
    for node in [each for each in walk(model.graph) if each.op_type in COUNTING - {"Unique"}]:
        name = f"{name_of(node.outputs[0])}.one"
        if node.op_type == "NonMaxSuppression":
            position, added = 2, [new_constant(name, np.array([1]))]
            node.resize_inputs(3)
        else:
            position, added = len(node.inputs) - 1, _last_place(operands(node)[-1], name)
        node.prepend(added)
        node.replace_input_with(position, added[-1].outputs[0])
    forget_types(model.graph)
    return list(Session(model).run(case).values())


def _last_place(mask: ir.Value, name: str) -> list[ir.Node]:
    zero, one = (new_constant(f"{name}.{n}", np.array(n)) for n in (0, 1))
    size, shape = (new_node(kind, [mask], f"{name}.{kind}") for kind in ("Size", "Shape"))
    places = new_node("Range", [*zero.outputs, *size.outputs, *one.outputs], f"{name}.places")
    last = new_node("Sub", [*size.outputs, *one.outputs], f"{name}.last")
    flags = new_node("Equal", [*places.outputs, *last.outputs], f"{name}.flags")
    result = new_node("Reshape", [*flags.outputs, *shape.outputs], name)
    return [zero, one, size, shape, places, last, flags, result]


def _are_alike(expected: Array, actual: Array) -> bool:
    one, other = (np.squeeze(each).astype(np.float64) for each in (expected, actual))
    noise = 1e-4 * np.abs(one[np.isfinite(one)]).max(initial=0)
    return one.shape == other.shape and np.allclose(other, one, 0, noise, equal_nan=True)
