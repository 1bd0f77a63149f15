"""What Triton is told of a plan with several profiles."""

from collections.abc import Sequence

from msgspec import structs

from trtd.config.profiles import Range
from trtd.store.manifest import Binding, Manifest, PlanProfile

UNEVEN_BATCHES = "a batch that Triton joined might fit none of its profiles"


def inputs_of(manifest: Manifest) -> Sequence[Binding]:
    return spanning(manifest.inputs, manifest.profiles)


def spanning(inputs: Sequence[Binding], profiles: Sequence[PlanProfile]) -> Sequence[Binding]:
    """Each with a range that spans those of all the profiles."""
    return [_spanning(binding, profiles) for binding in inputs] if profiles else inputs


def takes_any_batch(profiles: Sequence[PlanProfile]) -> bool:
    """Whether every request that fits still fits, whatever batch Triton joins it into."""
    batches = (_batches(profile) for profile in profiles)
    most = max((batch.stop - 1 for batch in batches), default=0)
    for profile in profiles:
        spans = sorted((_batches(p) for p in profiles if _holds(p, profile)), key=lambda b: b.start)
        reached = 0
        for span in spans:
            reached = max(reached, span.stop - 1) if span.start <= reached + 1 else reached
        if reached < most:
            return False
    return True


def _spanning(binding: Binding, profiles: Sequence[PlanProfile]) -> Binding:
    if not binding.range:
        return binding
    ranges = [profile.shapes[binding.name] for profile in profiles]
    least = tuple(map(min, zip(*(each.min for each in ranges), strict=True)))
    most = tuple(map(max, zip(*(each.max for each in ranges), strict=True)))
    return structs.replace(binding, range=Range(least, binding.range.opt, most))


def _batches(profile: PlanProfile) -> range:
    """Those that every input allows."""
    least = max(shape.min[0] for shape in profile.shapes.values())
    return range(least, min(shape.max[0] for shape in profile.shapes.values()) + 1)


def _holds(outer: PlanProfile, inner: PlanProfile) -> bool:
    """On every axis but the batch."""
    return all(
        wide.min <= narrow.min and narrow.max <= wide.max
        for name, shape in inner.shapes.items()
        for wide, narrow in list(zip(outer.shapes[name].spans(), shape.spans(), strict=True))[1:]
    )
