"""Imports libraries without the large ones that they bring for features that trtd seldom uses."""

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


def import_structlog() -> None:
    """Without rich, which is optional to it: that is 5 MB, for tracebacks that trtd keeps plain."""
    hidden = {} if "rich" in sys.modules else {"rich": None}  # None fails its import.
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        importlib.import_module("structlog")
    finally:
        for name in hidden:
            del sys.modules[name]


def import_onnx_ir() -> None:
    """Without SymPy, which is half of a worker's start, until a repair uses it."""
    if "onnx_ir" not in sys.modules:
        for name in _DEFERRED:
            sys.modules.setdefault(name, _Deferred(name))
        importlib.import_module("onnx_ir")
