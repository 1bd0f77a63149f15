"""Finds the layers of a plain network that were trained to cancel a huge amount, such as a time.

Their weights must balance to several digits. Generated inputs hold no such amount, so they do not
show what rounding does to that.
"""

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.flow import MOVING, reached
from trtd.compiler.graph.storage import element_count
from trtd.compiler.graph.structure import Constants
from trtd.compiler.precision.halves import BF16
from trtd.compiler.precision.tables import Tables
from trtd.compiler.samples.scales import is_unbounded

_PRODUCTS = ("Gemm", "MatMul")
_MOST_WEIGHTS = 1 << 19  # Of a first layer. A larger one reads no table.
_CANCELLED = 1 / 8  # Of what the usual column gives.


def cancelling_nodes(graph: ir.Graph, weights: Constants) -> set[ir.Node]:
    """From the first layer to the last one that cancels."""
    first = {
        node
        for value in graph.inputs
        if is_unbounded(value, weights)
        for node in reached(value, MOVING)
        if node.op_type in _PRODUCTS and node.inputs[1] in weights
        if element_count(weights[node.inputs[1]]) <= _MOST_WEIGHTS
    }
    tables, passed, found = Tables(weights, BF16), set[ir.Node](), set[ir.Node]()
    for node in graph if first else ():
        if node in first:
            tables.start(node)
        if (rows := tables.follow(node)) is None:
            continue
        passed.add(node)
        if node.op_type in _PRODUCTS:
            sizes = np.linalg.norm(rows.astype(np.float64), axis=1)
            if sizes.min() < _CANCELLED * np.median(sizes):
                found |= passed
    return found
