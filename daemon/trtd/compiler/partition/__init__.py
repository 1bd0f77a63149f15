"""Cuts a model into pieces for engines, and pieces that stay on ONNX Runtime.

`cut` runs the steps in turn: preparing, dependence, placement, boundaries, extraction, ranges.
"""
