"""Linear algebra that TensorRT lacks, or has only for floats."""

from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    dtype_of,
    static_size,
)

_MOST_ROWS = 32  # Each is a step of the elimination, written out.
_MEMORY = "a product of integer matrices holds every term at once, which can take much memory"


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


RULES: dict[str, Rule] = {
    "Det": determinant,
    "EyeLike": eye,
    "MatMul": matmul,
    "com.microsoft.CDist": distances,
    "com.microsoft.Inverse": inverse,
}
