"""Applies the rules until none has more to do."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtd.compiler.graph.float64 import NARROWED, has_float64, lossy_nodes
from trtd.compiler.graph.labels import is_named, label
from trtd.compiler.repair import (
    batch,
    fixed_sizes,
    functions,
    selections,
    simplification,
    types,
    whole_numbers,
)
from trtd.compiler.repair.replacement import Outputs, Replacement, Rule, Unrepairable, Value, detach
from trtd.compiler.repair.rules import LAST_RULES, RULES
from trtd.compiler.shapes.branches import Ranges, fault_in, settled_conditions

# A rule may write nodes that another must replace, or wait for a shape that folding reveals.
_MOST_ROUNDS = 64
# Loops inside loops multiply when they are written out.
_MOST_WRITTEN = 100_000


@dataclass
class Applied:
    """What one kind of repair did."""

    nodes: dict[str, None] = field(default_factory=dict)  # The original's, in order.
    operators: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    is_exact: bool = True


class Rewriter:
    def __init__(
        self, model: ir.Model, spared: Collection[str] = (), *, may_approximate: bool = True
    ) -> None:
        """`spared` matches the nodes to leave alone."""
        if spared and model.functions:
            raise Unrepairable("inlining its functions would lose the names of their calls")
        self.model = model
        self.applied: dict[str, Applied] = {}
        self.obstacles: dict[str, str] = {}  # By the name of the node in the original.
        self.lossy: dict[str, str] = {}  # Likewise: what needs float64, and was narrowed.
        self.blamed: set[str] = set()
        self._may_approximate = may_approximate
        self._names = itertools.count()
        self._written = 0
        self._declared_inputs: dict[Value, ir.Shape] = {}
        self.operators = simplification.label_nodes(model)
        self._interface = simplification.Interface(model.graph)
        if simplification.normalise(model):
            self.applied["opset"] = Applied()
        self._interface.mark(model.graph)
        self._spared = {n for n in model.graph.all_nodes() if is_named(n, spared)}

    @property
    def is_exact(self) -> bool:
        return all(applied.is_exact for applied in self.applied.values())

    def free_batch(self) -> int:
        """Returns the batch size that the model was traced with."""
        traced = batch.TracedBatch(self.model.graph)
        rules = {name: [("batch", rule)] for name, rule in traced.rules().items()}
        self._fold()
        while self.apply(rules):  # Each round shows where the batch goes next.
            simplification.infer(self.model)
        self.applied.setdefault("batch", Applied())
        self._interface.shapes = traced.output_shapes(self._interface.shapes)
        return traced.size()

    def hold_at_one(self, axes: Collection[tuple[str, int]]) -> None:
        """Until the end, these axes of the inputs count as fixed."""
        for value in self.model.graph.inputs:
            if value.shape and any(name == value.name for name, _ in axes):
                sizes = enumerate(self._declared_inputs.setdefault(value, value.shape))
                value.shape = ir.Shape([1 if (value.name, at) in axes else n for at, n in sizes])

    def settle_branches(self, profiles: Sequence[Ranges]) -> None:
        """Makes a constant of each condition that is one in these ranges. Folding inlines it."""
        for node, condition in settled_conditions(self.model, profiles).items():
            assert node.graph is not None
            op = Replacement(node, self._names)
            node.replace_input_with(0, op.constant(condition))
            node.graph.insert_before(node, op.nodes)
            self._record("branches", node)

    def check_branches(self, profiles: Sequence[Ranges]) -> None:
        """A branch that is now run ahead may be made for its own sizes alone."""
        is_ahead = "If" in self.applied.get("sequences", Applied()).operators
        if is_ahead and (fault := fault_in(self.model, profiles)):
            raise Unrepairable(
                "TensorRT needs each branch of an `elif` to run at every size, and "
                f"{fault.message}. Write a profile for the sizes of each branch"
            )

    def run(self, refused: Collection[str], suspected: Collection[str]) -> None:
        """Some rules replace every node of an operator, and its layer in TensorRT is faster.

        They apply to the `refused` operators, and to the `suspected` that no other rule applies to.
        """
        self._repeat(lambda: self.apply(RULES) or self._inline())
        replaced = (each.operators for kind, each in self.applied.items() if kind != "constants")
        self.blamed = {*refused, *set(suspected).difference(*replaced)}
        self._repeat(
            lambda: (
                self.apply(RULES)
                or self._inline()
                or self._unmask()
                or self.apply(LAST_RULES)
                or self._pad()
            )
        )
        notes = [NARROWED] if has_float64(self.model.graph) else []
        if notes:
            self._repeat(self._keep_digits)
        for node in types.widen(self.model, self._names):
            self._record("types", node).notes.update(notes)
        self.finish()

    def finish(self) -> None:
        simplification.finish(self.model)
        self._interface.restore(self.model.graph)
        for value, shape in self._declared_inputs.items():
            value.shape = shape

    def apply(self, rules: Mapping[str, list[tuple[str, Rule]]]) -> bool:
        changed = False
        for node in list(self.model.graph.all_nodes()):
            for kind, rule in rules.get(operator_name(node), ()):
                is_open = node.graph is not None and node not in self._spared
                if is_open and self.attempt(node, kind, rule):
                    changed = True
        return changed

    def attempt(self, node: ir.Node, kind: str, rule: Rule) -> bool:
        op = Replacement(
            node,
            self._names,
            is_blamed=self._is_blamed(node),
            may_approximate=self._may_approximate,
        )
        try:
            if (outputs := rule(op)) is not None:
                _substitute(op, outputs)
        except Unrepairable as obstacle:
            self.obstacles[label(node)] = str(obstacle)
            outputs = None
        if outputs is None:
            op.discard()
            return False
        self._account(op, kind)
        return True

    def _account(self, op: Replacement, kind: str) -> None:
        self._written += len(op.nodes)
        if self._written > _MOST_WRITTEN:
            raise Unrepairable(f"that would take more than {_MOST_WRITTEN:,} new nodes")
        applied = self._record(kind, op.node)
        applied.notes.update(op.notes)
        applied.is_exact &= op.is_exact

    def _repeat(self, step: Callable[[], bool]) -> None:
        for _ in range(_MOST_ROUNDS):
            self._fold()
            self.obstacles.clear()
            if not step():
                break

    def _keep_digits(self) -> bool:
        lossy = lossy_nodes(self.model.graph)
        self.lossy = {label(node): why for node, why in lossy.items()}
        open_nodes = (node for node in lossy if node not in self._spared)
        return sum(self.attempt(node, "types", whole_numbers.exact) for node in open_nodes) > 0

    def _unmask(self) -> bool:
        for graph in list(self.model.graphs()):
            steps = selections.plan(graph)
            if steps and self._spared.isdisjoint(node for node, _ in steps):
                for node, rule in steps:
                    if not self.attempt(node, "masks", rule):
                        raise Unrepairable(self.obstacles[label(node)])
                return True
        return False

    def _pad(self) -> bool:
        for graph in list(self.model.graphs()):
            if steps := fixed_sizes.plan(graph, self.blamed, self._names):
                for op, outputs in steps:
                    _substitute(op, outputs)
                    self._account(op, "padding")
                return True
        return False

    def _is_blamed(self, node: ir.Node) -> bool:
        """What a rule wrote is never blamed, or the rule would replace it again."""
        # The rules for these two take a level of nesting away, so they come to an end.
        is_original = node.name in self.operators or node.op_type in ("If", "Loop")
        return is_original and node.op_type in self.blamed

    def _fold(self) -> None:
        before = [node for node in self.model.graph.all_nodes() if node.op_type != "Constant"]
        simplification.fold(self.model, self.blamed)
        for node in before:
            if node.graph is None and node.name in self.operators:
                self._record("constants", node)

    def _inline(self) -> bool:
        inlined = functions.inline(self.model, self._is_blamed, self._spared, self._names)
        for node in inlined:
            self._record("functions", node)
        return bool(inlined)

    def _record(self, kind: str, node: ir.Node) -> Applied:
        applied = self.applied.setdefault(kind, Applied())
        applied.nodes[label(node)] = None
        applied.operators.add(self.operators.get(label(node), node.op_type))
        return applied


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _substitute(op: Replacement, outputs: Outputs) -> None:
    node, graph = op.node, op.node.graph
    assert graph is not None
    assert outputs is not None
    given = [outputs] if isinstance(outputs, Value) else outputs
    pairs: list[tuple[Value, Value]] = []
    for index, old in enumerate(node.outputs):
        if not op.needs(index):
            continue
        if index >= len(given) or (new := given[index]) is None:
            raise Unrepairable(f'its output "{old.name}" has no repair')
        # The new value takes the old one's name, so it must be nobody else's.
        is_free = new.producer() in op.nodes and all(new is not taken for _, taken in pairs)
        pairs.append((old, new if is_free else op.Identity(new)))
    graph.insert_before(node, op.nodes)
    for old, new in pairs:
        new.name, old.name = old.name, f"{old.name}/replaced"
        if new.type is None:
            new.type = old.type if old.is_graph_output() else None
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    # A body that was written out must not keep what it read alive.
    kept = {id(each.value) for new in op.nodes for each in new.attributes.values()}
    for each in node.attributes.values():
        if each.type == ir.AttributeType.GRAPH and id(each.value) not in kept:
            for inner in list(each.as_graph().all_nodes()):
                assert inner.graph is not None
                detach(inner)
                inner.graph.remove(inner)
