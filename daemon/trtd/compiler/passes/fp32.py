"""Leaves the graph as it is. It runs only so that `io_precision` has a graph to change."""

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.passes.base import GraphPass


class Pass(GraphPass):
    def call(self, model: OnnxModel) -> None:
        pass
