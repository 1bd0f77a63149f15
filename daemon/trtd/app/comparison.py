"""`compare`: the figures of one model's engines, one for each precision."""

from collections.abc import Awaitable, Callable, Iterable

from msgspec import Struct

from trtd.app.single import Built, FailedGate
from trtd.base.errors import ConfigError, TrtdError
from trtd.base.precisions import Precision
from trtd.store.manifest import Latency, Memory


class Figures(Struct, frozen=True, kw_only=True):
    """`--json` prints these, so fields may be added but never changed."""

    precision: Precision
    profile: str | None = None  # None if nothing was built.
    key: str | None = None
    size: int | None = None
    memory: Memory = Memory()
    cosine: float | None = None  # None if nothing was converted, and the engine cannot run here.
    latency: Latency | None = None
    error: str | None = None
    notes: tuple[str, ...] = ()


async def compare(
    precisions: Iterable[Precision], build: Callable[[Precision], Awaitable[dict[str, Built]]]
) -> list[Figures]:
    """One at a time, so that no build disturbs another's latency."""
    rows: list[Figures] = []
    for precision in precisions:
        try:
            built = await build(precision)
        except FailedGate as failure:
            built = failure.built
        except ConfigError:
            raise
        except TrtdError as error:
            rows.append(Figures(precision=precision, error=str(error)))
            continue
        rows += (_figures(precision, profile, one) for profile, one in built.items())
    return rows


def _figures(precision: Precision, profile: str, built: Built) -> Figures:
    manifest = built.entry.manifest
    own = next((each for each in manifest.profiles if each.name == profile), None)
    return Figures(
        precision=precision,
        profile=profile,
        key=manifest.key,
        size=sum(file.size for file in manifest.files.values()),
        memory=Memory(manifest.memory.weights, own.activations) if own else manifest.memory,
        cosine=built.verdict.cosine,
        latency=(own or manifest).latency,
        error=built.verdict.error,
        notes=tuple(dict.fromkeys(built.notes)),
    )
