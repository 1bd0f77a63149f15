"""Linear algebra that TensorRT lacks, or has only for floats."""

from collections import Counter
from string import ascii_lowercase

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    dtype_of,
    rank_of,
    static_size,
)

_MOST_ROWS = 32  # Each is a step of the elimination, written out.
_MEMORY = "a product of integer matrices holds every term at once, which can take much memory"
_Term = tuple[Value, list[str]]


def matmul(op: Replacement) -> Outputs:
    """TensorRT has none for integers, and mistakes a vector beside a batch of matrices."""
    a, b = op.inputs(2)
    if a.shape is None or b.shape is None:
        return None
    if len(a.shape) + len(b.shape) >= 4:
        if len(a.shape) == 1:
            return op.Squeeze(op.MatMul(op.Unsqueeze(a, [0]), b), [-2])
        if len(b.shape) == 1:
            return op.Squeeze(op.MatMul(a, op.Unsqueeze(b, [1])), [-1])
    if dtype_of(a).is_floating_point():
        return None
    op.notes.append(_MEMORY)
    if len(b.shape) == 1:
        return op.ReduceSum(op.Mul(a, b), [-1], keepdims=0)
    right = b if len(a.shape) == 1 else op.Unsqueeze(b, [-3])
    return op.ReduceSum(op.Mul(op.Unsqueeze(a, [-1]), right), [-2], keepdims=0)


def eye(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    rows = op.Unsqueeze(op.Add(op.arange(op.size(x, 0)), op.attribute("k", 0)), [1])
    return op.Cast(op.Equal(rows, op.arange(op.size(x, 1))), to=op.attribute("dtype", dtype_of(x)))


def determinant(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    dtype, op.float_type = dtype_of(x), FLOAT
    _, product = _eliminate(op, op.cast(x), static_size(x, -1))
    return op.cast(op.Squeeze(product, [-2, -1]), dtype)


def inverse(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    dtype, op.float_type, size = dtype_of(x), FLOAT, static_size(x, -1)
    unit = op.Expand(op.cast(op.Equal(_rows(op, size), op.arange(size))), op.Shape(x))
    both, _ = _eliminate(op, op.Concat(op.cast(x), unit, axis=-1), size)
    return op.cast(op.slice(both, -1, size), dtype)


def distances(op: Replacement) -> Outputs:
    a, b = op.inputs(2)
    products = op.Mul(op.MatMul(a, op.Transpose(b)), 2.0)
    squares = op.Add(op.ReduceSumSquare(a, [1]), op.ReduceSumSquare(b, [1], keepdims=0))
    y = op.Max(op.Sub(squares, products), 0.0)
    return op.Sqrt(y) if op.attribute("metric") == "euclidean" else y


def _rows(op: Replacement, size: int) -> Value:
    return op.constant([[row] for row in range(size)], INT64)


def _eliminate(op: Replacement, x: Value, size: int) -> tuple[Value, Value]:
    """Gauss-Jordan with partial pivoting. Also returns the determinant."""
    if size > _MOST_ROWS:
        raise Unrepairable(f"only matrices of up to {_MOST_ROWS} rows are repaired")
    rows, product = _rows(op, size), op.constant(1.0)
    for step in range(size):
        column = op.Where(op.Less(rows, step), -1.0, op.Abs(op.slice(x, -1, step, step + 1)))
        largest = op.ArgMax(column, axis=-2)
        is_largest = op.Equal(rows, largest)
        row = op.ReduceSum(op.Where(is_largest, x, 0.0), [-2])
        pivot = op.slice(row, -1, step, step + 1)
        product = op.Mul(product, op.Where(op.Equal(largest, step), pivot, op.Neg(pivot)))
        row = op.Div(row, op.Where(op.Equal(pivot, 0.0), 1.0, pivot))
        x = op.Where(is_largest, op.slice(x, -2, step, step + 1), x)
        others = op.Sub(x, op.Mul(op.slice(x, -1, step, step + 1), row))
        x = op.Where(op.Equal(rows, step), row, others)
    return x, product


def einsum(op: Replacement) -> Outputs:
    """Any Einsum, as a chain of the plainest: two operands, small letters, none repeated."""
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


RULES: dict[str, Rule] = {
    "Det": determinant,
    "Einsum": einsum,
    "EyeLike": eye,
    "MatMul": matmul,
    "com.microsoft.CDist": distances,
    "com.microsoft.Inverse": inverse,
}
