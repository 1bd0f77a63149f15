"""Rewrites what TensorRT refuses into operators that it builds."""
