"""The sample model of `trtd selftest`, and running it through `trtd.client` as a consumer would."""

from __future__ import annotations

import importlib
from pathlib import Path

from trtd.runtime import protocol
from trtd.runtime.failures import Refused

MODEL = "model.onnx"
CALIBRATION = "calibration.npz"
INPUT, IMAGE = "x", (16, 16, 16)
BATCHES = {"min": 1, "opt": 4, "max": 16}


def run_session(request: protocol.SessionRequest) -> None:
    from trtd.runtime.arrays import load_arrays, save_arrays

    client = importlib.import_module("trtd.client")  # It is in a higher layer.
    try:
        session = client.Client(engines_dir=request["engines"]).session(request["model"])
        for case in sorted(Path(protocol.SAMPLES).glob("*.inputs.npz")):
            outputs = session.run(load_arrays(case))
            save_arrays(case.with_name(case.name.replace("inputs", "actual")), outputs)
    except client.TrtdError as error:
        raise Refused(str(error)) from None
