"""Prints what the worker does to a builder's configuration under the real TensorRT bindings.

Their library here cannot make a configuration, so a mock with the real class's names takes it.
"""

import json
import sys
from unittest import mock

import tensorrt as trt

from trtd.runtime import builder, loaded_plan, plans  # noqa: F401  (they subclass it)

config = mock.NonCallableMock(spec_set=trt.IBuilderConfig)
config.get_tactic_sources.return_value = 1 << int(trt.TacticSource.JIT_CONVOLUTIONS)
builder.apply_settings(config, {"settings": json.loads(sys.argv[1]), "host": {}})
calls = [[call[0], *map(str, call.args)] for call in config.method_calls]
levels = [config.builder_optimization_level, str(config.hardware_compatibility_level)]
print(json.dumps([*calls, levels]))
