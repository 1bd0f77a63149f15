"""What TensorRT-RTX's compiler makes of trtd's graphs, and of other converters'.

Run from the checkout: make kernels [ARGS="minilm int8"]

trtd's cell is a real `trtd build` with default settings. The other graphs are given to a bare
builder with the same shapes, and nothing checks their answers. They are kept in .cache/kernels.
Nothing runs on a GPU, so the figures are evidence of speed, and no measure of it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorrt_rtx as trt
from tokenizers import Tokenizer

from benchmarks.accuracy import data
from benchmarks.accuracy.__main__ import SETTINGS, build, link_model
from benchmarks.accuracy.tasks import ZOO
from trtd.runtime.kernels import read_kernels
from trtd.runtime.messages import LOGGER

CACHE = Path(".cache/kernels").absolute()
TOOLS = {"onnxruntime": "ONNX Runtime", "modelopt": "ModelOpt"}
PRECISIONS = ("fp16", "int8", "int8-weights", "fp8", "int4")
SAMPLES, TOKENS = 32, 48
TEXT, IMAGES = ([1, 1], [8, 128], [32, 512]), tuple([n, 3, 224, 224] for n in (1, 8, 32))


class Figures(NamedTuple):
    kernels: int
    fused_attention: bool | None
    activations: int
    size: int

    def __str__(self):
        attention = {True: " fused", False: " unfused", None: ""}[self.fused_attention]
        return f"{self.kernels}{attention}, {self.activations / 1e6:.0f}, {self.size / 1e6:.1f}"


def sentences(names, are_pairs=False):
    tokenizer = Tokenizer.from_file(str(ZOO / "distilbert/tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    texts, arrays = data.prose()[0], np.zeros((3, SAMPLES, TOKENS), np.int64)
    for row, text in enumerate(texts[:SAMPLES]):
        # Every other query is the start of its own passage, so that some pairs match.
        query = " ".join(texts[row + row % 2].split()[:8])
        (found,) = tokenizer.encode_batch([(query, text) if are_pairs else text])
        for place, values in enumerate((found.ids, found.attention_mask, found.type_ids)):
            arrays[place, row, : len(values)] = values[:TOKENS]
    return dict(zip(names, arrays, strict=False))


def pictures():
    return {"input": data.pixels(data.photographs()[0], 224, views=4)[:SAMPLES]}


BERT = ("input_ids", "attention_mask", "token_type_ids")
MODELS = {
    "minilm": (ZOO / "minilm", TEXT, lambda: sentences(BERT)),
    "reranker": (CACHE / "models/reranker", TEXT, lambda: sentences(BERT, are_pairs=True)),
    "resnet18": (ZOO / "resnet18_legacy", IMAGES, pictures),
    "distilbert": (ZOO / "distilbert", TEXT, lambda: sentences(BERT[:2])),
}


def by_trtd(folder, names, shapes, precision):
    span = ", ".join(f"{k} = {v}" for k, v in zip(("min", "opt", "max"), shapes, strict=True))
    profile = "".join(f'inputs."{name}" = {{ {span} }}\n' for name in names)
    settings = SETTINGS[precision].format(samples="samples.npz")
    sidecar = f'[profiles.default]\n{profile}[build]\n{settings}\nverify.data = "samples.npz"'
    if (answer := build(folder, sidecar))["error"]:
        print(answer["error"], file=sys.stderr)
        return "refused"
    found = answer["engines"][0]["manifest"]
    size = found["files"][found["main"]]["size"]
    return Figures(found["kernels"], found["fused_attention"], found["memory"]["activations"], size)


def by_peer(tool, folder, model, shapes, precision):
    if precision == "int8-weights":
        return "no such mode"
    graph = CACHE / "graphs" / f"{model}-{precision}-{tool}" / "model.onnx"
    if not (log := graph.with_name("log")).exists():
        graph.parent.mkdir(parents=True, exist_ok=True)
        files = (folder / "model.onnx", folder / "samples.npz", graph)
        script = Path(__file__).with_name("peers.py")
        command = [ZOO.parent / "venv/bin/python", script, tool, precision, *files]
        environment = os.environ | {"PYTHONPATH": str(CACHE / "modelopt")}
        log.write_bytes(subprocess.run(command, env=environment, capture_output=True).stderr)
    return compiled(graph, shapes, folder / "plan") if graph.exists() else "not converted"


def compiled(graph, shapes, file):
    LOGGER.reset()
    LOGGER.prints_down_to = trt.ILogger.Severity.INTERNAL_ERROR
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, LOGGER), builder.create_optimization_profile()
    if not parser.parse_from_file(str(graph)):
        return "not built"
    for index in range(network.num_inputs):
        profile.set_shape(network.get_input(index).name, *shapes)
    config.add_optimization_profile(profile)
    if "-fp8-" in graph.parent.name:  # As trtd does.
        config.num_compute_capabilities = 3
        for index, name in enumerate(("SM89", "SM120", "SM121")):
            config.set_compute_capability(getattr(trt.ComputeCapability, name), index)
    if not (plan := builder.build_serialized_network(network, config)):
        return "not built"
    size = file.write_bytes(plan)
    return Figures(*read_kernels(file, network), max(LOGGER.memory["Activation"]), size)


def shortfalls(own, peers):
    for field in ("kernels", "activations") if isinstance(own, Figures) else ():
        for tool, other in peers.items():
            # A few bytes of alignment are no difference.
            if isinstance(other, Figures) and getattr(own, field) > 1.005 * getattr(other, field):
                yield f"{field} ({TOOLS[tool]})"


def main(words):
    columns = ("Model", "Precision", "trtd", *TOOLS.values(), "trtd is behind in")
    print("Each cell: kernels and attention, MB of activations, MB of engine\n")
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
    for model in [name for name in MODELS if name in words] or MODELS:
        export, shapes, make_samples = MODELS[model]
        with tempfile.TemporaryDirectory() as temporary:
            link_model(export / "model.onnx", folder := Path(temporary, "models"))
            np.savez(folder / "samples.npz", **(samples := make_samples()))
            for precision in [name for name in PRECISIONS if name in words] or PRECISIONS:
                own = by_trtd(folder, samples, shapes, precision)
                peers = {tool: by_peer(tool, folder, model, shapes, precision) for tool in TOOLS}
                cells = (model, precision, own, *peers.values(), ", ".join(shortfalls(own, peers)))
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
