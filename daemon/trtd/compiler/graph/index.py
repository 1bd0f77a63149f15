"""Which node makes each tensor, and what each one needs. Nodes are known by their position."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto

from trtd.compiler.graph.traversal import reads


@dataclass(frozen=True)
class GraphIndex:
    nodes: tuple[NodeProto, ...]  # in running order
    needs: tuple[tuple[str, ...], ...]  # with what a node's bodies read from outside them
    makers: dict[str, int]
    weights: dict[str, TensorProto]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, graph: GraphProto) -> "GraphIndex":
        """The graph must be in normal form, where no body reuses an outer name."""
        makers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
        weights = {tensor.name: tensor for tensor in graph.initializer}
        weights |= {sparse.values.name: sparse.values for sparse in graph.sparse_initializer}
        inputs = tuple(value.name for value in graph.input)
        outer = {*makers, *weights, *inputs}
        needs = tuple(
            tuple(name for name in dict.fromkeys(reads(node)) if name in outer)
            for node in graph.node
        )
        outputs = tuple(dict.fromkeys(value.name for value in graph.output))
        return cls(tuple(graph.node), needs, makers, weights, inputs, outputs)

    def upstream(self, tensors: Iterable[str], within: Container[int] | None = None) -> set[int]:
        """The nodes that compute these tensors, going back no further than `within` reaches."""
        found: set[int] = set()
        pending = list(tensors)
        while pending:
            at = self.makers.get(pending.pop())
            if at is not None and at not in found and (within is None or at in within):
                found.add(at)
                pending += self.needs[at]
        return found

    def needed_by(self, nodes: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(name for at in sorted(nodes) for name in self.needs[at]))

    def made_by(self, nodes: Iterable[int]) -> list[str]:
        return [name for at in sorted(nodes) for name in self.nodes[at].output if name]
