"""onnx-ir imports SymPy, which is half of a worker's start, and which only a few repairs use."""

import importlib
import sys
from types import ModuleType

_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(ModuleType):
    """Stands for a module until one of its names is used. An `import` would wake a LazyLoader."""

    def __getattr__(self, name: str) -> object:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def import_onnx_ir() -> None:
    if "onnx_ir" not in sys.modules:
        for name in _DEFERRED:
            sys.modules.setdefault(name, _Deferred(name))
        importlib.import_module("onnx_ir")
