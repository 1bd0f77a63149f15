"""Makes a graph's thresholds let values through, which made-up inputs seldom do.

A detector finds nothing in noise, so any repair of what follows its threshold would pass. In copies
of both graphs, what is compared with the threshold is replaced by the same spread of scores.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import COMPARING, COUNTING, RESHAPING
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import (
    add_constant,
    constants,
    downstream,
    name_of,
    new_node,
    operands,
    walk,
)
from trtd.compiler.samples.dataset import Case

_SHARE = "trtd.share"  # An input of the copies: how much of the scores is above the threshold.
_FEW, _MANY, _MOST = 0.02, 0.3, 0.9
_ALIKE = 0.9  # The part of each row of an input that is the first row's.
_PASSING_ON = RESHAPING | {"And", "Cast", "Expand", "Not", "Or"}
# Each place times the first, modulo the second, gives scores in no order and with no ties.
_STRIDE, _PLACES = 648_391, 1_048_583


def removed_thresholds(original: ir.Graph, repaired: ir.Graph) -> dict[str, float]:
    """By the name of the scores, if the repair has replaced nodes that select by them."""
    searches, left = ([n for n in walk(g) if n.op_type in COUNTING] for g in (original, repaired))
    if len(left) >= len(searches):
        return {}
    weights, found = constants(original), {}
    selected = downstream(original, lambda node: node.op_type in COUNTING)
    names = {name_of(value) for value in _tensors(repaired)}
    shared = {x for x in _tensors(original) if x.name in names and x not in selected}
    for scores, limit in (pair for node in searches for pair in _compared(node)):
        if (tensor := weights.get(limit)) is None or tensor.size != 1 or scores in weights:
            continue
        while scores not in shared and (view := scores.producer()) and view.op_type in RESHAPING:
            scores = operands(view)[0]
        if scores in shared and tensor.dtype == ir.DataType.FLOAT:
            found[name_of(scores)] = float(array(tensor).item())
    return found


def with_passing_scores(model: ir.Model, thresholds: dict[str, float]) -> ir.Model:
    copy = model.clone()
    graph = copy.graph
    graph.inputs.append(share := ir.val(_SHARE, ir.DataType.FLOAT, []))
    for scores in [each for each in _tensors(graph) if each.name in thresholds]:
        readers = list(scores.uses())
        nodes = _spread(graph, scores, share, thresholds[name_of(scores)])
        if source := scores.producer():
            source.append(nodes)
        else:
            graph[0].prepend(nodes)
        for node, place in readers:
            node.replace_input_with(place, nodes[-1].outputs[0])
    return copy


def passing_cases(like: Case) -> Iterator[Case]:
    """For the copies. In the last one the inputs' rows are alike, so that boxes overlap."""
    alike = {
        name: np.asarray(x + _ALIKE * (x.reshape(-1, x.shape[-1])[0] - x), x.dtype)
        for name, x in like.items()
        if x.dtype.kind == "f" and x.ndim > 1 and x.size
    }
    for case, share in ((like, _FEW), (like, _MOST), (like | alike, _MANY)):
        yield case | {_SHARE: np.array(share, np.float32)}


def _tensors(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def _compared(search: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The pairs of tensors whose order decides what it selects, each both ways round."""
    if search.op_type == "NonMaxSuppression":
        limits = filter(None, search.inputs[4:])
        return [(operands(search)[1], limit) for limit in limits]
    pairs, pending, seen = [], operands(search)[-1:], set()
    while pending:
        if (node := pending.pop().producer()) and node not in seen:
            seen.add(node)
            if node.op_type in COMPARING - {"Equal"}:
                one, other = operands(node)
                pairs += [(one, other), (other, one)]
            elif node.op_type in _PASSING_ON:
                pending += operands(node)
    return pairs


def _spread(graph: ir.Graph, scores: ir.Value, share: ir.Value, threshold: float) -> list[ir.Node]:
    nodes: list[ir.Node] = []

    def emit(operator: str, *inputs: ir.Value | np.generic, **attributes: int) -> ir.Value:
        name = f"{scores.name}/{_SHARE}/{len(nodes)}"
        values = [
            each if isinstance(each, ir.Value) else add_constant(graph, f"{name}/{at}", each)
            for at, each in enumerate(inputs)
        ]
        nodes.append(new_node(operator, values, name, **attributes))
        return nodes[-1].outputs[0]

    places = emit("Range", np.int64(0), emit("Size", scores), np.int64(1))
    order = emit("Mod", emit("Mul", places, np.int64(_STRIDE)), np.int64(_PLACES))
    even = emit("Div", emit("Cast", order, to=ir.DataType.FLOAT), np.float32(_PLACES))
    spread = emit("Add", emit("Sub", share, even), np.float32(threshold))
    emit("Reshape", spread, emit("Shape", scores))
    return nodes
