"""Tells from a graph what each of its outputs is for."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import reduce

import numpy as np
import onnx_ir as ir
from msgspec import structs

from trtd.compiler.graph.operators import COUNTING, RANDOM, RANKING, RESHAPING
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import (
    constants,
    downstream,
    element_type,
    name_of,
    operand,
    walk,
)
from trtd.compiler.verify.measures import MANY_CLASSES, Purpose
from trtd.runtime.arrays import Array

_SCORES = re.compile(r"logit|score|prob|class|softmax", re.I)
_BOXES = re.compile(r"box|(^|[^a-z])(dets?|detections?|rois?)([^a-z]|$)", re.I)
_EMBEDDING = re.compile(r"embed|hidden|pool|feat|vector", re.I)

# These keep each value in its place, in row order.
_IN_ORDER = (RESHAPING - {"Transpose"}) | {"Cast"}
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ARITHMETIC: dict[str, np.ufunc] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_ARITHMETIC |= {"Div": np.floor_divide, "Mod": np.mod}
_NORMS = ("BatchNormalization", "LayerNormalization", "LpNormalization", "RMSNormalization")
_LEAST_VOCABULARY = 1000
_LEAST_EMBEDDING = 32
_ROW_WIDTHS = range(4, 64)
_LARGEST_TABLE = 1 << 16


def purposes_of(graph: ir.Graph, classes: Collection[int] = ()) -> dict[str, Purpose]:
    """`classes` are the numbers of labels and of tokens that the model's files give."""
    reader = _Reader(graph, classes)
    present = {node.op_type for node in walk(graph)}

    def after(kinds: Collection[str]) -> set[ir.Value]:
        return (
            set() if present.isdisjoint(kinds) else downstream(graph, lambda n: n.op_type in kinds)
        )

    ranked, counted, random, suppressed = map(
        after, (RANKING, COUNTING, RANDOM, ["NonMaxSuppression"])
    )
    # A repair suppresses boxes in a Loop, and scatters those that are left into the first rows.
    suppressed |= set(filter(_is_rows, after(["Loop"]) & after(["ScatterND"])))
    ranked |= suppressed
    return {
        name_of(output): structs.replace(
            reader.purpose(output, output in ranked),
            may_be_boxes=_may_be_boxes(output, output in ranked, output in suppressed),
            is_ranked=output in ranked,
            is_counted=output in counted,
            is_random=output in random,
        )
        for output in graph.outputs
    }


class _Reader:
    def __init__(self, graph: ir.Graph, classes: Collection[int]) -> None:
        self._weights, self._classes = constants(graph), classes
        self._sees = any(node.op_type == "Conv" for node in graph)
        tables = (self._weights.get(n.inputs[0]) for n in graph if n.op_type == "Gather")
        rows = {table.shape[0] for table in tables if table is not None and len(table.shape) == 2}
        self._vocabularies = {x for x in rows if isinstance(x, int) and x >= _LEAST_VOCABULARY}

    def purpose(self, output: ir.Value, is_ranked: bool) -> Purpose:
        name, kind = name_of(output), element_type(output)
        maker = _maker(output, _IN_ORDER)
        if labels := self._labels(output):
            return labels
        if kind and not kind.is_floating_point():
            # Pixels and sound are rounded values.
            is_rounded = 8 <= kind.bitwidth <= 16 and kind != ir.DataType.BOOL and not is_ranked
            return Purpose("values" if is_rounded and maker and _rounds(maker) else "labels")
        if is_ranked or _BOXES.search(name):
            return Purpose()
        operator, width = maker.op_type if maker else "", _width(output) or self._layer_width(maker)
        noun = "token" if width in self._vocabularies else "class"
        if (
            maker
            and operator in ("Softmax", "LogSoftmax")
            and maker.outputs[0].shape == output.shape
        ):
            return Purpose("scores", maker.attributes.get_int("axis", -1), noun)
        if operator in ("Softmax", "LogSoftmax", "Sigmoid") or _SCORES.search(name):
            return Purpose("scores", 1 if len(output.shape or ()) > 3 else -1, noun)
        is_wide = (width or 0) >= _LEAST_EMBEDDING and len(output.shape or ()) in (2, 3)
        if is_wide and (_EMBEDDING.search(name) or _is_normalised(output)):
            return Purpose("embedding")
        if width and self._layer_width(maker):
            is_head = self._sees and width >= MANY_CLASSES and len(output.shape or ()) == 2
            if is_head or width in self._classes or width in self._vocabularies:
                return Purpose("scores", -1, noun)
            return Purpose(may_be_scores=width >= MANY_CLASSES)
        return Purpose()

    def _labels(self, output: ir.Value) -> Purpose | None:
        """Of an output that is the choice of one node, or what constants alone make of it."""
        steps: list[Callable[[Array], Array]] = []
        while (maker := _maker(output, _IN_ORDER)) and (step := self._relabelling(maker)):
            output = step[0]
            steps.insert(0, step[1])
        if not maker:
            return None
        if maker.op_type in _COMPARING and not steps:
            limit = self._weights.get(maker.inputs[1])
            if limit is None or limit.size != 1 or not limit.dtype.is_floating_point():
                return None
            scores = operand(maker)
            return Purpose("labels", chosen_by=name_of(scores), threshold=array(limit).item())
        is_top = maker.op_type == "TopK" and maker.outputs[1] in _sources(output, _IN_ORDER)
        if not is_top and maker.op_type not in ("ArgMax", "ArgMin"):
            return None
        scores, axis = operand(maker), maker.attributes.get_int("axis", -1 if is_top else 0)
        # Probabilities are far from evenly spread, and their logits have the same order.
        if (before := scores.producer()) and before.op_type == "Softmax":
            scores = operand(before)
        prefers_low = maker.op_type == "ArgMin" or not maker.attributes.get_int("largest", 1)
        purpose = Purpose("labels", axis, chosen_by=name_of(scores), prefers_low=prefers_low)
        if not steps:
            return purpose
        classes = scores.shape[axis] if scores.shape else None
        if not isinstance(classes, int) or classes > _LARGEST_TABLE:
            return None
        table = reduce(lambda labels, step: step(labels), steps, np.arange(classes))
        is_whole = np.array_equal(table, np.rint(table))
        return structs.replace(purpose, table=tuple(map(int, table))) if is_whole else None

    def _relabelling(self, node: ir.Node) -> tuple[ir.Value, Callable[[Array], Array]] | None:
        """The labels that a node reads, and what it makes of each."""
        known = [self._weights.get(each) for each in node.inputs]
        if node.op_type == "Gather" and known[0] is not None and len(known[0].shape) == 1:
            table = known[0]
            if table.dtype is not ir.DataType.STRING and 0 < table.size <= _LARGEST_TABLE:
                return operand(node, 1), lambda x: array(table).take(x.astype(int), mode="wrap")
        if node.op_type not in _ARITHMETIC or known[0] is not None:
            return None
        if known[1] is None or known[1].size != 1 or not (number := array(known[1]).item()):
            return None
        is_real = node.op_type == "Div" and isinstance(number, float)
        function = np.divide if is_real else _ARITHMETIC[node.op_type]
        return operand(node), lambda labels: function(labels, number)

    def _layer_width(self, node: ir.Node | None) -> int | None:
        """How many outputs it has, if it is a linear layer or adds a bias to one."""
        if node and node.op_type == "Add":
            parts = (_maker(operand(node, index), _IN_ORDER) for index in (0, 1))
            node = next((each for each in parts if each and each.op_type == "MatMul"), None)
        if not node or node.op_type not in ("Gemm", "MatMul"):
            return None
        if (weights := self._weights.get(node.inputs[1])) is not None:
            return weights.shape.numpy()[0 if node.attributes.get_int("transB") else -1]
        return _width(node.outputs[0])


def _sources(value: ir.Value, through: Collection[str]) -> Iterator[ir.Value]:
    yield value
    while (node := value.producer()) and node.op_type in through:
        yield (value := operand(node))


def _maker(value: ir.Value, through: Collection[str]) -> ir.Node | None:
    return list(_sources(value, through))[-1].producer()


def _may_be_boxes(output: ir.Value, is_ranked: bool, is_suppressed: bool) -> bool:
    """Four coordinates each, which may be joined with their scores."""
    if (kind := element_type(output)) and not kind.is_floating_point():
        return False
    maker = _maker(output, RESHAPING | {"Cast"})
    is_joined = bool(maker and maker.op_type == "Concat")
    is_table = len(output.shape or ()) in (0, 3) and (is_joined or is_ranked or _width(output) == 4)
    return is_table or is_suppressed or bool(_BOXES.search(name_of(output)))


def _is_rows(output: ir.Value) -> bool:
    """Whether it could hold a box in each row."""
    is_real = element_type(output) in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    return is_real and len(output.shape or ()) in (2, 3) and (_width(output) or 0) in _ROW_WIDTHS


def _rounds(node: ir.Node) -> bool:
    kind = element_type(node.outputs[0])
    return node.op_type == "QuantizeLinear" or bool(kind and kind.is_floating_point())


def _width(value: ir.Value) -> int | None:
    last = value.shape[-1] if value.shape else None
    return last if isinstance(last, int) else None


def _is_normalised(output: ir.Value) -> bool:
    """By a norm, or by a division by its own length."""
    if not (node := _maker(output, _IN_ORDER)):
        return False
    if node.op_type == "Div":
        length = _maker(operand(node, 1), _IN_ORDER | {"Clip", "Expand", "Max"})
        return bool(length and length.op_type in ("ReduceL2", "Sqrt"))
    return node.op_type in _NORMS
