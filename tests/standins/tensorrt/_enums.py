"""The enums, with the members and numbers of the version that was loaded."""

import functools

from ._machine import API


@functools.total_ordering
class Enum:
    """As under pybind11: a member is not an int, and its class cannot be iterated or indexed."""

    __slots__ = ("name", "value")

    def __init_subclass__(cls) -> None:
        numbers = {name: value for name, value in vars(cls).items() if name.isupper()}
        cls.__members__ = {}
        for name, value in numbers.items():
            member = cls.__members__[name] = object.__new__(cls)
            member.name, member.value = name, value
            setattr(cls, name, member)

    def __new__(cls, value: int):
        return next(member for member in cls.__members__.values() if member.value == value)

    def __index__(self) -> int:
        return self.value

    def __lt__(self, other) -> bool:
        if type(other) is not type(self):
            raise TypeError("Expected an enumeration of matching type!")
        return self.value < other.value

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __repr__(self) -> str:
        return f"<{self}: {self.value}>"


def names_in(mask: int, kind: type[Enum]) -> list[str]:
    return sorted(name for name, member in kind.__members__.items() if mask >> int(member) & 1)


class DataType(Enum):
    FLOAT, HALF, INT8, INT32, BOOL, UINT8, FP8, BF16, INT64 = range(9)

    @property
    def itemsize(self) -> int:
        return {"INT64": 8, "FLOAT": 4, "INT32": 4, "HALF": 2, "BF16": 2}.get(self.name, 1)


class BuilderFlag(Enum):
    DEBUG, GPU_FALLBACK, REFIT, DISABLE_TIMING_CACHE, TF32, SPARSE_WEIGHTS = range(2, 8)
    if API < (11,):
        FP16, INT8, FP8, BF16 = 0, 1, 15, 17
        OBEY_PRECISION_CONSTRAINTS, PREFER_PRECISION_CONSTRAINTS = 9, 10
        VERSION_COMPATIBLE, EXCLUDE_LEAN_RUNTIME, STRIP_PLAN, WEIGHT_STREAMING = 13, 14, 19, 21
    else:
        VERSION_COMPATIBLE, EXCLUDE_LEAN_RUNTIME, STRIP_PLAN, WEIGHT_STREAMING = 12, 13, 18, 20


class TacticSource(Enum):
    if API < (11,):
        CUBLAS, CUBLAS_LT, CUDNN, EDGE_MASK_CONVOLUTIONS, JIT_CONVOLUTIONS = range(5)
    else:
        EDGE_MASK_CONVOLUTIONS, JIT_CONVOLUTIONS = range(2)


class NetworkDefinitionCreationFlag(Enum):
    if API < (11,):
        EXPLICIT_BATCH, STRONGLY_TYPED = range(2)
    else:
        STRONGLY_TYPED = 0


class HardwareCompatibilityLevel(Enum):
    NONE, AMPERE_PLUS = range(2)
    if API >= (10, 9):
        SAME_COMPUTE_CAPABILITY = 2


class MemoryPoolType(Enum):
    WORKSPACE = 0


class TensorIOMode(Enum):
    NONE, INPUT, OUTPUT = range(3)


class TensorLocation(Enum):
    DEVICE, HOST = range(2)


class ErrorCode(Enum):
    SUCCESS, INTERNAL_ERROR, MEM_ALLOC_FAILED, MODEL_DESERIALIZE_FAILED = range(4)
    INVALID_VALUE, INVALID_GRAPH, INVALID_NODE, UNSUPPORTED_GRAPH, UNSUPPORTED_NODE = range(4, 9)


class ComputeCapability(Enum):
    NONE, CURRENT = range(2)
    SM75, SM80, SM86, SM89, SM120, SM121 = 75, 80, 86, 89, 120, 121


class DynamicShapesKernelSpecializationStrategy(Enum):
    LAZY, EAGER, NONE = range(3)
