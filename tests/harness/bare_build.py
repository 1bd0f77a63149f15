"""A build as a user would script it: bare_build.py MODEL OUT SHAPES_JSON [WORKSPACE_BYTES]"""

import json
import sys
from pathlib import Path

import tensorrt_rtx as trt

LOGGER = trt.Logger(trt.Logger.ERROR)


def build(model, out, shapes, workspace=()):
    builder = trt.Builder(LOGGER)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, LOGGER)
    assert parser.parse_from_file(str(model))
    config = builder.create_builder_config()
    for limit in workspace:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(limit))
    profile = builder.create_optimization_profile()
    for name, bounds in shapes.items():
        profile.set_shape(name, *bounds)
    config.add_optimization_profile(profile)
    Path(out).write_bytes(builder.build_serialized_network(network, config))


if __name__ == "__main__":
    model, out, shapes, *workspace = sys.argv[1:]
    build(model, out, json.loads(shapes), workspace)
