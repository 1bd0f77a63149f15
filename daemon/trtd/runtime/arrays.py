"""Arrays, and named ones in a file. Needs only NumPy, since the consumer's interpreter runs it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # By position, because a tensor may have any name, even one of `savez`'s own parameters.
    with path.open("wb") as file:
        np.savez(file, *arrays.values(), names=np.array(json.dumps(list(arrays))))


def load_arrays(path: Path) -> dict[str, Array]:
    with np.load(path, allow_pickle=False) as stored:
        names = json.loads(stored["names"].item())
        return {name: stored[f"arr_{index}"] for index, name in enumerate(names)}
