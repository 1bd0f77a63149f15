# ruff: noqa: F401
"""A stand-in for TensorRT, which an Interpreter installs under either of the real names.

Every public name is one that the real bindings have; all else starts with an underscore. Classes
declare __slots__, so that a misspelt attribute raises as it does under pybind11. Log messages are
in the real library's words where those are known, as the product has to recognise some of them.
"""

from ._builder import Builder
from ._callbacks import ILogger, IOutputAllocator, IProgressMonitor, IStreamWriter, Logger
from ._config import IBuilderConfig, IOptimizationProfile
from ._context import IExecutionContext
from ._enums import (
    BuilderFlag,
    DataType,
    ErrorCode,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    TacticSource,
    TensorIOMode,
    TensorLocation,
)
from ._machine import API as _API
from ._machine import IS_RTX as _IS_RTX
from ._machine import VERSION as _VERSION
from ._machine import dotted as _dotted
from ._network import INetworkDefinition, ITensor
from ._parser import OnnxParser, ParserError
from ._plugins import (
    IPluginCreatorV3One,
    IPluginRegistry,
    PluginFieldCollection,
    get_plugin_registry,
    init_libnvinfer_plugins,
)
from ._runtime import ICudaEngine, Runtime
from ._timing_cache import ITimingCache
from ._values import Dims, IHostMemory, nptype

__version__ = _dotted(_VERSION)

if _IS_RTX:
    from ._enums import ComputeCapability, DynamicShapesKernelSpecializationStrategy
    from ._kernels import IRuntimeCache, IRuntimeConfig
else:
    del ICudaEngine.create_runtime_config
    del IBuilderConfig.num_compute_capabilities, IBuilderConfig.set_compute_capability
if _API < (10, 13):
    del IStreamWriter, Builder.build_serialized_network_to_stream
