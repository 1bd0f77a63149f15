"""Chooses ranges for a model's dynamic axes, and proves that the graph runs across a range."""
