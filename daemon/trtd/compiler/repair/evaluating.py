"""Runs a tiny graph, for what only ONNX Runtime knows of its own operators."""

from pathlib import Path

import onnx.parser

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.repair.replacement import Unrepairable
from trtd.runtime.arrays import Array


def ask_runtime(text: str, **inputs: Array) -> Array:
    """`text` is a model in ONNX's text form, whose output is `y`."""
    try:
        return Session(OnnxModel(onnx.parser.parse_model(text), Path())).run(inputs)["y"]
    except CannotRunGraph:
        raise Unrepairable("ONNX Runtime does not run it on this host") from None
