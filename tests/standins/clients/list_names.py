"""Prints every public name of a TensorRT, with its enums' numbers and its functions' arguments."""

import importlib
import inspect
import json
import re
import sys


def arguments(function):
    """One list for each overload. pybind11 gives signatures only in docstrings."""
    if inspect.isfunction(function):
        return [list(inspect.signature(function).parameters)]
    signatures = re.findall(rf"^(?:\d+\. )?{function.__name__}\((.*)\) ->", function.__doc__, re.M)
    return [re.findall(r"(?:^|, )(\w+): ", signature) for signature in signatures]


def describe(owner, prefix=""):
    # What bytes lends the stand-in's IHostMemory is not of its defining.
    borrowed = dir(bytes) if isinstance(owner, type) and issubclass(owner, bytes) else []
    for name in dir(owner):
        value = getattr(owner, name, None)
        if name.startswith("_") or name in borrowed or inspect.ismodule(value):
            continue
        if isinstance(value, type):
            yield prefix + name, None
            yield from describe(value, f"{prefix}{name}.")
        elif hasattr(value, "__members__"):
            yield prefix + name, int(value)
        else:
            yield prefix + name, arguments(value) if callable(value) else None


module = json.loads(sys.argv[1]).get("module", "tensorrt")
print(json.dumps(dict(describe(importlib.import_module(module)))))
