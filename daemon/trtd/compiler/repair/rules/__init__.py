"""Every rule, by the operator that it replaces. Each has the kind that the manifest shows."""

import importlib

from trtd.compiler.repair.replacement import Rule

# The modules of this package. Where several have a rule for one operator, the first that applies
# wins.
_KINDS = {
    "constants": ("constants",),
    "axes": ("axes",),
    "types": ("integers",),
    "sequences": ("control_flow", "sequences"),
    "fused": ("attention", "blocked_layout", "fused"),
    "quantisation": ("dynamic_quantisation", "packed_weights", "qlinear", "quantisation"),
    "masks": ("masks",),
    "operators": (
        *("arithmetic", "classical", "matrices", "pooling", "recurrent"),
        *("resize", "sampling", "scatter", "signal"),
    ),
}


def _gathered(table: str) -> dict[str, list[tuple[str, Rule]]]:
    rules: dict[str, list[tuple[str, Rule]]] = {}
    for kind, modules in _KINDS.items():
        for name in modules:
            module = importlib.import_module(f".{name}", __name__)
            for operator, rule in getattr(module, table, {}).items():
                rules.setdefault(operator, []).append((kind, rule))
    return rules


RULES = _gathered("RULES")
# These wait until the others are done, which may leave them nothing to do.
LAST_RULES = _gathered("LAST_RULES")
