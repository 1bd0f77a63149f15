"""Execution: ONNX Runtime computes, from and into the memory that the caller has bound.

A buffer that is too small, or on the wrong side of the bus, is a logged error here. On a GPU it
would be a crash or a wrong answer.
"""

import ctypes
import math
import operator

from ._callbacks import ILogger, IOutputAllocator, Refusal, call_back
from ._enums import DataType
from ._journal import misbehaves, recorded
from ._machine import BoundToDevice, Gpu, device_bytes_from, fault_kernel
from ._network import Tensor
from ._plan import Plan
from ._values import Dims, expect, nptype

_ALIGNMENT = 256


class IExecutionContext(BoundToDevice):
    __slots__ = (
        "_addresses",
        "_allocators",
        "_gpu",
        "_is_specialised",
        "_kept",
        "_kernels",
        "_logger",
        "_plan",
        "_profile",
        "_session",
        "_shapes",
    )  # fmt: skip

    def __init__(self, logger: ILogger, gpu: Gpu, plan: Plan, kernels=None) -> None:
        from ._graphs import open_session

        super().__init__()
        self._logger, self._gpu, self._plan = logger, gpu, plan
        self._session = open_session(plan.model)
        self._shapes = {tensor.name: tensor.shape for tensor in self._inputs()}
        self._addresses = {tensor.name: 0 for tensor in plan.tensors}
        self._allocators: dict[str, IOutputAllocator] = {}
        self._kept: list[IOutputAllocator] = []  # The real bindings never let one go.
        self._profile = plan.settings
        self._kernels, self._is_specialised = kernels, False

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        operator.index(stream_handle)
        profiles = [self._plan.settings, *self._plan.settings.get("more_profiles", ())]
        if not 0 <= profile_index < len(profiles):
            text = "Parameter check failed, condition: profileIndex < getNbOptimizationProfiles()."
            self._logger._error("IExecutionContext::setOptimizationProfileAsync", 3, text)
            return False
        self._profile = profiles[profile_index]
        self._shapes = {tensor.name: tensor.shape for tensor in self._inputs()}
        return True

    def set_input_shape(self, name: str, shape) -> bool:
        sizes = list(Dims(shape))
        bounds = self._profile["shapes"].get(name)
        if name in self._shapes and _within(sizes, bounds or [self._shapes[name]]):
            self._shapes[name] = sizes
            return True
        text = f"Set dimension {sizes} for {name} does not satisfy any optimization profiles."
        self._logger._error("IExecutionContext::setInputShape", 3, text)
        return False

    def set_tensor_address(self, name: str, memory: int) -> bool:
        if name in self._addresses:
            self._addresses[name] = int(memory)
        return name in self._addresses

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator) -> bool:
        self._allocators[name] = expect(output_allocator, IOutputAllocator)
        self._kept.append(output_allocator)
        return name in self._addresses

    def infer_shapes(self) -> list[str]:
        """The inputs that still lack a shape or, being shape tensors, an address."""
        missing = self._unspecified()
        if not missing and self._rehearse() is None:
            raise RuntimeError("infer_shapes error code: -1")
        return missing

    def get_tensor_shape(self, name: str) -> Dims:
        if name in self._shapes:
            return Dims(self._shapes[name])
        tensor = next(tensor for tensor in self._plan.tensors if tensor.name == name)
        outputs = None if tensor.is_data_dependent or self._unspecified() else self._rehearse()
        return Dims(tensor.shape if outputs is None else outputs[name].shape)

    def execute_async_v3(self, stream_handle: int) -> bool:
        stream = operator.index(stream_handle)
        with recorded("execute", self._gpu, model=self._plan.digest, shapes=self._shapes) as call:
            try:
                if missing := self._unspecified():
                    raise Refusal(3, f"Not all shapes are specified: {', '.join(missing)}")
                self._launch()
                outputs = self._run({tensor.name: self._read(tensor) for tensor in self._inputs()})
                for tensor in self._plan.tensors:
                    if not tensor.is_input:
                        self._write(tensor, outputs[tensor.name], stream)
                call["ok"] = True
            except Refusal as refusal:
                self._logger._error("IExecutionContext::enqueueV3", *refusal.args)
            return call["ok"]

    def _launch(self) -> None:
        if self._is_elsewhere():
            raise Refusal(1, "Cuda Runtime (invalid resource handle)")
        if self._kernels:
            self._is_specialised = self._kernels._specialise(self._plan.digest, self._shapes)
        if misbehaves("illegal_access"):
            raise Refusal(1, "Cuda Runtime (an illegal memory access was encountered)")
        if text := misbehaves("enqueue_error"):
            raise Refusal(1, f"Cuda Runtime ({text})")
        if error := misbehaves("kernel_fault"):
            fault_kernel(error)

    def _inputs(self) -> list[Tensor]:
        return [tensor for tensor in self._plan.tensors if tensor.is_input]

    def _unspecified(self) -> list[str]:
        return [
            tensor.name
            for tensor in self._inputs()
            if -1 in self._shapes[tensor.name]
            or (tensor.is_shape_tensor and not self._addresses[tensor.name])
        ]

    def _rehearse(self) -> dict | None:
        """Learn the outputs' shapes by running on zeros."""
        import numpy

        def placeholder(tensor: Tensor):
            if tensor.is_shape_tensor:
                return self._read(tensor)
            return numpy.zeros(self._shapes[tensor.name], _numpy_type(tensor))

        try:
            return self._run({tensor.name: placeholder(tensor) for tensor in self._inputs()})
        except Refusal as refusal:
            self._logger._error("IExecutionContext::inferShapes", *refusal.args)
            return None

    def _run(self, inputs: dict) -> dict:
        names = [output.name for output in self._session.get_outputs()]
        # An engine takes float32 where the model has float64.
        doubles = [each.name for each in self._session.get_inputs() if "double" in each.type]
        inputs = inputs | {name: inputs[name].astype("float64") for name in doubles}
        try:
            return dict(zip(names, self._session.run(names, inputs), strict=True))
        except Exception as error:  # ONNX Runtime's errors have no narrower base.
            raise Refusal(7, str(error)) from error

    def _read(self, tensor: Tensor):
        import numpy

        address, shape = self._addresses[tensor.name], self._shapes[tensor.name]
        size = math.prod(shape) * DataType.__members__[tensor.dtype].itemsize
        _check_buffer(tensor, address, size)
        array = numpy.frombuffer(ctypes.string_at(address, size), _numpy_type(tensor))
        bounds = self._profile["shape_values"].get(tensor.name)
        if tensor.is_shape_tensor and not _within(array.tolist(), bounds):
            raise Refusal(3, f"Values {array.tolist()} of {tensor.name} are outside the profile.")
        return array.reshape(shape)

    def _write(self, tensor: Tensor, array, stream: int) -> None:
        least = misbehaves("wrong_from_batch")
        is_wrong = self._is_specialised and misbehaves("wrong_when_specialised")
        if is_wrong or misbehaves("wrong_outputs") or (least and len(array) >= least):
            array = ~array if array.dtype == bool else -array - 1
        data = array.astype(_numpy_type(tensor)).tobytes()
        address = self._addresses[tensor.name]
        if (allocator := self._allocators.get(tensor.name)) is not None:
            request = (tensor.name, address, max(len(data), 1), _ALIGNMENT)
            if hasattr(allocator, "reallocate_output_async"):
                address = call_back(allocator, "reallocate_output_async", *request, stream)
            else:
                address = call_back(allocator, "reallocate_output", *request)
            address = int(address or 0)
            call_back(allocator, "notify_shape", tensor.name, Dims(array.shape))
        _check_buffer(tensor, address, len(data))
        ctypes.memmove(address, data, len(data))


def _numpy_type(tensor: Tensor) -> type:
    return nptype(DataType.__members__[tensor.dtype])


def _within(values: list[int], bounds: list[list[int]]) -> bool:
    low, high = bounds[0], bounds[-1]
    if len(values) != len(low):
        return False
    return all(a <= b <= c for a, b, c in zip(low, values, high, strict=True))


def _check_buffer(tensor: Tensor, address: int, size: int) -> None:
    # Even an empty tensor needs an address.
    if not address:
        raise Refusal(3, f"Address is not set for tensor {tensor.name}.")
    room = device_bytes_from(address)
    if tensor.is_shape_tensor and room:
        raise Refusal(3, f"Shape tensor {tensor.name} must be in host memory.")
    if not tensor.is_shape_tensor and room < size:
        raise Refusal(3, f"Tensor {tensor.name} needs {size} bytes of device memory, not {room}.")
