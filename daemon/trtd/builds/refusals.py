"""Words the failure of a graph that no repair made buildable: the nodes, and the cures. Pure."""

import json

from trtd.compiler.steps import Rewriting
from trtd.models.info import ModelInfo
from trtd.recipes.settings import Settings
from trtd.runtime.failures import ALSO_AN_INPUT
from trtd.runtime.protocol import UNSUPPORTED, Fault, GraphRefusal

_MOST_NAMED = 50  # For each cause. The log has what the parser said of the rest.
_PARTITION = (
    "set partition = true under [build] and use `trtd run` (`trtd build` cannot), "
    "so that a session runs that part on ONNX Runtime"
)
_OR_PARTITION = f" Or {_PARTITION}."
FLOAT64_WITH_REPAIR_OFF = (
    "it may need the digits of its float64, and TensorRT has only float32. "
    "Remove `repair = false` under [build], so that it may be repaired."
)


def needing_float64(result: Rewriting, settings: Settings) -> str:
    first, *others = result.lossy
    more = f", and so may {len(others)} more" * bool(others)
    return (
        f'TensorRT has no float64, and node "{first["node"]}" ({first["operator"]}) may need it'
        f"{more}: {first['why']}. Do that step outside the model, or export it to work in int64 "
        "or with logarithms. If float32 is enough for your data, show it with "
        'verify = { data = "samples.npz" } under [build], and run `trtd rebuild --failed`.'
        f"{_or_partition(result.lossy, result, settings)}"
    )


def with_repair_off(refusal: GraphRefusal, info: ModelInfo) -> str:
    inputs = {tensor.name for tensor in info.inputs}
    if shared := [tensor.name for tensor in info.outputs if tensor.name in inputs]:
        return ALSO_AN_INPUT.format(shared[0])  # TensorRT's own message has a name that it made up.
    return f"{cause_of(refusal)} Remove `repair = false` under [build], so that it may be repaired."


def operators_of(refusal: GraphRefusal | None) -> set[str]:
    """The builder names no node. These are what it fails on once the parser has taken them."""
    unnamed = {"If", "Loop", "NonMaxSuppression", "Slice"}
    return {fault["operator"] for fault in refusal["faults"]} or unnamed if refusal else set()


def cause_of(refusal: GraphRefusal) -> str:
    return _listing(refusal["faults"]) or f"{refusal['cause']}."


def in_original_names(refusal: GraphRefusal, result: Rewriting) -> GraphRefusal:
    faults = []
    for fault in refusal["faults"]:
        node, operator = result.origins.get(fault["node"], (fault["node"], fault["operator"]))
        faults.append(Fault(node=node, operator=operator, why=fault["why"]))
    return {**refusal, "faults": faults}


def explain(refusal: GraphRefusal | None, result: Rewriting, settings: Settings) -> str:
    if interface := result.interface_faults:
        helps = result.gives_strings and _partition_helps(result.faults, result, settings)
        return " ".join(interface) + _OR_PARTITION * helps
    error = result.error
    if not refusal:
        return error or "there was nothing in it to repair."
    parsers = _with_names(refusal["faults"], result)
    # Where a repair was written but not proved, the parser's list is of nodes that it would cure.
    blamed = [f for f in parsers if not error or not _was_replaced(f, result)]
    named = {fault["node"] for fault in result.faults}
    faults = [*(f for f in blamed if f["node"] not in named or _lacks_plugin(f)), *result.faults]
    if not faults:
        cure = error or refusal["hint"]
        cause = cause_of({**refusal, "faults": parsers})
        return f"{cause} {cure}{_or_partition(parsers, result, settings)}"
    cures = []
    if result.fixable and set(result.fixable) <= set(result.sizes):
        return (
            f"{_listing(faults)} A plan takes sizes only as integers. To send them as int64, for a "
            "range of sizes that trtd chooses, put in its sidecar:\n"
            f"    [build]\n    integer_inputs = {json.dumps(result.fixable)}"
        )
    if result.fixable:
        values = ", ".join(f'"{name}" = VALUE' for name in result.fixable)
        cures.append(f"make it a constant, with fixed = {{ {values} }} under [build]")
    if _partition_helps(faults, result, settings):
        cures.append(_PARTITION)
    if any(map(_lacks_plugin, faults)):
        cures.append("add a library that provides the operator to `plugins`")
    cures.append("export the model without that part")
    cure = ", or ".join(cures)
    # A failed proof is beside the point while these nodes remain. A failed rewriting is not.
    unproved = f" {error}" if error and not result.origins else ""
    return f"{_listing(faults)}{unproved} {cure[0].upper()}{cure[1:]}."


def _lacks_plugin(fault: Fault) -> bool:
    """A plugin takes and gives only tensors."""
    return fault["why"] == UNSUPPORTED and "Sequence" not in fault["operator"]


def _with_names(faults: list[Fault], result: Rewriting) -> list[Fault]:
    """The parser has no name for some nodes. Their operator may show which they are."""
    named = []
    for fault in faults:
        alike = {node: None for node, op in result.origins.values() if op == fault["operator"]}
        is_clear = not fault["node"] and (len(alike) == 1 or fault["why"] == UNSUPPORTED)
        nodes = list(alike) if is_clear and alike else [fault["node"]]
        named += [Fault(node=node, operator=fault["operator"], why=fault["why"]) for node in nodes]
    return named


def _was_replaced(fault: Fault, result: Rewriting) -> bool:
    return bool(result.origins) and fault["node"] not in result.origins


def _or_partition(faults: list[Fault], result: Rewriting, settings: Settings) -> str:
    if not faults or not _partition_helps(faults, result, settings):
        return ""
    return _OR_PARTITION


def _partition_helps(faults: list[Fault], result: Rewriting, settings: Settings) -> bool:
    """ONNX Runtime must take the nodes at fault, and some real work must be left for an engine."""
    is_allowed = not (
        settings.fixed
        or settings.dynamic_batch
        or settings.calibration_method
        or settings.io_precision
    )
    left = set(result.heavy) - {fault["node"] for fault in faults}
    return is_allowed and result.runs and bool(left)


def _listing(faults: list[Fault]) -> str:
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for fault in faults:
        groups.setdefault((fault["operator"], fault["why"]), {})[fault["node"]] = None
    sentences = []
    for (operator, why), nodes in groups.items():
        names = [name for name in nodes if name]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(f'"{name}"' for name in names[:_MOST_NAMED])
        where = f"node{'s' * (len(names) > 1)} {listed}{more}" if names else "a node with no name"
        if why == UNSUPPORTED:
            sentences.append(f'{UNSUPPORTED} "{operator}", in {where}.')
        else:
            sentences.append(f"TensorRT cannot build {where} ({operator}): {why}.")
    return " ".join(sentences)
