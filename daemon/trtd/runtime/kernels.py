"""Counts a plan's kernels, from the listing that TensorRT-RTX's compiler leaves in the plan.

The log has the same list, but only with `ProfilingVerbosity.DETAILED`. The plan remembers that
setting, and NVIDIA says that it slows each run. A plan with no such listing gets no figures.
"""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_PROGRAM, _BODY, _END = b"header {\n  version = ", b"\nmain {\n", b"\n}\n"
_INNER = b"accelerators={*}"  # In the header of a program that is one kernel of another.
_STEP = re.compile(rb"^  (\w+)=\{ (?:name=(\S+))?", re.M)
# These work out shapes, order streams, or branch.
_NO_KERNELS = frozenset({b"shape_call", b"signal", b"wait", b"cjmp", b"jmp"})
_FUSED_ATTENTION = re.compile(rb"_\w*mha")  # A name that comes from the model is in quotes.
# What may lie between attention's softmax and its second product.
_BETWEEN = frozenset(
    {"CAST", "DEQUANTIZE", "ELEMENTWISE", "IDENTITY", "QUANTIZE", "SELECT", "SHUFFLE"}
)
_PRODUCTS = frozenset({"EINSUM", "MATRIX_MULTIPLY"})


class KernelCount(NamedTuple):
    kernels: int | None = None
    fused_attention: bool | None = None  # In every block. None if the network has no attention.


def read_kernels(plan: Path, network: Any, profiles: int = 1, weights: int = 0) -> KernelCount:
    """Of the first profile. The plan ends with `weights` bytes, which need not be searched."""
    with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        programs = list(_programs(data, max(len(data) - weights, 0)))
    if not programs:
        return KernelCount()
    steps = _STEP.findall(b"".join(programs[: max(len(programs) // profiles, 1)]))
    names = [name for kind, name in steps if kind not in _NO_KERNELS]
    fused, blocks = sum(bool(_FUSED_ATTENTION.match(name)) for name in names), _attentions(network)
    return KernelCount(len(names), fused >= blocks if fused or blocks else None)


def _programs(data: mmap.mmap, limit: int) -> Iterator[bytes]:
    end = 0
    while (start := data.find(_PROGRAM, end, limit)) >= 0:
        if (body := data.find(_BODY, start)) < 0 or (end := data.find(_END, body)) < 0:
            return
        if data.find(_INNER, start, body) < 0:
            yield data[body:end]


def _attentions(network: Any) -> int:
    """How many products read a softmax, or are attention as one layer."""
    count, weights = 0, set[str]()
    for layer in map(network.get_layer, range(network.num_layers)):
        if (kind := layer.type.name) == "ATTENTION_OUTPUT":
            count += 1
        elif kind == "SOFTMAX":
            weights.add(layer.get_output(0).name)
        elif weights and (kind in _BETWEEN or kind in _PRODUCTS):
            inputs = filter(None, map(layer.get_input, range(layer.num_inputs)))
            if weights.isdisjoint(each.name for each in inputs):
                continue
            if kind in _PRODUCTS:
                count += 1
                weights.clear()
            else:
                weights.add(layer.get_output(0).name)
    return count
