"""Runs an engine as a new server would: consumer.py TRTD_FOLDER ENGINES MODEL INPUTS.npz...

It writes each file's outputs beside it, and prints its times as JSON.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

RUNS = 50


def main(package: str, engines: str, model: str, *files: str) -> None:
    sys.path.append(package)  # The target's interpreter may not have trtd.
    from trtd.client import Client
    from trtd.runtime import device, libraries

    client, feeds = Client(engines_dir=engines), [dict(np.load(file)) for file in files]
    session = client.session(model)
    # Importing TensorRT and starting CUDA cost the same for every engine, so they are not timed.
    libraries.version_of(client.engine(model).manifest["recipe"]["backend"])
    device.Device()

    def seconds() -> float:
        began = time.perf_counter()
        session.run(feeds[0])
        return time.perf_counter() - began

    times = {"first": seconds(), "run": statistics.median(seconds() for _ in range(RUNS))}
    for file, feed in zip(files, feeds, strict=True):
        np.savez(Path(file).with_suffix(".outputs.npz"), **session.run(feed))
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
