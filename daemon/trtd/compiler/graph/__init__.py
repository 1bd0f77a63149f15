"""Loads, walks, runs and slices ONNX graphs, in trtd's own interpreter."""

import os

# Otherwise importing ONNX Runtime starts an uploader, and writes a device id in the user's home.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
