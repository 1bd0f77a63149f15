"""Quantises weights per channel, and activations per tensor, to fp8 (E4M3)."""

from trtd.compiler.passes.formats import FP8
from trtd.compiler.passes.quantising import QuantisingPass


class Pass(QuantisingPass):
    format = FP8
