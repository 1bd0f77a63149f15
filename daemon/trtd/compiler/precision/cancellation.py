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
from trtd.runtime.arrays import Array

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
    return {node for layer in first for node in _cancelling_from(layer, graph, weights)}


def _cancelling_from(first: ir.Node, graph: ir.Graph, weights: Constants) -> list[ir.Node]:
    tables, passed, count = Tables(weights, BF16), [], 0
    tables.start(first)
    # Small first weights scale an amount down, which is no cancelling.
    if (rows := tables.follow(first)) is None or not (given := _sizes(rows)).any():
        return []
    for node in graph:
        if (rows := tables.follow(node)) is None:
            continue
        passed.append(node)
        gains = _sizes(rows)[given > 0] / given[given > 0]
        if node.op_type in _PRODUCTS and gains.min() < _CANCELLED * np.median(gains):
            count = len(passed)
    return passed[:count]


def _sizes(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows.astype(np.float64), axis=1))
