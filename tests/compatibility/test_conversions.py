"""Converted graphs keep their structure, and their recipes their keys, until a revision is raised.

Weights and samples are multiples of 1/8, so that calibration is exact on every CPU.
"""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.harness.site import Site, sha256
from tests.precision.graphs import text_model

INT8 = 'precision = "int8"\ncalibration = { data = "samples.npz", method = "%s" }'
SETTINGS = {
    "fp16": 'precision = "fp16"',
    "fp16_exempt": 'precision = "fp16"\nkeep_fp32 = ["first"]',
    "int8": INT8 % "minmax",
    "int8_entropy": INT8 % "entropy",
    "int8_fp16": INT8 % "minmax" + '\nfallback_precision = "fp16"',
    "int8_weights": 'precision = "int8"\nweights_only = true',
}
# The input is not plain rows, on which the first layer would stay in fp32.
DENSE = """g (float[batch, 1, 32] x) => (float[batch, 16] y) {
    [first] h = MatMul(x, w1)
    r = Relu(h)
    f = Flatten(r)
    y = Gemm<transB = 1>(f, w2)
}"""
NESTED = """g (float[batch, 1, 32] x) => (float[batch, 16] y) {
    [first] h = MatMul(x, w1)
    a = local.twice(h)
    yes = Constant<value = bool {1}>()
    r = If(yes) <
        then_branch = t () => (float[batch, 1, 64] o) { o = Relu(a) },
        else_branch = e () => (float[batch, 1, 64] o) { o = Neg(a) }
    >
    f = Flatten(r)
    z = Gemm<transB = 1>(f, w2)
    mask = Constant<value = float {-3.4e38}>()
    y = Max(z, mask)
}
<domain: "local", opset_import: ["" : 17]>
twice (v) => (w) { w = Add(v, v) }"""
GRAPHS = {"opset11": (DENSE, 11), "opset21": (DENSE, 21), "nested": (NESTED, 17)}
# The opset, and the nodes. The gate pairs the tensors of stored graphs by these names.
STRUCTURES = {
    ("opset11", "fp16"): (
        11,
        """
        x@fp16 = Cast(x)
        h@fp16 = MatMul(x@fp16, float16:1436.5)
        r@fp16 = Relu(h@fp16)
        f@fp16 = Flatten(r@fp16)
        y@fp16 = Gemm(f@fp16, float16:718.25)
        y = Cast(y@fp16)
        """,
    ),
    ("opset11", "int8_fp16"): (
        19,
        """
        x@fp16 = Cast(x)
        x@int8@fp16.q = QuantizeLinear(x@fp16, float16:0.0108337, int8:0)
        x@int8@fp16 = DequantizeLinear(x@int8@fp16.q, float16:0.0108337, int8:0)
        w1@int8_axis1@fp16 = DequantizeLinear(int8:132826, float16:0.693359, int8:0)
        h@fp16 = MatMul(x@int8@fp16, w1@int8_axis1@fp16)
        r@fp16 = Relu(h@fp16)
        f@fp16 = Flatten(r@fp16)
        y@fp16 = Gemm(f@fp16, float16:718.25)
        y = Cast(y@fp16)
        """,
    ),
    ("opset21", "fp16_exempt"): (
        21,
        """
        h = MatMul(x, float32:1436.5)
        h@fp16 = Cast(h)
        r@fp16 = Relu(h@fp16)
        f@fp16 = Flatten(r@fp16)
        y@fp16 = Gemm(f@fp16, float16:718.25)
        y = Cast(y@fp16)
        """,
    ),
    ("opset21", "int8_entropy"): (
        21,
        """
        x@int8.q = QuantizeLinear(x, float32:0.0108268, int8:0)
        x@int8 = DequantizeLinear(x@int8.q, float32:0.0108268, int8:0)
        w1@int8_axis1 = DequantizeLinear(int8:132826, float32:0.692913, int8:0)
        h = MatMul(x@int8, w1@int8_axis1)
        r = Relu(h)
        f = Flatten(r)
        y = Gemm(f, float32:718.25)
        """,
    ),
    ("opset21", "int8_weights"): (
        21,
        """
        w1@int8_axis1 = DequantizeLinear(int8:132826, float32:0.692913, int8:0)
        h = MatMul(x, w1@int8_axis1)
        r = Relu(h)
        f = Flatten(r)
        y = Gemm(f, float32:718.25)
        """,
    ),
    ("nested", "fp16"): (
        17,
        """
        x@fp16 = Cast(x)
        h@fp16 = MatMul(x@fp16, float16:1436.5)
        a@fp16 = Add(h@fp16, h@fp16)
        yes = Constant()
        o@12@fp16 = Neg(a@fp16)
        o@12 = Cast(o@12@fp16)
        o@fp16 = Relu(a@fp16)
        o = Cast(o@fp16)
        r = If(yes)
        r@fp16 = Cast(r)
        f@fp16 = Flatten(r@fp16)
        z@fp16 = Gemm(f@fp16, float16:718.25)
        y@fp16 = Max(z@fp16, float16:32768)
        y = Cast(y@fp16)
        """,
    ),
    ("nested", "int8"): (
        19,
        """
        x@int8.q = QuantizeLinear(x, float32:0.0108268, int8:0)
        x@int8 = DequantizeLinear(x@int8.q, float32:0.0108268, int8:0)
        w1@int8_axis1 = DequantizeLinear(int8:132826, float32:0.692913, int8:0)
        h = MatMul(x@int8, w1@int8_axis1)
        a = Add(h, h)
        yes = Constant()
        o@12 = Neg(a)
        o = Relu(a)
        r = If(yes)
        f = Flatten(r)
        z = Gemm(f, float32:718.25)
        mask = Constant()
        y = Max(z, mask)
        """,
    ),
}


def eighths(*shape):
    count = int(np.prod(shape))
    return ((np.arange(count) ** 2 % 23 - 11) / 8).astype(np.float32).reshape(shape)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("conversions") / "site")
    site.configure('[targets.default]\nbackend = "onnxruntime"')
    np.savez(site.models / "samples.npz", x=eighths(16, 1, 32))
    yield site
    site.close()


def convert(site, graph, settings):
    """The manifest of the converted graph, which is an entry of its own, and that graph."""
    name = f"{graph}_{settings}"
    site.drop(f"{name}.onnx", text_model(*GRAPHS[graph], w1=eighths(32, 64), w2=eighths(16, 64)))
    site.drop(f"{name}.toml", f"[build]\n{SETTINGS[settings]}")
    before = set(site.engines.glob(".store/entries/*/*/manifest.json"))
    site.once(name)
    added = set(site.engines.glob(".store/entries/*/*/manifest.json")) - before
    manifests = {path: json.loads(path.read_text()) for path in added}
    (path,) = (path for path in added if manifests[path]["recipe"]["backend"] == "converter")
    return manifests[path], onnx.load(path.with_name("model.onnx"))


def structure(graph):
    """A line for each node: what it makes, and of what. A weight shows its type and its sum."""
    weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}

    def shown(name):
        if name not in weights:
            return name
        return f"{weights[name].dtype}:{np.abs(weights[name].astype(np.float64)).sum():.6g}"

    for node in graph.node:
        for body in sorted(node.attribute, key=lambda each: each.name):
            yield from structure(body.g)
        line = f"{' '.join(node.output)} = {node.op_type}({', '.join(map(shown, node.input))})"
        yield line.replace("__trtd_", "@")


def key_of(manifest, settings):
    """As format 1 defines it: the SHA-256 of the fields that are not at their default."""
    recipe = manifest["recipe"]
    libraries = {"onnx": onnx.__version__}
    given = {"precision": settings.partition("_")[0]}
    if "exempt" in settings:
        given["keep_fp32"] = ["first"]
    if "int8" in settings:
        libraries["onnxruntime"] = recipe["converters"]["onnxruntime"]
    if settings == "int8_fp16":
        given["fallback_precision"] = "fp16"
    if settings == "int8_weights":
        given["weights_only"] = True
    elif "int8" in settings:
        given |= {k: recipe["settings"][k] for k in ("calibration_method", "calibration_data")}
    fields = {"format": 1, "model": recipe["model"], "backend": "converter", "library": ""}
    fields |= {
        "settings": given,
        "converters": {"trtd": "4" if "int8" in settings else "3", **libraries},
    }
    return sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


@pytest.mark.parametrize(("graph", "settings"), STRUCTURES)
def test_a_converted_graph_keeps_its_structure_and_its_key(converted, graph, settings):
    manifest, model = convert(converted, graph, settings)

    opset, lines = STRUCTURES[graph, settings]
    assert {each.domain: each.version for each in model.opset_import}[""] == opset
    assert list(structure(model.graph)) == [line.strip() for line in lines.strip().splitlines()]
    assert manifest["key"] == key_of(manifest, settings)
