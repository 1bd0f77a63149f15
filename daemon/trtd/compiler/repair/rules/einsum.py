"""Any Einsum, as a chain of the plainest kind: two operands, small letters, none repeated."""

from collections import Counter
from string import ascii_lowercase

from trtd.compiler.repair.replacement import (
    Outputs,
    Replacement,
    Rule,
    Value,
    dtype_of,
    operands,
    rank_of,
)

_Term = tuple[Value, list[str]]


def einsum(op: Replacement) -> Outputs:
    equation = op.attribute("equation").replace(" ", "")
    if not op.is_blamed and equation.islower():
        return None
    left, arrow, right = equation.partition("->")
    inputs = operands(op.node)
    terms = [
        (x, _labels(text, rank_of(x))) for x, text in zip(inputs, left.split(","), strict=True)
    ]
    counts = Counter(label for _, labels in terms for label in labels)
    spread = sorted((label for label in counts if label.isdigit()), key=int, reverse=True)
    if arrow:
        wanted = _labels(right, len(right.replace("...", "")) + len(spread))
    else:
        wanted = spread + sorted(k for k, count in counts.items() if count == 1 and k.isalpha())
    terms = [_diagonals(op, *term) for term in terms]
    result, *rest = terms
    while rest:
        term, *rest = rest
        later = {*wanted, *(label for _, labels in rest for label in labels)}
        is_float = dtype_of(inputs[0]).is_floating_point()
        result = _product(op, result, term, later, is_float)
    y, labels = result
    if summed := [axis for axis, label in enumerate(labels) if label not in wanted]:
        y, labels = op.ReduceSum(y, summed, keepdims=0), [k for k in labels if k in wanted]
    return op.Transpose(y, perm=[labels.index(k) for k in wanted]) if wanted else op.Identity(y)


def _labels(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from the last, which is how they broadcast."""
    before, dots, after = text.partition("...")
    count = rank - len(before) - len(after) if dots else 0
    return [*before, *map(str, reversed(range(count))), *after]


def _diagonals(op: Replacement, x: Value, labels: list[str]) -> _Term:
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        size = op.size(x, pair[0])
        flat = op.Reshape(op.Transpose(x, perm=others + pair), [0] * len(others) + [-1])
        x = op.Gather(flat, op.Mul(op.arange(size), op.Add(size, 1)), axis=-1)
        labels = [*(labels[axis] for axis in others), repeated]
    return x, labels


def _product(op: Replacement, left: _Term, right: _Term, later: set[str], is_float: bool) -> _Term:
    every = list(dict.fromkeys(left[1] + right[1]))
    if not is_float or not left[1] or not right[1]:
        return op.Mul(_aligned(op, left, every), _aligned(op, right, every)), every
    kept = [label for label in every if label in later]
    letters = dict(zip(every, ascii_lowercase, strict=False))
    a, b, c = ("".join(letters[k] for k in labels) for labels in (left[1], right[1], kept))
    return op.Einsum(left[0], right[0], equation=f"{a},{b}->{c}"), kept


def _aligned(op: Replacement, term: _Term, every: list[str]) -> Value:
    x, labels = term
    if labels:
        x = op.Transpose(x, perm=[labels.index(label) for label in every if label in labels])
    missing = [axis for axis, label in enumerate(every) if label not in labels]
    return op.Unsqueeze(x, missing) if missing else x


RULES: dict[str, Rule] = {"Einsum": einsum}
