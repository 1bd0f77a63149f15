"""Makes up values that are valid for a graph, and reach as far into its tables as real ones."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto

from trtd.compiler.graph.inputs import Input
from trtd.compiler.graph.seeding import length_of, readers_of, table_rows
from trtd.compiler.graph.traversal import constants
from trtd.compiler.shapes.positions import INDEXING
from trtd.runtime.arrays import Array

Shapes = Mapping[str, tuple[int, ...]]

_POSITIONS = re.compile(r"(^|[_./])(position_ids?|cache_position)($|[:.])")
# These may as well be distances, or places that the caller picks.
_MAYBE_POSITIONS = re.compile(r"position|^pos(_ids)?$")
_LEAST_POSITIONS = 64  # A smaller table is more likely one of tags.
_PLACES = re.compile(r"ind|idx|pos")


class Feeder:
    def __init__(self, graph: GraphProto, inputs: Sequence[Input]) -> None:
        self.guesses_positions = True  # A guess may narrow a choice, but not fail what is written.
        self._inputs = inputs
        integers = [each.name for each in inputs if each.dtype.kind != "f"]
        self.tables = {name: table_rows(graph, name) for name in integers}
        weights = constants(graph)
        self._counted, self._indices = set[str](), set[str]()
        for name in integers:
            for node, operand in readers_of(graph, name):
                if node.op_type == "CumSum" and operand == 0:
                    self._counted.add(name)
                elif node.op_type in INDEXING and operand == 1 and node.input[0] not in weights:
                    self._indices.add(name)

    def made_up(self, wanted: Input, shapes: Shapes) -> Array:
        name, shape, dtype = wanted.name.lower(), shapes[wanted.name], wanted.dtype
        is_mask = "mask" in name and not _PLACES.search(name.partition("mask")[2])
        if dtype.kind == "f" and not is_mask:
            return np.random.default_rng(0).random(shape, np.float32).astype(dtype)
        if is_mask or dtype.kind == "b" or wanted.name in self._counted:
            return np.ones(shape, dtype)
        if shape and self._holds_positions(wanted):
            masks = (s[-1] for n, s in shapes.items() if s and "mask" in n and "encoder" not in n)
            end = max([shape[-1], *masks])
            return np.broadcast_to(np.arange(end - shape[-1], end, dtype=dtype), shape).copy()
        if wanted.name in self._indices:  # Only the first row is sure to be there.
            return np.zeros(shape, dtype)
        rows, length = self.tables[wanted.name], length_of(wanted.name, self._inputs, shapes)
        if length is not None and not rows:
            return np.full(shape, length).astype(dtype)
        # Not a padding token, which would take no position.
        return np.full(shape, min((rows or 0) // 2, 100), dtype)

    def _holds_positions(self, wanted: Input) -> bool:
        name, dims = wanted.name.lower(), wanted.dims or ()
        is_likely = (
            _MAYBE_POSITIONS.search(name)
            and len(dims) > 1
            and (self.tables[wanted.name] or 0) >= _LEAST_POSITIONS
        )
        return bool(_POSITIONS.search(name) or (is_likely and self.guesses_positions))
