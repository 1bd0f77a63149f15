"""A plain network on a table's rows is right in fp16, whichever column holds an amount."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.precision.conversion import batches, run
from tests.precision.graphs import normal, text_model


def network(sizes, operator, has_biases, head, variance):
    """Each weight has `variance` over the number of its layer's inputs: 2 is He's rule."""
    lines, weights = [], {}
    for n, (reads, gives) in enumerate(pairwise(sizes)):
        matrix = normal(reads, gives, seed=n) * np.float32(np.sqrt(variance / reads))
        weights[f"w{n}"] = matrix.T if operator == "Gemm" else matrix
        weights |= {f"b{n}": normal(gives) / 10} if has_biases else {}
        if operator == "Gemm":
            lines += [f"h{n} = Gemm<transB = 1>(x{n}, w{n}{f', b{n}' * has_biases})"]
        elif has_biases:
            lines += [f"m{n} = MatMul(x{n}, w{n}) h{n} = Add(m{n}, b{n})"]
        else:
            lines += [f"h{n} = MatMul(x{n}, w{n})"]
        lines += [f"x{n + 1} = Relu(h{n})" if n < len(sizes) - 2 else f"y = {head}(h{n})"]
    signature = f"g (float[batch, {sizes[0]}] x0) => (float[batch, {sizes[-1]}] y)"
    return text_model(f"{signature} {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("variance", [1, 2, 8])
@pytest.mark.parametrize(
    ("sizes", "operator", "has_biases", "head"),
    [
        ((32, 256, 4), "MatMul", False, "Identity"),
        ((32, 128, 128, 64, 4), "Gemm", True, "Softmax"),
        ((64, 128, 64, 1), "MatMul", True, "Sigmoid"),
        ((128, 64, 32, 16, 4), "Gemm", False, "Identity"),
        ((200, 512, 4), "MatMul", True, "Identity"),
    ],
)
def test_an_amount_in_any_column_is_answered_rightly(
    conversion, sizes, operator, has_biases, head, variance
):
    conversion.put(network(sizes, operator, has_biases, head, variance)).convert("fp16")
    amounts = 85_000 * np.eye(sizes[0], dtype=np.float32)
    x = np.concatenate([amounts, -amounts]) + normal(2 * sizes[0], sizes[0])
    (expected,) = run(conversion.original, x0=x)
    # ONNX Runtime would compute a chain of 16-bit nodes in fp32.
    with np.errstate(all="ignore"):  # Its Sigmoid also computes the side that it does not take.
        (actual,) = ReferenceEvaluator(onnx.load(conversion.converted)).run(None, {"x0": x})
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_layers_that_an_amount_fits_are_converted_at_once_and_with_no_note(conversion):
    model = network((64, 128, 64, 4), "Gemm", True, "Identity", 1)
    assert conversion.put(model).convert("fp16") == []
    assert conversion.fp16_operators() == ["Gemm", "Relu", "Gemm", "Identity"]
    samples = conversion.data(x0=normal(8, 64))
    assert conversion.check(samples, x0=batches(64), headroom=True).error is None
    assert conversion.check(x0=batches(64), headroom=True).cure  # Every column may hold an amount.


def test_a_large_first_layer_on_embeddings_is_converted(conversion):
    conversion.put(network((384, 256, 4), "Gemm", True, "Identity", 1)).convert("fp16")
    assert conversion.fp16_operators().count("Gemm") == 2


def test_small_changes_in_large_readings_survive_bf16(conversion):
    text = "g (float[8, 48] x) => (float[8, 2] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }"
    changes = normal(48, 8) - normal(48, 8).mean(0)
    conversion.put(text_model(text, w=changes, v=normal(8, 2))).convert("bf16")
    x = 1013 + normal(8, 48)
    (expected,) = run(conversion.original, x=x)
    (actual,) = ReferenceEvaluator(onnx.load(conversion.converted)).run(None, {"x": x})
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
