"""What messages call a node, and which nodes a user's patterns name."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from trtd.base.patterns import matches
from trtd.compiler.graph.structure import name_of, results, walk

_LISTED = 3


def record_label(node: ir.Node, *also: str) -> None:
    """Fix what the node may be called: its name, if it has one, and the names of its outputs."""
    # Inlining renames nodes and tensors, but it and the opset converter keep this field.
    node.doc_string = "\n".join(filter(None, (node.name, *also, *map(name_of, node.outputs))))


def aliases(node: ir.Node) -> list[str]:
    """All that was recorded, the label first."""
    return (node.doc_string or node.name or "").split("\n")


def label(node: ir.Node) -> str:
    return aliases(node)[0]


def is_named(node: ir.Node, patterns: Collection[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns for name in aliases(node))


def is_exempt(node: ir.Node, patterns: Collection[str]) -> bool:
    """Named, or of an operator that is."""
    return any(matches(node.op_type, each) for each in patterns) or is_named(node, patterns)


def exempt_outputs(nodes: Iterable[ir.Node], patterns: Collection[str]) -> set[ir.Value]:
    """The outputs of exempt nodes, and of everything inside them."""
    exempt = (node for node in walk(nodes if patterns else ()) if is_exempt(node, patterns))
    return {value for node in walk(exempt) for value in results(node)}


def listing(nodes: Sequence[ir.Node]) -> str:
    """A few of the nodes, for a note."""
    named = ", ".join(f'"{label(node)}"' for node in nodes[:_LISTED])
    return named if len(nodes) <= _LISTED else f"{named} and {len(nodes) - _LISTED} more"
