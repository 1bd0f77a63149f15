"""Judges a converted graph, a repair or an engine against the original model."""
