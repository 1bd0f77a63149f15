"""Which nodes `keep_fp32` names."""

from collections.abc import Iterable, Sequence

from onnx import NodeProto

from trtd.base.patterns import matches
from trtd.compiler.graph.traversal import walk

_LISTED = 3


def record_labels(nodes: Iterable[NodeProto]) -> None:
    """Fix what each node may be called: its name, if it has one, and the names of its outputs."""
    for node in walk(nodes):
        # Inlining renames nodes and tensors, but it and the opset converter keep this field.
        node.doc_string = "\n".join(filter(None, (node.name, *node.output)))


def label(node: NodeProto) -> str:
    """What messages call the node."""
    return node.doc_string.partition("\n")[0]


def is_exempt(node: NodeProto, keep_fp32: Sequence[str]) -> bool:
    names = (node.op_type, *node.doc_string.split("\n"))
    return any(matches(name, pattern) for pattern in keep_fp32 for name in names)


def exempt_outputs(nodes: Iterable[NodeProto], keep_fp32: Sequence[str]) -> set[str]:
    """The outputs of exempt nodes, and of everything inside them."""
    exempt = (node for node in walk(nodes) if is_exempt(node, keep_fp32))
    return {name for node in walk(exempt) for name in node.output if name}


def listing(nodes: Sequence[NodeProto]) -> str:
    """A few of the nodes, for a note."""
    named = ", ".join(f'"{label(node)}"' for node in nodes[:_LISTED])
    return named if len(nodes) <= _LISTED else f"{named} and {len(nodes) - _LISTED} more"
