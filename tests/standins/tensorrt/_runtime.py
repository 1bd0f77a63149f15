"""Loading a plan, and asking the engine about its inputs and outputs."""

from ._callbacks import ILogger, Refusal
from ._context import IExecutionContext
from ._enums import DataType, TensorIOMode, TensorLocation
from ._journal import recorded
from ._kernels import IRuntimeConfig
from ._machine import IS_RTX, BoundToDevice, Gpu, open_gpu
from ._plan import Plan, check_loadable, read_plan
from ._values import Dims, expect

_OTHER_MODEL = (
    "Using an engine plan file across different models of devices is not recommended "
    "and is likely to affect performance or even cause errors."
)


class ICudaEngine(BoundToDevice):
    __slots__ = ("_gpu", "_logger", "_plan", "_tensors")

    def __init__(self, logger: ILogger, gpu: Gpu, plan: Plan) -> None:
        super().__init__()
        self._logger, self._gpu, self._plan = logger, gpu, plan
        self._tensors = {tensor.name: tensor for tensor in plan.tensors}

    @property
    def num_io_tensors(self) -> int:
        return len(self._plan.tensors)

    def get_tensor_name(self, index: int) -> str:
        return self._plan.tensors[index].name

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        if name not in self._tensors:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if self._tensors[name].is_input else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name: str) -> DataType:
        return DataType.__members__[self._tensors[name].dtype]

    def get_tensor_shape(self, name: str) -> Dims:
        return Dims(self._tensors[name].shape)

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def is_shape_inference_io(self, name: str) -> bool:
        return self._tensors[name].is_shape_tensor

    def create_runtime_config(self) -> IRuntimeConfig:
        return IRuntimeConfig(self._logger, self._gpu)

    def create_execution_context(self, runtime_config=None) -> IExecutionContext | None:
        try:
            if self._is_elsewhere():
                raise Refusal(1, "Cuda Runtime (invalid resource handle)")
            if IS_RTX:
                runtime_config = runtime_config or self.create_runtime_config()
                expect(runtime_config, IRuntimeConfig)._compile(self._plan.digest)
        except Refusal as refusal:
            self._logger._error("ICudaEngine::createExecutionContext", *refusal.args)
            return None
        return IExecutionContext(self._logger, self._gpu, self._plan, runtime_config)


class Runtime(BoundToDevice):
    __slots__ = ("_gpu", "_logger", "engine_host_code_allowed")

    def __init__(self, logger: ILogger) -> None:
        self._logger = expect(logger, ILogger)
        self._gpu = open_gpu(logger, "createInferRuntime")
        super().__init__()
        self.engine_host_code_allowed = False

    def deserialize_cuda_engine(self, serialized_engine) -> ICudaEngine | None:
        serialized = memoryview(serialized_engine).tobytes()
        self._gpu = open_gpu(self._logger, "IRuntime::deserializeCudaEngine")
        with recorded("load", self._gpu, model=None) as call:
            try:
                plan = read_plan(serialized)
                call["model"] = plan.digest
                check_loadable(plan, self._gpu, self.engine_host_code_allowed)
            except Refusal as refusal:
                self._logger._error("IRuntime::deserializeCudaEngine", *refusal.args)
                return None
            portable = IS_RTX or plan.settings["hardware_compatibility"] != "NONE"
            if not portable and plan.gpu.name != self._gpu.name:
                self._logger._say(ILogger.WARNING, _OTHER_MODEL)
            call["ok"] = True
            return ICudaEngine(self._logger, self._gpu, plan)
