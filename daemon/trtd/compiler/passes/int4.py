"""Quantises the weights of matrix products to int4, in blocks."""

from trtd.compiler.passes.formats import INT4
from trtd.compiler.passes.quantising import QuantisingPass


class Pass(QuantisingPass):
    format = INT4
