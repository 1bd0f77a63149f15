"""The outputs that a sound conversion may still change, as the graph shows."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from onnx import GraphProto

from ..graphs import downstream
from ..operators import COUNTING, RANDOM, RANKING


@dataclass(frozen=True)
class Leeway:
    random: tuple[str, ...] = ()  # any values
    ranked: tuple[str, ...] = ()  # another order, since near ties fall either way
    counted: tuple[str, ...] = ()  # another shape, since values decide it

    @classmethod
    def of(cls, graph: GraphProto) -> "Leeway":
        def after(operators: frozenset[str]) -> tuple[str, ...]:
            reached = downstream(graph, lambda node: node.op_type in operators)
            return tuple(output.name for output in graph.output if output.name in reached)

        return cls(after(RANDOM), after(RANKING), after(COUNTING))

    @classmethod
    def load(cls, path: Path) -> "Leeway":
        stored = json.loads(path.read_text()) if path.exists() else {}
        return cls(**{kind: tuple(names) for kind, names in stored.items()})

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))
