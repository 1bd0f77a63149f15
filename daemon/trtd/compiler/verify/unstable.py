"""The outputs that a sound conversion may still change, as the graph shows."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class UnstableOutputs:
    random: tuple[str, ...] = ()  # any values
    ranked: tuple[str, ...] = ()  # another order, since near ties fall either way
    counted: tuple[str, ...] = ()  # another shape, since values decide it

    @classmethod
    def load(cls, path: Path) -> "UnstableOutputs":
        stored = json.loads(path.read_text())
        return cls(**{kind: tuple(names) for kind, names in stored.items()})

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))
