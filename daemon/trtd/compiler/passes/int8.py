"""Quantises weights per channel, and activations per tensor, to int8."""

from trtd.compiler.passes.formats import INT8
from trtd.compiler.passes.quantising import QuantisingPass


class Pass(QuantisingPass):
    format = INT8
