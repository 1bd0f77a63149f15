"""TensorRT and the GPU, and the entry point of every child.

It runs in a consumer's interpreter, so it keeps to Python 3.10 and needs only TensorRT and NumPy.
"""
