"""Loads the operator's plugin libraries where they are, since they may need their neighbours."""

from __future__ import annotations

import ctypes
import hashlib
from pathlib import Path

from trtd.runtime import protocol
from trtd.runtime.bindings import trt
from trtd.runtime.failures import Refused, Unavailable
from trtd.runtime.messages import LOGGER


def load_plugins(plugins: list[protocol.Plugin]) -> None:
    trt.init_libnvinfer_plugins(LOGGER, "")
    for plugin in plugins:
        _require_unchanged(plugin)
        if fault := _load(plugin["path"]):
            raise Refused(
                f"TensorRT cannot load the plugin {plugin['path']}: {fault}. "
                "Build the plugin for this version of TensorRT."
            )
        _require_unchanged(plugin)
    # An error such as a name registered twice must not be blamed for a later failure.
    LOGGER.errors.clear()


def _load(path: str) -> str | None:
    """Returns why the library added no plugin, if it added none."""
    registry = trt.get_plugin_registry()
    known = len(registry.all_creators)
    # Most libraries register their plugins as they load. `load_library` refuses and unloads those:
    # it is for the ones that export `getCreators` instead.
    try:
        ctypes.CDLL(path)
    except OSError as error:
        return str(error).removeprefix(f"{path}: ")
    LOGGER.errors.clear()
    if len(registry.all_creators) > known or registry.load_library(path) is not None:
        return None
    return LOGGER.errors[0] if LOGGER.errors else "it registers no plugin"


def _require_unchanged(plugin: protocol.Plugin) -> None:
    try:
        content = Path(plugin["path"]).read_bytes()
    except OSError as error:
        raise Unavailable(f"cannot read the plugin {plugin['path']}: {error.strerror}") from None
    if hashlib.sha256(content).hexdigest() != plugin["sha256"]:
        raise Unavailable(f"the plugin {plugin['path']} changed while the job was queued")
