"""Loads a slot's engine and runs it once, and then each that replaces it: python consumer.py SLOT

It needs the TensorRT that built the engine, and nothing of trtd. To run the engine it needs PyCUDA.
"""

import json
import sys
import time
from pathlib import Path

try:
    import tensorrt as trt
except ImportError:
    import tensorrt_rtx as trt

try:
    import numpy as np
    import pycuda.autoprimaryctx  # noqa: F401  (Makes the first GPU's context current.)
    import pycuda.driver as cuda
except ImportError:
    cuda = None


def load(runtime: trt.Runtime, entry: Path, manifest: dict) -> trt.ICudaEngine:
    engine = runtime.deserialize_cuda_engine((entry / manifest["main"]).read_bytes())
    if engine is None:
        recipe = manifest["recipe"]
        raise RuntimeError(f"it needs a GPU, and {recipe['backend']} {recipe['library']}")
    return engine


def example_inputs(manifest: dict) -> dict:
    """Zeros, at the shapes that the engine was tuned for."""
    inputs = {}
    for each in manifest["inputs"]:
        shape = each["range"]["opt"] if each["range"] else each["shape"]
        inputs[each["name"]] = array = np.zeros(shape, each["dtype"])
        if each["values"]:
            array.flat = each["values"]["opt"]
    return inputs


def infer(engine: trt.ICudaEngine, manifest: dict, inputs: dict) -> dict:
    context, stream, buffers = engine.create_execution_context(), cuda.Stream(), {}
    if context is None:
        raise RuntimeError("TensorRT could not prepare to run it")

    def bind(name: str, array: np.ndarray) -> None:
        if engine.get_tensor_location(name) == trt.TensorLocation.HOST:  # A shape tensor.
            context.set_tensor_address(name, array.ctypes.data)
        else:
            buffers[name] = cuda.mem_alloc(max(array.nbytes, 1))
            cuda.memcpy_htod(buffers[name], array)
            context.set_tensor_address(name, int(buffers[name]))

    for name, array in inputs.items():
        context.set_input_shape(name, array.shape)
        bind(name, array)
    outputs = {}
    for each in manifest["outputs"]:
        if -1 in (shape := list(context.get_tensor_shape(each["name"]))):
            raise RuntimeError(f"the size of {each['name']} depends on the data: use trtd.client")
        outputs[each["name"]] = np.empty(shape, each["dtype"])
        bind(each["name"], outputs[each["name"]])
    if not context.execute_async_v3(stream.handle):
        raise RuntimeError("TensorRT could not run it")
    stream.synchronize()
    for name in outputs.keys() & buffers.keys():
        cuda.memcpy_dtoh(outputs[name], buffers[name])
    return outputs


def follow(slot: Path) -> None:
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")  # Some operators, such as RoiAlign, are plugins.
    runtime = trt.Runtime(logger)  # It must outlive its engines.
    tried = None
    while True:
        # Resolved once, so that both files are of the same entry.
        entry = slot.resolve()
        if entry != tried:
            tried = entry
            try:
                manifest = json.loads((entry / "manifest.json").read_text())
                engine = load(runtime, entry, manifest)
                names = map(engine.get_tensor_name, range(engine.num_io_tensors))
                print("loaded an engine with", *names, flush=True)
                if cuda:
                    for name, array in infer(engine, manifest, example_inputs(manifest)).items():
                        print(f"ran it: {name} has the shape {array.shape}", flush=True)
                else:
                    print("PyCUDA is not installed, so it was not run", flush=True)
            except (OSError, RuntimeError) as error:  # A server goes on with the engine it has.
                print(f"cannot load {slot}: {error}", file=sys.stderr)
        time.sleep(0.5)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    follow(Path(sys.argv[1]))
