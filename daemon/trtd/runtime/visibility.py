"""Applies CUDA_VISIBLE_DEVICES to NVML's list. NVML ignores it, but whoever set it meant it."""

from __future__ import annotations

import os
import re
from typing import Any

from trtd.runtime.cuda_driver import CudaError, bare, visible_uuids
from trtd.runtime.failures import Unavailable

Reading = dict[str, Any]

_SLICE_BY_IDS = re.compile(r"MIG-(?:GPU-)?([^/]+)/(\d+)/(\d+)")


def visible_devices() -> list[str] | None:
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if names is None else [name for name in re.split(r"[,\s]+", names) if name]


def visible(gpus: list[Reading]) -> list[Reading]:
    if (names := visible_devices()) is None:
        return gpus
    if any(re.fullmatch(r"-?\d+", name) for name in names):
        try:
            shown = visible_uuids()
        except CudaError as error:
            names = _without_numbers(names, gpus, error)
        else:
            return [gpu for gpu in gpus if bare(gpu["id"]) in shown]
    return [gpu for gpu in gpus if any(_is_named(gpu, name) for name in names)]


def may_name_others(gpus: list[Reading]) -> bool:
    """Whether a GPU that could not be read may be one that trtd was meant to use."""
    names = visible_devices()
    return names is None or not all(any(_is_named(gpu, name) for gpu in gpus) for name in names)


def _is_named(gpu: Reading, name: str) -> bool:
    if ids := _SLICE_BY_IDS.fullmatch(name):
        is_inside = gpu["parent"].startswith(f"GPU-{ids[1]}")
        return bool(is_inside and gpu["instances"] == [int(ids[2]), int(ids[3])])
    return bool(gpu["id"].startswith(name) or gpu["parent"].startswith(name))


def _without_numbers(names: list[str], gpus: list[Reading], error: CudaError) -> list[str]:
    """CUDA counts the fastest GPU first. Among equals, or if told to, it counts as NVML does."""
    are_equal = len({gpu["kind"]["name"] for gpu in gpus}) < 2
    if not are_equal and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise Unavailable(
            f"CUDA_VISIBLE_DEVICES has numbers, and CUDA cannot say which GPUs they are ({error}). "
            "Use the UUIDs that `nvidia-smi -L` prints."
        )
    uuids = {str(n): uuid for n, uuid in enumerate(dict.fromkeys(gpu["parent"] for gpu in gpus))}
    named = []
    for name in names:
        if name.lstrip("-").isdecimal() and name not in uuids:
            break  # CUDA's list ends here too.
        named.append(uuids.get(name, name))
    return named
