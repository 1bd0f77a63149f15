"""The models that the GPU kit builds, with their settings and inputs that trtd never saw."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from tests.repair.cases import operators, runtime_forms, structure
from tests.repair.graphs import graph, i64
from trtd.base.precisions import PRECISIONS, Precision

Arrays = dict[str, np.ndarray]

REPAIRS = 12
WORDS, WIDTH, HEADS, POSITIONS = 2000, 256, 4, 128


class Subject(NamedTuple):
    name: str
    precision: Precision
    # It is timed on the first, at its opt shapes. The second has shapes that no check ran.
    feeds: list[Arrays]
    model: onnx.ModelProto
    sidecar: str
    calibration: Arrays | None = None

    def write(self, folder: Path) -> None:
        onnx.save(self.model, folder / f"{self.name}.onnx")
        build = f'[build]\nprecision = "{self.precision}"\n'
        if self.calibration:
            np.savez(folder / f"{self.name}.npz", **self.calibration)
            build += f'calibration = {{ data = "{self.name}.npz" }}\n'
        (folder / f"{self.name}.toml").write_text(build + self.sidecar)


def subjects() -> Iterator[Subject]:
    random = np.random.default_rng(1)

    def tokens(batch: int, length: int = 64) -> Arrays:
        lengths = random.integers(length // 2, length + 1, (batch, 1))
        mask = (np.arange(length) < lengths).astype(np.int64)
        return {"input_ids": random.integers(0, WORDS, (batch, length)), "attention_mask": mask}

    def images(batch: int) -> Arrays:
        return {"pixels": random.standard_normal((batch, 3, 64, 64), np.float32)}

    dims = f"N = [1, 8, 16], T = [1, 64, {POSITIONS}]"
    yield from _in_each_precision("transformer", _transformer(), dims, tokens, tokens(3, 37))
    yield from _in_each_precision("resnet", _resnet(), "N = [1, 8, 16]", images, images(3))
    yield from _repairs()


def _in_each_precision(
    name: str, model: onnx.ModelProto, dims: str, make: Callable[[int], Arrays], odd: Arrays
) -> Iterator[Subject]:
    sidecar = f"[profiles.default]\ndims = {{ {dims} }}"
    for precision, info in PRECISIONS.items():
        calibration = make(32) if info.is_quantised else None
        yield Subject(f"{name}-{precision}", precision, [make(8), odd], model, sidecar, calibration)


def _repairs() -> Iterator[Subject]:
    """Evenly spaced among the graphs that TensorRT refuses, to cover each group of rules."""
    cases = list((structure.CASES | operators.CASES | runtime_forms.CASES).items())
    for name, case in cases[:: len(cases) // REPAIRS][:REPAIRS]:
        lines = ["[profiles.default]"]
        for value in case.model.graph.input:
            dims, opt = value.type.tensor_type.shape.dim, list(case.feed[value.name].shape)
            most = [
                size * (2 if dim.dim_param == "N" else 1)
                for dim, size in zip(dims, opt, strict=True)
            ]
            if any(dim.dim_param for dim in dims):
                shape = f"{{ min = {opt}, opt = {opt}, max = {most} }}"
                lines.append(f"inputs.{json.dumps(value.name)} = {shape}")
        yield Subject(f"repair-{name}", "fp32", [case.feed], case.model, "\n".join(lines))


def _weights(*shape: int, fan_in: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).normal(0, fan_in**-0.5, shape).astype(np.float32)


def _transformer(layers: int = 2) -> onnx.ModelProto:
    weights = {
        "words": _weights(WORDS, WIDTH, fan_in=1, seed=0),
        "places": _weights(POSITIONS, WIDTH, fan_in=1, seed=0),
        "gain": np.ones(WIDTH, np.float32),
        "split": i64(0, 0, HEADS, WIDTH // HEADS),
        "join": i64(0, 0, WIDTH),
        "zero": i64(0),
        "mask_axes": i64(1, 2),
        "one": np.float32(1),
        "masked": np.float32(-1e4),
        "scale": np.float32((WIDTH // HEADS) ** -0.5),
    }
    text = """length = Shape<start=1>(input_ids)  at = Slice(places, zero, length)
        tokens = Gather(words, input_ids)  x0 = Add(tokens, at)
        kept = Cast<to=1>(attention_mask)  dropped = Sub(one, kept)  low = Mul(dropped, masked)
        mask = Unsqueeze(low, mask_axes)"""
    layer = """
        n# = LayerNormalization(x#, gain)
        q# = MatMul(n#, wq#)  qs# = Reshape(q#, split)  qt# = Transpose<perm=[0,2,1,3]>(qs#)
        k# = MatMul(n#, wk#)  ks# = Reshape(k#, split)  kt# = Transpose<perm=[0,2,3,1]>(ks#)
        v# = MatMul(n#, wv#)  vs# = Reshape(v#, split)  vt# = Transpose<perm=[0,2,1,3]>(vs#)
        s# = MatMul(qt#, kt#)  ss# = Mul(s#, scale)  sm# = Add(ss#, mask)  p# = Softmax(sm#)
        a# = MatMul(p#, vt#)  at# = Transpose<perm=[0,2,1,3]>(a#)  aj# = Reshape(at#, join)
        o# = MatMul(aj#, wo#)  r# = Add(x#, o#)  m# = LayerNormalization(r#, gain)
        u# = MatMul(m#, wu#)  g# = Relu(u#)  d# = MatMul(g#, wd#)  x@ = Add(r#, d#)"""
    sizes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {
        "u": (WIDTH, 4 * WIDTH),
        "d": (4 * WIDTH, WIDTH),
    }
    for index in range(layers):
        text += layer.replace("#", str(index)).replace("@", str(index + 1))
        for name, shape in sizes.items():
            weights[f"w{name}{index}"] = _weights(*shape, fan_in=shape[0], seed=len(weights))
    signature = f"(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,{WIDTH}] states)"
    text += f" states = LayerNormalization(x{layers}, gain)"
    return graph(f"{signature} {{ {text} }}", **weights).model


def _resnet(widths: tuple[int, ...] = (32, 64, 128)) -> onnx.ModelProto:
    weights = {"dense": _weights(widths[-1], 100, fan_in=widths[-1], seed=0)}
    stage = """
        a# = Conv<pads=[1,1,1,1], strides=[2,2]>(x#, wa#)  ar# = Relu(a#)
        b# = Conv<pads=[1,1,1,1]>(ar#, wb#)  br# = Relu(b#)
        c# = Conv<pads=[1,1,1,1]>(br#, wc#)  r# = Add(c#, ar#)  x@ = Relu(r#)"""
    text = "x0 = Identity(pixels)"
    for index, (before, width) in enumerate(zip((3, *widths), widths, strict=False)):
        text += stage.replace("#", str(index)).replace("@", str(index + 1))
        for name, channels in (("a", before), ("b", width), ("c", width)):
            shape = (width, channels, 3, 3)
            weights[f"w{name}{index}"] = _weights(*shape, fan_in=5 * channels, seed=len(weights))
    text += f" p = GlobalMaxPool(x{len(widths)})  f = Flatten(p)  scores = MatMul(f, dense)"
    signature = "(float[N,3,64,64] pixels) => (float[N,100] scores)"
    return graph(f"{signature} {{ {text} }}", **weights).model
