"""Puts a worker on its job's GPU. A container runner does not pass the environment on."""

from __future__ import annotations

import os

from trtd.runtime.failures import Unavailable

_selected: list[str] = []


def select_gpu(gpu: str | None) -> None:
    """Call it before CUDA starts. None leaves the GPUs as they are, and "" hides them all."""
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    _selected[:] = [gpu] if gpu else []


def require_selected_gpu() -> None:
    """A plan from another GPU would be stored under this one's key."""
    if not _selected:
        return
    from trtd.runtime.cuda_driver import CudaError, bare, visible_uuids

    try:
        first = visible_uuids()[:1]
    except CudaError:  # TensorRT is about to meet the same fault, and says more of it.
        return
    gpu, wanted = _selected[0], bare(_selected[0])
    if not first or (wanted and first != [wanted]):
        got = f"GPU-{first[0]}" if first else "no GPU"
        raise Unavailable(
            f"the job is for {gpu}, but CUDA gives its worker {got}. If the target has a command, "
            "have it pass that GPU, or all of them, to the container"
        )
