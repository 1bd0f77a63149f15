"""Whether a model answers each row of a batch as it would answer that row alone."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.samples.dataset import Case
from trtd.compiler.samples.seeds import Ranges
from trtd.compiler.verify.oracle import Oracle, exactly, lengthened
from trtd.compiler.verify.proof_inputs import LOUD, with_scale
from trtd.runtime.arrays import Array

# Of a row's norm, by the bytes of a value. Kernels add in another order for another batch.
_ROUNDING = {2: 1e-2, 4: 1e-4, 8: 1e-4}


def mixed_output(oracle: Oracle, shapes: Ranges) -> str | None:
    """One in which a row depends on its neighbour or its place. Raises `CannotRunGraph`."""
    with suppress(CannotRunGraph):  # Axes may depend on each other in ways that only opt suits.
        return next(_mixed(oracle, lengthened(shapes)), None)
    return next(_mixed(oracle, shapes), None)


def _mixed(oracle: Oracle, shapes: Ranges) -> Iterator[str]:
    def run(*rows: Case) -> dict[str, Array]:
        return dict(oracle.run({name: np.concatenate([r[name] for r in rows]) for name in rows[0]}))

    one_row = exactly({name: [1, *each["opt"][1:]] for name, each in shapes.items()})
    row, padded = islice(oracle.maker.seeded(one_row, {}), 2)
    alone, twice = run(row), run(row, row)
    for name, expected in alone.items():
        if not oracle.purposes()[name].is_random and any(
            _differ(expected[0], r) for r in twice[name]
        ):
            yield name
    # Rows that are alike would hide a mean or a maximum that is taken over them.
    others = (with_scale(oracle.maker, padded, factor) for factor in (LOUD, 1 / LOUD))
    for other in (padded, next(oracle.maker.harder(padded)), *others):
        for place, outputs in enumerate((run(row, other), run(other, row))):
            yield from (n for n in twice if _differ(twice[n][place], outputs[n][place]))


def _differ(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return not np.array_equal(expected, actual)
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return True
    one, other = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    return bool(np.linalg.norm(one - other) > _ROUNDING[expected.itemsize] * np.linalg.norm(one))
