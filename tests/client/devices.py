"""Runs a session inside a PyCUDA context of the caller's own, and prints the outcome."""

import gc
import json
import sys

import numpy as np
import pycuda.driver as cuda

sys.path.insert(0, sys.argv[1])  # trtd is not installed in the target's interpreter.

from trtd.client import Client, TrtdError

callers, options = json.loads(sys.argv[2])
cuda.init()
context = cuda.Device(callers).make_context()
try:
    client, inputs = Client(engines_dir="engines"), {"x": np.ones((2, 64), np.float32)}
    dropped, kept_until_exit = client.session("a", **options), client.session("a", **options)
    sums = [float(session.run(inputs)["y"].sum()) for session in (dropped, kept_until_exit)]
    del dropped
    gc.collect()
    print(json.dumps([sums, cuda.Context.get_device().name()]))
except TrtdError as error:
    print(json.dumps(str(error)))
finally:
    context.detach()
