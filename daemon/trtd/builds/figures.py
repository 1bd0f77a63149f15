"""Puts in a manifest its profiles, and the memory and latency of each."""

from msgspec import structs

from trtd.runtime import protocol
from trtd.store.manifest import Latency, Manifest, Memory, PlanProfile


def with_memory(draft: Manifest, made: protocol.BuildResult) -> Manifest:
    weights, activations, ranges = made["weights"], made["activations"], draft.recipe.profiles
    # The log names no profile, so its figures can be told apart only by their order.
    each = activations if len(activations) == len(ranges) else [None] * len(ranges)
    profiles = (
        PlanProfile(profile.name, index, profile.shapes, profile.values, each[index])
        for index, profile in enumerate(ranges)
    )
    memory = Memory(weights, max(activations, default=None))
    return structs.replace(draft, memory=memory, profiles=tuple(profiles))


def with_latency(draft: Manifest, found: protocol.RunResult, device: str) -> Manifest:
    if not (latencies := [Latency(each, device) for each in found["milliseconds"]]):
        return draft
    profiles = (structs.replace(each, latency=latencies[each.index]) for each in draft.profiles)
    return structs.replace(draft, latency=latencies[0], profiles=tuple(profiles))
