"""Loads a model in the form that cutting assumes.

Beyond the normal form: every node has a name of its own and leads to an output, and each recorded
shape follows from the model's inputs.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from onnx import GraphProto

from trtd.compiler.graph.folding import fold_added_zeros, fold_constant_sizes
from trtd.compiler.graph.index import GraphIndex
from trtd.compiler.graph.inferring import with_proved_shapes
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.traversal import set_nodes, walk
from trtd.runtime.failures import Refused


def prepare(path: Path, cpu_nodes: Sequence[str]) -> OnnxModel:
    model = OnnxModel.load(path, cpu_nodes)
    _check_whole(model.graph)
    _name_nodes(model.graph)
    fold_added_zeros(model)
    fold_constant_sizes(model)
    graph_index = GraphIndex.of(model.graph)
    set_nodes(
        model.graph,
        [graph_index.nodes[at] for at in sorted(graph_index.upstream(graph_index.outputs))],
    )
    return OnnxModel(with_proved_shapes(model.proto), model.folder)


def _check_whole(graph: GraphProto) -> None:
    if not graph.output:
        raise Refused("the model has no outputs. Export or copy it again.")
    graph_index = GraphIndex.of(graph)
    known = {"", *graph_index.inputs, *graph_index.weights, *graph_index.makers}
    for name in (*graph_index.outputs, *(name for node in graph.node for name in node.input)):
        if name not in known:
            raise Refused(f'nothing in the graph makes tensor "{name}". Export it again.')


def _name_nodes(graph: GraphProto) -> None:
    """The parser blames nodes by name. A number would change with edits to other pieces."""
    uses = Counter(node.name for node in walk(graph.node))
    for node in walk(graph.node):
        if not node.name or uses[node.name] > 1:
            node.name = f"{node.name or node.op_type}:{next(filter(None, node.output), '')}"
