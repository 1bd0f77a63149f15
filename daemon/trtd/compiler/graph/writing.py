"""Writes the bytes that protobuf would, which holds two more copies of the weights to do it."""

from pathlib import Path

from onnx import GraphProto, ModelProto

from trtd.compiler.graph.wire import fields_of, header

_GRAPH, _INITIALIZER = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER


def write_model(model: ModelProto, path: Path) -> None:
    """Mutates the model; do not reuse it."""
    weights = []
    for tensor in model.graph.initializer:
        content = tensor.SerializeToString(deterministic=True)
        weights += [header(_INITIALIZER, len(content)), content]
    model.graph.ClearField("initializer")
    graph = _inserted(model.graph, _INITIALIZER, weights)
    model.ClearField("graph")
    with path.open("wb") as file:
        file.writelines(_inserted(model, _GRAPH, [header(_GRAPH, sum(map(len, graph))), *graph]))


def _inserted(message: GraphProto | ModelProto, number: int, parts: list[bytes]) -> list[bytes]:
    """Fields go in the order of their numbers."""
    rest = message.SerializeToString(deterministic=True)
    later = (each for each in fields_of(rest, slice(0, len(rest))) if each.number > number)
    place = next((each.whole.start for each in later), len(rest))
    return [rest[:place], *parts, rest[place:]]
