"""Generated inputs span a quantised graph's steps, and show nothing if all draw one answer."""

from itertools import islice

import numpy as np
import pytest

from tests.precision.conversion import batches, run
from tests.precision.graphs import normal, text_model
from trtd.compiler.graph.storage import read_model
from trtd.compiler.samples.seeds import InputMaker

STEPS = "q = QuantizeLinear({}, step, zero) a = DequantizeLinear(q, step, zero)"
REPAIRED = """d = Div(x, step) r = Round(d) z = Add(r, shift) c = Clip(z, least, most)
    s = Sub(c, shift) a = Mul(s, step)"""


def quantised(first, step, zero=0, dtype=np.int8):
    stored = {"step": step, "shift": zero, "least": 0, "most": 255, "v": normal(32, 32) / 6}
    stored = {name: np.array(each, np.float32) for name, each in stored.items()}
    stored["zero"] = np.array(zero, dtype)
    text = f"g (float[batch, 32] x) => (float[batch, 8] y) {{ {first} y = MatMul(a, w) }}"
    used = {name: each for name, each in stored.items() if f" {name}" in first}
    return text_model(text, w=normal(32, 8), **used)


@pytest.mark.parametrize(
    "model",
    [
        quantised(STEPS.format("x"), 1500),
        quantised(STEPS.format("x"), 1500, 0, np.uint8),
        quantised(STEPS.format("x"), 30, 127),
        quantised(STEPS.format("x"), 1e-7),
        quantised("h = MatMul(x, v) r = Relu(h) " + STEPS.format("r"), 1500),
        quantised(REPAIRED, 1500, 40),
    ],
    ids=["large", "unsigned", "negative", "tiny", "after a layer", "repaired"],
)
def test_each_generated_case_draws_another_answer(conversion, model):
    maker = InputMaker(read_model(conversion.put(model).original).graph)
    cases = islice(maker.seeded({"x": batches(32)}, {}), 8)
    assert len({run(conversion.original, **case)[0].tobytes() for case in cases}) == 8


def test_usual_steps_get_the_usual_inputs(conversion):
    graph = read_model(conversion.put(quantised(STEPS.format("x"), 0.02)).original).graph
    x = next(InputMaker(graph).seeded({"x": batches(32)}, {}))["x"]
    assert 0 <= x.min() < x.max() <= 1


def test_a_fault_after_large_steps_is_seen(conversion):
    conversion.put(quantised(STEPS.format("x"), 1500)).convert("fp16")
    assert conversion.check(x=batches(32)).error is None
    conversion.put(quantised(STEPS.format("x").replace("a =", "b =") + " a = Neg(b)", 1500))
    assert "differs from the original" in conversion.check(x=batches(32)).error


def test_cases_that_all_draw_one_answer_vouch_for_nothing(conversion):
    conversion.put(quantised("h = Sub(x, most) a = Relu(h)", 1)).convert("fp16")
    assert "all draw the same answer" in conversion.check(x=batches(32)).error
    assert conversion.check(conversion.data(x=255 + normal(8, 32)), x=batches(32)).error is None
