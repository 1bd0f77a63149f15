"""The folder where the gate's two checks meet, and the second check, which needs only NumPy.

`check_graph` writes `N.inputs.npz` and `N.expected.npz`, whoever runs the engine adds
`N.actual.npz`, and `check_outputs` compares the last two.
"""

from collections.abc import Iterable
from pathlib import Path

from trtd.base.precisions import Precision
from trtd.compiler.verify.comparison import Outputs, compare
from trtd.compiler.verify.results import GateResult, result_of, threshold
from trtd.compiler.verify.unstable import UnstableOutputs
from trtd.runtime.arrays import load_arrays, save_arrays

_UNSTABLE = "unstable.json"


def write_cases(
    samples: Path, cases: Iterable[tuple[Outputs, Outputs]], unstable: UnstableOutputs
) -> None:
    """Each case is its inputs, and the outputs expected of them."""
    unstable.save(samples / _UNSTABLE)
    for index, (inputs, expected) in enumerate(cases):
        save_arrays(samples / f"{index}.inputs.npz", inputs)
        save_arrays(samples / f"{index}.expected.npz", expected)


def check_outputs(samples: Path, *, precision: Precision, min_cosine: float | None) -> GateResult:
    """Compare what the engine gave with the reference."""
    expected, actual = [], []
    for path in sorted(samples.glob("*.actual.npz")):
        actual.append(load_arrays(path))
        expected.append(load_arrays(path.with_name(path.name.replace("actual", "expected"))))
    if not actual:
        return GateResult(None, ["the engine's outputs were not compared: it ran no case"], None)
    unstable = UnstableOutputs.load(samples / _UNSTABLE)
    comparison = compare(expected, actual, threshold(precision, min_cosine), unstable)
    return result_of(comparison, f"the {precision} engine", precision, [])
