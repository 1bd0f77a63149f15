"""The ranges of inputs whose values are sizes."""

import textwrap

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.shapes import graphs
from trtd.client import Client, NoEngine, TrtdError
from trtd.compiler.graph.size_inputs import whole_number_floats
from trtd.compiler.shapes.values import choose_values


def chosen(folder, signature, body, axes=(), **weights):
    onnx.save(graphs.graph(f"({signature}) => (float[] y)", body, **weights), folder / "a.onnx")
    blank = {"values": {}, "fixed": {}, "facts": {}, "data": None, "encoder": None}
    axes = [{"input": "x", "position": n, "name": a, "span": None, "sum": None} for n, a in axes]
    return choose_values({"model": str(folder / "a.onnx"), "axes": axes, **blank}, ())


RESIZE = 'size = Concat<axis = 0>(first, n) y = Resize<mode = "linear">(x, , , size)'
KINDS = {
    "image": ("float[1,1,8,8] x, int64[2] n", RESIZE, [[1, 1], [1024, 1024], [4096, 4096]]),
    "top": ("float[1,50] x, int64[1] n", "y, at = TopK(x, n)", [[1], [10], [50]]),
    "end": ("float[1,50] x, int64[1] n", "y = Slice(x, zero, n, one)", [[1], [50], [50]]),
    "window": (
        "float[1,50] x, int64[1] n",
        "end = Add(n, eight) part = Slice(x, n, end, one) y = MatMul(part, w)",
        [[0], [0], [42]],
    ),
    "offset": (
        "float[1,50] x, int64[1] n",
        "a = Slice(x, zero, n, one) b = Slice(x, n, far, one) y = Concat<axis = 1>(b, a)",
        [[0], [50], [50]],
    ),
    "length": ("float[1] x, int64[1] n", "y = Expand(x, n)", [[1], [128], [4096]]),
    "multiplied": (
        "float[1] x, int64[1] n",
        "m = Mul(n, eight) y = Expand(x, m)",
        [[1], [16], [512]],
    ),
    "padded to": (
        "float[1,50] x, int64[1] n",
        "d = Sub(n, eight) p = Concat<axis = 0>(zero, zero, zero, d) y = Pad(x, p)",
        [[1], [128], [4096]],
    ),
    "product": ("float[12] x, int64[2] n", "y = Reshape(x, n)", None),
    "no size": ("float[4] x, int64[1] n", "y = Gather(x, n)", None),
    "data too": (
        "float[4] x, int64[1] n",
        "a = ArgMax(x) m = Add(a, n) y = Slice(x, zero, m)",
        None,
    ),
}


@pytest.mark.parametrize(("signature", "body", "bounds"), KINDS.values(), ids=KINDS)
def test_a_value_gets_the_range_of_what_it_sizes(tmp_path, signature, body, bounds):
    weights = {"first": [1, 1], "zero": [0], "one": [1], "eight": [8], "far": [99], "w": (8, 2)}
    found = chosen(tmp_path, signature, body, **weights).values
    assert ([*found["n"].values()] if found else None) == bounds


def test_an_offset_into_a_table_shares_its_rows_with_the_length(tmp_path):
    body = """t = Shape<start = 1, end = 2>(x) end = Add(n, t) p = Slice(table, n, end, one)
        y = Add(x, p)"""
    signature = "float[1, length, 2] x, int64[1] n"
    found = chosen(tmp_path, signature, body, [(1, "length")], one=[1], table=(1, 5000, 2))
    assert (found.values["n"]["max"], found.axes[0]["span"][2]) == ([4095], 905)


def test_an_axis_is_as_short_as_the_least_values_allow(tmp_path):
    body = "sizes = Concat<axis = 0>(one, n, rest) y = Reshape(x, sizes)"
    signature = "float[1, length, 8] x, int64[2] n"
    found = chosen(tmp_path, signature, body, [(1, "length")], one=[1], rest=[-1])
    assert (found.values["n"]["min"], found.axes[0]["span"][0]) == ([1, 1], 1)


def test_the_largest_values_and_the_largest_batch_fit_in_memory_together(tmp_path):
    body = f"shape = Shape(x) first = Slice(shape, zero, two) {RESIZE}"
    signature = "float[batch, 64, 8, 8] x, int64[2] n"
    found = chosen(tmp_path, signature, body, [(0, "batch")], zero=[0], two=[2])
    (batch,), most = found.axes, found.values["n"]["max"]
    assert most[0] >= 1000
    assert batch["span"][2] * 64 * np.prod(most) * 4 <= 2.01 * 2**30


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("i = Cast<to = 7>(n) y = Expand(x, i)", ["n"]),
        ("m = Mul(n, n) i = Cast<to = 7>(m) y = Expand(x, i)", []),
        ("y = Resize(x, , n)", []),
    ],
)
def test_a_float_is_a_size_only_if_it_is_taken_as_it_is(body, found):
    model = graphs.graph("(float[1, 1] x, float[2] n) => (float[] y)", body)
    assert whole_number_floats(ir.from_proto(model).graph) == found


def test_a_size_builds_unasked_as_an_integer_and_after_its_cure_as_a_float(site):
    for name, dtype in (("whole", "int64"), ("real", "float")):
        signature = f"(float[1, 1, 8, 8] x, {dtype}[2] given) => (float[1, 1, h, w] y)"
        body = f"n = Cast<to = 7>(given) {RESIZE}"
        site.drop(f"{name}.onnx", graphs.graph(signature, body, first=[1, 1]))
    site.once(expect=1)
    site.drop("real.toml", textwrap.dedent(site.row("real")["error"].partition("\n")[2]))
    assert site.once() == 1

    client = Client(site.config)
    for name in ("whole", "real"):
        size = client.engine(name, values={"given": (480.0, 640.0)}).manifest["inputs"][1]
        assert (size["dtype"], size["is_shape_tensor"]) == ("int64", True)
        with pytest.raises(NoEngine, match=r"given=1\.\.4096,1\.\.4096"):
            client.engine(name, values={"given": (480, 5000)})
    x = np.ones((1, 1, 8, 8), np.float32)
    with pytest.raises(TrtdError, match="Give whole numbers"):
        client.session("real").run({"x": x, "given": np.float32([4.5, 3])})
