"""Finds the constants that a graph compares its inputs with, as in `sr == 16000`."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import MEASURING, RESHAPING
from trtd.compiler.graph.storage import array, element_count
from trtd.compiler.graph.structure import (
    Constants,
    constants,
    name_of,
    operands,
    readers,
    reads,
    walk,
)
from trtd.runtime.arrays import Array

_SAME_VALUES = RESHAPING | {"Cast", "Expand", "Gather", "ReduceMax", "ReduceMin", "Slice"}
# With the input on the left, and on the right.
_ORDERINGS = {
    "Greater": (operator.gt, operator.lt),
    "GreaterOrEqual": (operator.ge, operator.le),
    "Less": (operator.lt, operator.gt),
    "LessOrEqual": (operator.le, operator.ge),
}
_MOST_ELEMENTS = 16  # A larger constant is a table, and no setting.


class Compared(NamedTuple):
    input: str
    constant: int | float | bool  # In the input's own type.
    is_ordering: bool  # By `<` or the like, and not by `==`.
    chooses_branch: bool  # The condition of an If depends on the result.


class Test(NamedTuple):
    holds: Callable[[float, float], bool]  # Of the input, and the constant.
    constant: float


def compared_constants(graph: ir.Graph) -> list[Compared]:
    """In bodies too. An input that is used as a condition is compared with zero, or False."""
    known, conditions = constants(graph), _conditions(graph)
    found: list[Compared] = []
    for given in graph.inputs:
        if given.dtype is None or (dtype := given.dtype.numpy()).kind not in "biuf":
            continue
        for node, index in readers(given, _SAME_VALUES):
            chooses = node.op_type == "If" or node.outputs[0] in conditions
            for constant in _constants_of(node, index, known):
                with np.errstate(all="ignore"):
                    own = np.asarray(constant).astype(dtype).item()
                found.append(Compared(name_of(given), own, node.op_type in _ORDERINGS, chooses))
    return list(dict.fromkeys(found))


def tests_of(given: ir.Value, graph: ir.Graph) -> list[Test] | None:
    """All that the graph asks of an input's value. None if it has any other use for it."""
    known, tests, copies = constants(graph), [], [given]
    while copies:
        if (copy := copies.pop()).is_graph_output():
            return None
        for node, index in copy.uses():
            if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL:
                tests.append(Test(operator.eq, 0))
            elif node.op_type in _SAME_VALUES and index == 0:
                copies.append(node.outputs[0])
            elif found := _constants_of(node, index, known):
                holds = _ORDERINGS[node.op_type][index] if node.op_type in _ORDERINGS else None
                tests += (Test(holds or operator.eq, constant) for constant in found)
            elif node.op_type not in MEASURING:
                return None
    return tests


def marked_inputs(graph: ir.Graph) -> set[str]:
    """Those in which the graph searches for a token, such as the one that stands for an image."""
    return {name_of(given) for given, _, _ in _searches(graph)}


def end_tokens(graph: ir.Graph) -> dict[str, int]:
    """By input, the id at whose places the graph takes as many rows from each sample.

    BART's classifier does, with `hidden[ids == eos].view(batch, -1, width)`.
    """
    return {
        name_of(given): token
        for given, token, search in _searches(graph)
        for gather, _ in readers(search.outputs[0], ["Transpose"])
        if gather.op_type == "GatherND"
        if any(each.op_type == "Reshape" for each in gather.outputs[0].consumers())
    }


def _searches(graph: ir.Graph) -> Iterator[tuple[ir.Value, int, ir.Node]]:
    """Each NonZero of the places where an input of integers has one value."""
    for given in (each for each in graph.inputs if each.dtype and each.dtype.is_integer()):
        for node, index in readers(given, _SAME_VALUES):
            found = readers(node.outputs[0], _SAME_VALUES) if node.op_type == "Equal" else ()
            for search in (each for each, _ in found if each.op_type == "NonZero"):
                tokens = _constants_of(node, index, constants(graph))
                yield from ((given, int(token), search) for token in tokens)


def _constants_of(node: ir.Node, index: int, known: Constants) -> list[float]:
    if node.op_type in ("And", "If", "Not", "Or", "Where", "Xor"):
        return [0] if index == 0 or node.op_type != "Where" else []
    if node.op_type != "Equal" and node.op_type not in _ORDERINGS:
        return []
    return list(np.unique(_numbers_in(node.inputs[1 - index], known)).tolist())


def _numbers_in(value: ir.Value | None, known: Constants) -> Array:
    """The finite ones of a small constant, or of the one that it is taken from."""
    if value in known:
        is_small = element_count(known[value]) <= _MOST_ELEMENTS
        numbers = array(known[value]) if is_small else np.zeros(0)
        return numbers[np.isfinite(numbers)]
    maker = value.producer() if value else None
    if maker and maker.op_type == "Constant":  # One that is not spelled as a tensor.
        return np.ravel([each.value for each in maker.attributes.values()])
    if not maker or maker.op_type not in _SAME_VALUES:
        return np.zeros(0)
    numbers = _numbers_in(maker.inputs[0], known)
    if maker.op_type == "Cast":
        return numbers.astype(ir.DataType(maker.attributes["to"].as_int()).numpy())
    return numbers


def _conditions(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose values decide which branch of an If runs."""
    found: set[ir.Value] = set()
    for node in reversed(list(walk(graph))):
        if node.op_type == "If":
            found.update(operands(node))
        if node.op_type not in MEASURING and not found.isdisjoint(node.outputs):
            found.update(reads(node))
    return found
