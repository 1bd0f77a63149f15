"""Cuts a model into pieces for engines, and pieces that stay on ONNX Runtime.

`cut` runs the steps in turn: simplification, inference, dependence, placement, boundaries, ranges.
"""
