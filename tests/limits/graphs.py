"""Tiny models that ask for any amount of time or memory."""

import onnx.parser

_HEADER = '<ir_version: 9, opset_import: ["": 18, "f": 1]>\n'
_FUNCTION = '<domain: "f", opset_import: ["": 18, "f": 1]>'


def parsed(text):
    return onnx.parser.parse_model(_HEADER + text)


def endless(shape="batch, 4", factor=1, then="y = Relu(z)"):
    return parsed(f"""g (float[{shape}] x) => (float[{shape}] y)
        <bool always = {{1}}, float factor = {{{factor}}}, float[2, 2] w = {{1, 2, 3, 4}}> {{
        z = Loop("", always, x) <body = body (int64 step, bool go, float[{shape}] before)
            => (bool goes, float[{shape}] after) {{
            goes = Identity(go) after = Mul(before, factor) }}>
        {then} }}""")


def calling(depth, body, main="y = f.F0(x)", last="b = Relu(a)", attributes=""):
    """`body` is that of each function, with NEXT for the one that it calls."""
    bodies = [*(body.replace("NEXT", f"f.F{n + 1}") for n in range(depth)), last]
    functions = (
        f"{_FUNCTION} F{n} {attributes} (a) => (b) {{ {b} }}" for n, b in enumerate(bodies)
    )
    return parsed("\n".join([f"g (float[2] x) => (float[2] y) {{ {main} }}", *functions]))


def feeding_det(maker, constants):
    """`maker` gives `c`, a batch of matrices. TensorRT has no Det, and a repair does."""
    return parsed(f"""g (float[2, 2] x) => (float[2, 2] y) <{constants}> {{
        {maker} d = Det(c) s = ReduceSum<keepdims = 0>(d) y = Add(x, s) }}""")
