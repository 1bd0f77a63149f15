"""The folder where the gate's two checks meet, and the second check, which needs only NumPy.

`check_graph` writes `N.inputs.npz` and `N.expected.npz`, whoever runs the engine adds
`N.actual.npz`, and `check_outputs` compares the last two.
"""

from collections.abc import Iterable
from pathlib import Path

from ..arrays import load_arrays, save_arrays
from .comparison import Outputs, compare
from .findings import Finding, Precision, finding_of, threshold
from .leeway import Leeway

_LEEWAY = "leeway.json"


def write_cases(samples: Path, cases: Iterable[tuple[Outputs, Outputs]], leeway: Leeway) -> None:
    """Each case is its inputs, and the outputs expected of them."""
    leeway.save(samples / _LEEWAY)
    for index, (inputs, expected) in enumerate(cases):
        save_arrays(samples / f"{index}.inputs.npz", inputs)
        save_arrays(samples / f"{index}.expected.npz", expected)


def check_outputs(samples: Path, *, precision: Precision, min_cosine: float | None) -> Finding:
    """Compare what the engine gave with the reference."""
    expected, actual = [], []
    for path in sorted(samples.glob("*.actual.npz")):
        actual.append(load_arrays(path))
        expected.append(load_arrays(path.with_name(path.name.replace("actual", "expected"))))
    if not actual:
        return Finding(None, ["the engine's outputs were not compared: it ran no case"], None)
    leeway = Leeway.load(samples / _LEEWAY)
    verdict = compare(expected, actual, threshold(precision, min_cosine), leeway)
    return finding_of(verdict, f"the {precision} engine", precision, [])
