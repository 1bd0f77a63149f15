"""Exports a reranker, in the exporters' environment."""

from functools import partial
from pathlib import Path

from benchmarks.zoo.exports import export_all, optimum

if __name__ == "__main__":
    export = partial(optimum, "cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification")
    export_all({"reranker": export}, Path(".cache/kernels/models"), [])
