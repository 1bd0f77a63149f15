"""Maxima that memory sets, and an opt that is what is really sent."""

import numpy as np
import onnx
import pytest

from tests.shapes.graphs import graph


def widening(width):
    body = "h = MatMul(x, up) r = Relu(h) y = MatMul(r, down)"
    signature = "(float[batch, 64, 4] x) => (float[batch, 64, 4] y)"
    return graph(signature, body, up=(4, width), down=(width, 4))


def test_a_batch_grows_to_the_budget_and_never_falls_below_the_default(analyse):
    most = [analyse(widening(width))["batch"]["span"][2] for width in (8, 12_000, 12_100, 300_000)]
    assert most == [1024, 128, 128, 8]


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_text_reaches_a_page_before_its_batch_grows(analyse, kind):
    body = "i = Cast<to = 7>(x) y = Gather(words, i)"
    result = analyse(graph(f"({kind}[batch, n] x) => (float[] y)", body, words=(9, 2000)))
    assert [result[axis]["span"][2] for axis in ("batch", "n")] == [16, 4096]


def test_a_new_version_takes_the_batch_in_service_unless_that_needs_far_more(analyse):
    batches = [analyse(widening(12_000), served={"x": [n, 64, 4]})["batch"] for n in (8, 256, 1024)]
    assert [batch["span"][2] for batch in batches] == [128, 256, 128]


@pytest.mark.parametrize(
    ("body", "span"),
    [
        ("s = Unsqueeze(x, one) y = LSTM<hidden_size = 4>(s, w, r)", [1, 2048, 65_536]),
        ("s = Unsqueeze(x, zero) y = LSTM<hidden_size = 4>(s, w, r)", [1, 1, 16_384]),
        ("t = Transpose(x) y = MatMul(x, t)", [1, 256, 8192]),
        ("y = com.microsoft.Inverse(square)", [1, 1, 1024]),
    ],
    ids=["time", "rows", "attention", "rows through an operator of unknown shapes"],
)
def test_a_lone_first_axis_is_what_the_graph_makes_of_it(analyse, body, span):
    body = f"square = Reshape(x, sides) {body}"
    numbers = {"zero": [0], "one": [1], "sides": [-1, 8, 8]}
    model = graph("(float[n, 64] x) => (float[] y)", body, w=(1, 16, 64), r=(1, 16, 4), **numbers)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert analyse(model)["n"]["span"] == span


@pytest.mark.parametrize("first", ["length_dynamic_axes_1", "num_lengths"])
def test_first_axes_that_broadcast_against_each_other_are_one(analyse, first):
    model = graph(
        f"(float[signal_dynamic_axes_1, 80, t] signal, float[{first}] length) => (float[] y)",
        "column = Unsqueeze(length, last) y = Mul(signal, column)",
        last=[1, 2],
    )
    spans = {tuple(p): axis["span"] for axis in analyse(model)["axes"] for p in axis["places"]}
    assert spans["signal", 0] == spans["length", 0] == [1, 1, 256]


@pytest.mark.parametrize(
    ("inputs", "body", "usual"),
    [
        (
            "float[1, 3, h, w] x",
            """c = Conv<strides = [16, 4]>(x, k)
            p = MaxPool<kernel_shape = [3, 1], strides = [3, 1]>(c) y = Squeeze(p, two)""",
            [48, 320],
        ),
        ("float[1, 4, h, w] sample", "y = Relu(sample)", [64, 64]),
        ("float[1, 4, h, w] image", "y = Relu(image)", [224, 224]),
        ("float[1, 1, frames, 257] audio", "y = Relu(audio)", [500]),
    ],
    ids=["a line of text", "a latent", "an image with alpha", "a spectrogram"],
)
def test_opt_is_what_such_a_model_is_sent(analyse, inputs, body, usual):
    model = graph(f"({inputs}) => (float[] y)", body, k=(2, 3, 16, 4), two=[2])
    assert [axis["span"][1] for axis in analyse(model)["axes"]] == usual


def test_a_rotary_table_limits_the_past_and_the_new_tokens(analyse):
    model = graph(
        """(int64[1, sequence] ids, int64[1, total] attention_mask,
        float[1, 1, past, 16] past_key, float[1, 1, past, 16] past_value) => (float[] y)""",
        """x = Gather(words, ids)
        size = Shape<start = 1>(attention_mask) total = Cast<to = 6>(size) last = Sub(total, one)
        y, key, value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,
            do_rotary = 1>(x, , , past_key, past_value, last, total, table, table)""",
        one=np.int32([1]),
        table=(800, 8),
        words=(9, 64),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    result = analyse(model)
    assert result["total"]["span"][2] == 800
    assert "the position table has 800 rows" in result["past"]["reason"]


def test_a_cached_step_takes_one_token_unless_the_engine_in_service_takes_more(analyse):
    model = graph(
        """(int64[1, new] ids, float[1, 1, past, 8] past_key,
        float[1, 1, source, 8] past_encoder_key) => (float[] y)""",
        """e = Gather(words, ids) u = Unsqueeze(e, one) all = Concat<axis = 2>(past_key, u)
        n = Shape<start = 2, end = 3>(all) where = Slice(table, zero, n, zero) k = Add(all, where)
        y = Concat<axis = 2>(k, past_encoder_key)""",
        one=[1],
        zero=[0],
        words=(100, 8),
        table=(448, 8),
    )
    served = {"ids": [1, 112], "past_key": [1, 1, 336, 8]}
    results = analyse(model), analyse(model, served=served)
    assert [(r["new"]["span"][2], r["past"]["span"][2]) for r in results] == [(1, 447), (112, 336)]
