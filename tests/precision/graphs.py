"""Models to convert: small ones that each show one hazard, and real ones with trained weights."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, parser

from tests.harness.downloads import download


def text_model(text: str, opset: int = 17, **weights: np.ndarray) -> onnx.ModelProto:
    """A model from ONNX's text syntax, with further initializers."""
    imports = f'"" : {opset}, "local" : 1' if "local." in text else f'"" : {opset}'
    model = parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(values, name) for name, values in weights.items()
    )
    return model


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def normalised_rows(columns: int = 32) -> str:
    """Nodes that give `rows`: x as it is, but through a norm, since raw rows stay in fp32."""
    ones, zeros = (f"float[{columns}] {{{', '.join(digit * columns)}}}" for digit in "10")
    return f"""unit = Constant<value = {ones}>() origin = Constant<value = {zeros}>()
        rows = BatchNormalization<epsilon = 0.0, momentum = 1.0>(x, unit, origin, origin, unit)"""


def dense_model(opset: int = 17) -> onnx.ModelProto:
    """Two layers, "first" and "second", from x[batch, 32] to y[batch, 16]."""
    return text_model(
        f"""dense (float[batch, 32] x) => (float[batch, 16] y) {{
            {normalised_rows()}
            [first] h = MatMul(rows, w1)
            [relu] r = Relu(h)
            [second] y = Gemm<transB = 1>(r, w2)
        }}""",
        opset,
        w1=normal(32, 64),
        w2=normal(16, 64, seed=1),
    )


def overflowing_model() -> onnx.ModelProto:
    """Products of x[batch, 16] pass 65,504 at node "product", though no weight or output does."""
    return text_model(
        """overflowing (float[batch, 16] x) => (float[batch, 16] y) {
            t = Tanh(x)
            [project] h = MatMul(t, w)
            [gate] g = Relu(h)
            [product] s = Mul(h, g)
            [mean] m = ReduceMean<axes = [1]>(s)
            [root] r = Sqrt(m)
            [join] y = Add(h, r)
        }""",
        w=400 * normal(16, 16),
    )


def outlier_model(sensitive=(1,), count=4) -> onnx.ModelProto:
    """Layers "layer0" and so on, from x[batch, 32] to y[batch, 32].

    One input of each sensitive layer is so large that int8 leaves the others no steps.
    """
    lines, weights = [], {}
    for index in range(count):
        source, target = f"h{index}" if index else "x", f"h{index + 1}"
        gains = np.ones(32, np.float32)
        gains[0] = 500 if index in sensitive else 1
        matrix = np.linalg.qr(normal(32, 32, seed=index))[0]
        weights |= {f"g{index}": gains, f"w{index}": matrix / gains[:, None]}
        lines += [f"s{index} = Mul({source}, g{index})"]
        lines += [f"[layer{index}] {target} = MatMul(s{index}, w{index})"]
    body = "\n".join([*lines, f"y = Identity(h{count})"])
    return text_model(f"g (float[batch, 32] x) => (float[batch, 32] y) {{ {body} }}", **weights)


def trained_convnet(path: Path) -> Path:
    """Write ResNet-18 with its ImageNet weights: pixels[batch, 3, 224, 224] to logits."""
    weights = _read_safetensors(download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = []
    initializers = {name: weights[name] for name in ("fc.weight", "fc.bias")}

    def add(op: str, name: str, *inputs: str, **settings: object) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name=name, **settings))
        return name

    def conv(source: str, name: str, norm: str, stride: int) -> str:
        """With its batch norm folded in, as exporters do."""
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        kernel = weights[f"{name}.weight"] * gain[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        parameters = {f"{name}.weight": kernel, f"{name}.bias": bias}
        initializers.update(parameters)
        pads = [kernel.shape[-1] // 2] * 4
        return add("Conv", name, source, *parameters, strides=[stride] * 2, pads=pads)

    x = add("Relu", "act1", conv("pixels", "conv1", "bn1", 2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = conv(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1)
        y = conv(add("Relu", f"{block}.act1", y), f"{block}.conv2", f"{block}.bn2", 1)
        if shrinks:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = add("Relu", f"{block}.act2", add("Add", f"{block}.add", x, y))
    x = add("Flatten", "features", add("GlobalAveragePool", "pool", x))
    add("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(values, name) for name, values in initializers.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
    return path


def image_samples(n: int) -> dict[str, np.ndarray]:
    """Data for `trained_convnet`, to pass to `numpy.savez(path, **samples)`.

    Overlapping discs of all sizes, which have the edges and flat areas of photographs.
    """
    random = np.random.default_rng(0)
    rows, columns = np.mgrid[:224, :224]
    images = np.zeros((n, 3, 224, 224), np.float32)
    for image in images:
        for radius in np.geomspace(200, 4, 60):
            row, column = random.uniform(0, 224, 2)
            inside = (rows - row) ** 2 + (columns - column) ** 2 < radius**2
            image[:, inside] = random.uniform(-1.5, 1.5) + random.normal(0, 0.4, (3, 1))
        image += random.normal(0, 0.05, image.shape)
    return {"pixels": images}


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The fp32 tensors of a file: an 8-byte length, a JSON index of that length, then the data."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    data = memoryview(content)[start:]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])
        for name, entry in json.loads(content[8:start]).items()
        if entry.get("dtype") == "F32"
    }
