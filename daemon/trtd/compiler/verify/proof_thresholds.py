"""Makes a graph select none, a few or many of its rows, which made-up inputs seldom do.

A detector finds nothing in noise, so any repair of what follows its threshold would pass. In copies
of both graphs, what is compared with a threshold is replaced by the same spread of scores, and any
other mask by the same flags.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.normalisation import raise_opset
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

# Inputs of the copies. What passes is a share of the places, and a number more.
_SHARE, _MORE = "trtd.share", "trtd.more"
_FEW, _MANY, _MOST = 0.02, 0.3, 0.9
_COUNTS = (0, 1, 2, 4)  # A graph may guard against none, or take its rows in pairs.
_ALIKE = 0.9  # The part of each row of an input that is the first row's.
_SAME_FLAGS = RESHAPING | {"Cast", "Expand"}
_PASSING_ON = _SAME_FLAGS | {"And", "Not", "Or"}
# Each place times the first, modulo the second, gives scores in no order and with no ties.
_STRIDE, _PLACES = 648_391, 1_048_583
_HAS_RANGE = 11  # The first such opset.
_HALF = np.float32(0.5)

Thresholds = dict[str, float | None]  # By the name of the scores. A mask has none.


def removed_thresholds(original: ir.Graph, repaired: ir.Graph) -> Thresholds:
    """Of the tensors by which the nodes that the repair has replaced select."""
    searches, left = ([n for n in walk(g) if n.op_type in COUNTING] for g in (original, repaired))
    if len(left) >= len(searches):
        return {}
    weights, found = constants(original), Thresholds()
    selected = downstream(original, lambda node: node.op_type in COUNTING)
    names = {name_of(value) for value in _tensors(repaired)}
    shared = {x for x in _tensors(original) if x.name in names and x not in selected}
    for search in searches:
        own = Thresholds()
        for scores, limit in _compared(search):
            if (tensor := weights.get(limit)) is None or tensor.size != 1 or scores in weights:
                continue
            while (
                scores not in shared and (view := scores.producer()) and view.op_type in RESHAPING
            ):
                scores = operands(view)[0]
            if scores in shared and tensor.dtype == ir.DataType.FLOAT:
                own[name_of(scores)] = float(array(tensor).item())
        if not own and (mask := _mask_of(search)) in shared and mask not in weights:
            own[name_of(mask)] = None
        found |= own
    return found


def with_passing_scores(model: ir.Model, thresholds: Thresholds) -> ir.Model:
    raise_opset(copy := model.clone(), _HAS_RANGE)
    graph = copy.graph
    graph.inputs.extend(ir.val(name, ir.DataType.FLOAT, []) for name in (_SHARE, _MORE))
    for scores in [each for each in _tensors(graph) if each.name in thresholds]:
        readers = list(scores.uses())
        nodes = _spread(graph, scores, thresholds[name_of(scores)])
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
    # A graph may put the rows of one input at the places that another marks.
    rows = (
        x.size // x.shape[-1]
        for x in like.values()
        if x.dtype.kind == "f" and x.ndim > 1 and x.size
    )
    counts = {*_COUNTS, *(rows if len(like) > 1 else ())}
    wanted = [(like, 0.0, count) for count in sorted(counts)]
    for case, share, more in (*wanted, (like, _FEW, 0), (like, _MOST, 0), (like | alike, _MANY, 0)):
        yield case | {_SHARE: np.array(share, np.float32), _MORE: np.array(more, np.float32)}


def _tensors(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def _mask_of(search: ir.Node) -> ir.Value | None:
    """As it is first made, since exporters expand and cast it anew for each use."""
    forms = operands(search)[-1:] if search.op_type in ("Compress", "NonZero") else []
    while forms and (view := forms[-1].producer()) and view.op_type in _SAME_FLAGS:
        forms.append(operands(view)[0])
    return next((each for each in reversed(forms) if each.dtype == ir.DataType.BOOL), None)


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


def _spread(graph: ir.Graph, scores: ir.Value, threshold: float | None) -> list[ir.Node]:
    nodes: list[ir.Node] = []

    def emit(operator: str, *inputs: ir.Value | np.generic, **attributes: int) -> ir.Value:
        name = f"{scores.name}/{_SHARE}/{len(nodes)}"
        values = [
            each if isinstance(each, ir.Value) else add_constant(graph, f"{name}/{at}", each)
            for at, each in enumerate(inputs)
        ]
        nodes.append(new_node(operator, values, name, **attributes))
        return nodes[-1].outputs[0]

    (share, more), size = graph.inputs[-2:], emit("Size", scores)
    places = emit("Range", np.int64(0), size, np.int64(1))
    keys = emit("Mod", emit("Mul", places, np.int64(_STRIDE)), np.int64(_PLACES))
    emit("TopK", keys, emit("Shape", keys))
    nodes[-1].resize_outputs(2)
    (order := nodes[-1].outputs[1]).name = f"{scores.name}/{_SHARE}/order"
    rank, count = (emit("Cast", each, to=ir.DataType.FLOAT) for each in (order, size))
    margin = emit("Add", share, emit("Div", emit("Sub", more, emit("Add", rank, _HALF)), count))
    is_mask = threshold is None
    spread = emit("Greater" if is_mask else "Add", margin, np.float32(threshold or 0))
    emit("Reshape", spread, emit("Shape", scores))
    return nodes
