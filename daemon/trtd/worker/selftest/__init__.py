"""The work that `trtd selftest` leaves to children."""

MODEL = "model.onnx"
CALIBRATION = "calibration.npz"
INPUT, IMAGE = "x", (16, 16, 16)
BATCHES = {"min": 1, "opt": 4, "max": 16}
