"""Loads a slot's engine, and then each one that replaces it: python consumer.py SLOT

It needs the TensorRT that built the engine, and nothing of trtd.
"""

import json
import sys
import time
from pathlib import Path

try:
    import tensorrt as trt
except ImportError:
    import tensorrt_rtx as trt


def load(runtime: trt.Runtime, entry: Path) -> trt.ICudaEngine:
    manifest = json.loads((entry / "manifest.json").read_text())
    engine = runtime.deserialize_cuda_engine((entry / manifest["main"]).read_bytes())
    if engine is None:
        recipe = manifest["recipe"]
        raise RuntimeError(f"it needs a GPU, and {recipe['backend']} {recipe['library']}")
    return engine


def follow(slot: Path) -> None:
    logger = trt.Logger(trt.Logger.WARNING)
    runtime = trt.Runtime(logger)  # It must outlive its engines.
    tried = None
    while True:
        # Resolved once, so that both files are of the same entry.
        entry = slot.resolve()
        if entry != tried:
            tried = entry
            try:
                engine = load(runtime, entry)
            except (OSError, RuntimeError) as error:  # A server goes on with the engine it has.
                print(f"cannot load {slot}: {error}", file=sys.stderr)
            else:
                names = map(engine.get_tensor_name, range(engine.num_io_tensors))
                print("loaded an engine with", *names, flush=True)
        time.sleep(0.5)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    follow(Path(sys.argv[1]))
