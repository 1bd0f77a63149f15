"""Recurrent layers with unlike directions, coupled gates, or the batch first."""

from trtd.compiler.repair.replacement import Outputs, Replacement, Rule, Unrepairable

# The activations that take each parameter. The lists of parameters skip the others.
_BOTH = ("affine", "hardsigmoid", "scaledtanh")
_TAKERS = {
    "activation_alpha": (*_BOTH, "elu", "leakyrelu", "thresholdedrelu"),
    "activation_beta": _BOTH,
}
_STATES = (5, 6)
_GATES = {1: 4, 2: 4, 3: 8, 7: 3}  # By input of an LSTM, in the order input, output, forget, cell.


def recurrent(op: Replacement) -> Outputs:
    if op.attribute("layout"):
        return _sequence_first(op)
    if op.attribute("input_forget"):
        return _uncoupled(op)
    activations = op.attribute("activations")
    if op.attribute("direction") != "bidirectional" or not activations:
        return None
    half = len(activations) // 2
    settings = {"activations": (activations[:half], activations[half:])}
    for name, takers in _TAKERS.items():
        if values := op.attribute(name):
            count = sum(each.lower() in takers for each in activations[:half])
            settings[name] = (values[:count], values[count:])
    if all(forward == reverse for forward, reverse in settings.values()) and not op.is_blamed:
        return None
    results = []
    for at, direction in enumerate(("forward", "reverse")):
        inputs = [
            x if x is None or index in (0, 4) else op.slice(x, 0, at, at + 1)
            for index, x in enumerate(op.node.inputs)
        ]
        own = {name: both[at] or None for name, both in settings.items()}
        attributes = op.attributes() | own | {"direction": direction}
        results.append(op.emit(op.node.op_type, len(op.node.outputs), *inputs, **attributes))
    pairs = enumerate(zip(*results, strict=True))
    return [op.Concat(*pair, axis=0 if index else 1) for index, pair in pairs]


def _uncoupled(op: Replacement) -> Outputs:
    """The forget gate is 1 - sigmoid(x), which is the input gate with its weights negated."""
    if any(each.lower() != "sigmoid" for each in op.attribute("activations", [])[::3]):
        raise Unrepairable("it couples gates that are not sigmoids")
    inputs = op.inputs(8)
    for at, count in _GATES.items():
        if inputs[at] is not None:
            gates = list(op.emit("Split", count, inputs[at], axis=1, num_outputs=count))
            gates[2::4] = map(op.Neg, gates[::4])
            inputs[at] = op.Concat(*gates, axis=1)
    return op.emit("LSTM", len(op.node.outputs), *inputs, **op.attributes("input_forget"))


def _sequence_first(op: Replacement) -> Outputs:
    inputs = [
        op.Transpose(x, perm=[1, 0, 2]) if x is not None and index in (0, *_STATES) else x
        for index, x in enumerate(op.node.inputs)
    ]
    outputs = op.emit(op.node.op_type, len(op.node.outputs), *inputs, **op.attributes("layout"))
    return [op.Transpose(y, perm=[1, 0, 2] if i else [2, 0, 1, 3]) for i, y in enumerate(outputs)]


RULES: dict[str, Rule] = dict.fromkeys(("GRU", "LSTM", "RNN"), recurrent)
