"""Along which axes an operator computes one result from several values."""

from collections.abc import Sequence

import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import known

# The attribute `axis` of these names one along which values meet. This is its default.
_ALONG = {"ArgMax": 0, "ArgMin": 0, "LpNormalization": -1, "TopK": -1}
_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_IN_A_CHANNEL = ("GroupNormalization", "InstanceNormalization")
_EVERY = range(-32, 32)


def axes_combined(node: ir.Node, opset: int) -> Sequence[int]:
    """Of its first input. They may be negative, or past its rank."""
    kind, attributes = node.op_type, node.attributes
    if kind in _ALONG or (kind in _SOFTMAXES and opset >= 13):
        return [attributes.get_int("axis", _ALONG.get(kind, -1))]
    if kind in _NORMS or kind in _SOFTMAXES:
        first = attributes.get_int("axis", -1 if kind in _NORMS else 1)
        return range(first, 0 if first < 0 else _EVERY.stop)
    if kind in _IN_A_CHANNEL or kind.endswith("Pool"):
        return range(2, _EVERY.stop)
    if kind == "MeanVarianceNormalization":
        return attributes.get_ints("axes", [0, 2, 3])
    if kind == "BatchNormalization":
        return [0] if attributes.get_int("training_mode") else []
    if kind == "CumSum" or kind.startswith("Reduce"):
        if len(operands(node)) > 1:
            given = known(node.inputs[1])
            axes = [] if given is None else given.ravel().tolist()
            return axes if axes or given is None else _EVERY
        is_idle = attributes.get_int("noop_with_empty_axes")
        return attributes.get_ints("axes") or ([] if is_idle else _EVERY)
    return []
