"""Runs a NonZero plan at several sizes, and prints the GPU memory that is held after each."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pycuda.driver as cuda

sys.path.insert(0, sys.argv[1])  # trtd is not installed in the target's interpreter.

from trtd.client import Client

cuda.init()
context = cuda.Device(0).retain_primary_context()


def memory_in_use():
    context.push()
    free, total = cuda.mem_get_info()
    context.pop()
    return total - free


sessions, held = [Client(engines_dir="engines").session(sys.argv[2])], []
for rows in (2, 8, 1, 8):
    x = np.eye(4, rows, dtype="float32").T
    np.testing.assert_array_equal(sessions[0].run({"x": x})["y"], np.nonzero(x))
    held.append(memory_in_use())
with ThreadPoolExecutor(1) as another_thread:
    another_thread.submit(sessions.clear).result()
print(json.dumps([*held, memory_in_use()]))
context.detach()
