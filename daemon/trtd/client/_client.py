"""The entry point: a site's published engines, and sessions over them."""

import contextlib
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtd.base.errors import TrtdError
from trtd.base.modes import Values
from trtd.client._engines import Engine, Shapes
from trtd.client._lookup import find
from trtd.client._session import Session
from trtd.client._site import Site


class Client:
    """Reads published engines. Make one and keep it: threads may share it.

    `config` is trtd's configuration file; without one it is found as the commands find it.
    Given `engines_dir` alone, the client reads that folder and nothing else, and so cannot ask
    for builds. Given both, `engines_dir` says where the configured folder is mounted.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | None = None,
        *,
        engines_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        folder = None if engines_dir is None else Path(engines_dir).absolute()
        if folder and config is None:
            self._site = Site(folder, None)
        else:
            self._site = Site.configured(None if config is None else os.fspath(config), folder)

    def engine(
        self,
        model: str,
        profile: str | None = None,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
        values: Mapping[str, Any] | None = None,
        target: str | None = None,
        wait: float = 0.0,
    ) -> Engine:
        """The engine that is published now.

        Given `shapes`, by input name, it is the one that covers them with the fewest elements at
        max; if none does and the model has `on_demand = true`, the daemon is asked to build one.
        A stale or retiring engine is given only if no current one covers them in time.
        Otherwise it is that of `profile`. Where `profile` or `target` is left out, the one named
        "default" is meant, or else the only one.

        `values` has a number, or a list of them, for each input that picks a mode or gives sizes.
        Engines that differ in such an input are never told apart by `shapes` alone.

        Waits up to `wait` seconds for an engine to appear. Raises `Pending` if one is on its way
        by then, and `NoEngine` if not.
        """
        given = _as_shapes(shapes or {}), _as_values(values or {})
        return find(self._site, model, profile, *given, target, wait)

    def session(self, model: str, *, target: str | None = None, device: int | str = 0) -> Session:
        """A way to run the model, whole or partitioned, on whichever engines fit each call.

        Plans run on `device`: CUDA's number for a GPU in this process, or the GPU's UUID.
        """
        return Session(self._site, model, target, _as_device(device))


def _as_device(given: int | str) -> int | str:
    with contextlib.suppress(TypeError):
        if isinstance(given, str) and given.startswith(("GPU-", "MIG-")):
            return given
        if (number := operator.index(given)) >= 0:  # type: ignore[arg-type]
            return number
    raise TrtdError(
        f'device is {given!r:.200}. Give a number like 0, or a UUID like "GPU-8f3c...".'
    )


def _as_values(given: Mapping[str, Any]) -> Values:
    try:
        return {name: tuple(_elements(value)) for name, value in given.items()}
    except (AttributeError, TypeError):
        raise TrtdError(
            f"values is {given!r:.200}. Give each input a number, a bool or a list of them, "
            'like {"sr": 16000}.'
        ) from None


def _elements(value: Any) -> Iterator[float]:
    plain = value.tolist() if hasattr(value, "tolist") else value  # From NumPy.
    if isinstance(plain, int | float):
        yield plain
    elif isinstance(plain, list | tuple):
        yield from (number for item in plain for number in _elements(item))
    else:
        raise TypeError


def _as_shapes(given: Shapes) -> Shapes:
    """In Python's own integers, which a request to the daemon can carry."""
    try:
        return {name: tuple(map(operator.index, shape)) for name, shape in given.items()}
    except (AttributeError, TypeError):
        raise TrtdError(
            f"shapes is {given!r:.200}. Give each input's sizes as whole numbers, "
            'like {"pixels": (4, 3, 224, 224)}.'
        ) from None
