"""Samples in each form, and the way that they take from `models_dir` to a worker."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from tests.harness.models import INT64, model_of, tensor
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.samples.dataset import Dataset
from trtd.config.schema import Config, TargetConfig
from trtd.models.discovery import ModelFile
from trtd.models.reader import read_model
from trtd.models.snapshots import copy_samples

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cat", "sat", "on", "mat", "café"]
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "added_tokens": [],
        "padding": {
            "strategy": {"Fixed": 16},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: id for id, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
)


def taking(*inputs):
    """A model that only declares these inputs."""
    node = helper.make_node("Identity", [inputs[0].name], ["y"])
    return model_of([node], inputs, [helper.make_value_info("y", inputs[0].type)])


def text_model(shape=("batch", "sequence")):
    random = np.random.default_rng(0)
    weights = {
        "table": random.normal(size=(len(WORDS), 32)).astype(np.float32),
        "w": random.normal(size=(32, 32)).astype(np.float32),
    }
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["embedded"]),
        helper.make_node("MatMul", ["embedded", "w"], ["y"]),
    ]
    inputs = [tensor("input_ids", shape, INT64)]
    return model_of(nodes, inputs, [tensor("y", [*shape, 32])], weights)


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read(site, **settings):
    """What the daemon makes of `a.onnx`."""
    config = Config(
        site.models, site.engines, site.state, targets={"default": TargetConfig()}, **settings
    )
    return read_model(config, ModelFile("a", "a.onnx"), {})


def put(site, model, data, files, sidecar=""):
    site.drop("a.onnx", model)
    site.drop("a.toml", f"[build]\nverify.data = {json.dumps(data)}\n{sidecar}")
    for name, content in files.items():
        site.drop(name, content)
    return site


def digest(site):
    (source,) = read(site).outcome.data.values()
    return source.sha256


def snapshot(site):
    model = read(site).outcome
    (source,) = model.data.values()
    copy_samples(source, model.allowed, copy := Path(tempfile.mkdtemp(dir=site.root), "data"))
    return copy


def dataset(site):
    inputs = model_inputs(ir.from_proto(onnx.load(site.models / "a.onnx").graph))
    return Dataset.open(snapshot(site), inputs, "the sample data")
