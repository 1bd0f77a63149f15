"""Every rule, by the operator that it replaces. Each has the kind that the manifest shows."""

from trtd.compiler.repair.replacement import Rule
from trtd.compiler.repair.rules import (
    arithmetic,
    attention,
    axes,
    blocked_layout,
    classical,
    constants,
    control_flow,
    dynamic_quantisation,
    einsum,
    fused,
    grouped_attention,
    integers,
    masks,
    matrices,
    packed_weights,
    pooling,
    qlinear,
    quantisation,
    recurrent,
    resize,
    sampling,
    scatter,
    sequences,
    signal,
    unsigned,
)

# Where several have a rule for one operator, the first that applies wins.
_KINDS = {
    "constants": (constants,),
    "axes": (axes,),
    "types": (integers, unsigned),
    "sequences": (control_flow, sequences),
    "fused": (attention, blocked_layout, fused, grouped_attention),
    "quantisation": (dynamic_quantisation, packed_weights, qlinear, quantisation),
    "masks": (masks,),
    "operators": (
        *(arithmetic, classical, einsum, matrices, pooling),
        *(recurrent, resize, sampling, scatter, signal),
    ),
}


def _gathered(table: str) -> dict[str, list[tuple[str, Rule]]]:
    rules: dict[str, list[tuple[str, Rule]]] = {}
    for kind, modules in _KINDS.items():
        for module in modules:
            for operator, rule in getattr(module, table, {}).items():
                rules.setdefault(operator, []).append((kind, rule))
    return rules


RULES = _gathered("RULES")
# These wait until the others are done, which may leave them nothing to do.
LAST_RULES = _gathered("LAST_RULES")
