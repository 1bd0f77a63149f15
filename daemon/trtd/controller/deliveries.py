"""Which models belong together, and which of their versions came together. Pure."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from trtd.store.versions import Version

# Parts that came further apart than this are separate deliveries.
LONGEST_GAP = 3600.0
_PART = re.compile(r"(?P<prefix>.*?)(?P<role>encoder|decoder|joiner|embed_tokens)", re.IGNORECASE)


def families(models: Collection[str]) -> list[list[str]]:
    """The parts of an encoder-decoder lie in one folder. Any other model is a family of one."""
    parts = {}
    for model in models:
        folder, _, name = model.rpartition("/")
        if found := _PART.match(name):
            parts[model] = folder, found["prefix"], found["role"].lower()
    groups: dict[object, list[str]] = {model: [model] for model in models if model not in parts}
    for model, (folder, prefix, _) in parts.items():
        # "tiny-encoder" goes with "tiny-decoder", but "vision_encoder" with "decoder_model".
        roles = {role for *place, role in parts.values() if place == [folder, prefix]}
        groups.setdefault((folder, prefix if len(roles) > 1 else ""), []).append(model)
    return list(groups.values())


def other_parts(name: str, models: Callable[[], Collection[str]]) -> list[str]:
    """Of its family. Most models have none, and cost no look at the others."""
    folder, _, file = name.rpartition("/")
    if not _PART.match(file):
        return []
    near = {name, *(model for model in models() if model.rpartition("/")[0] == folder)}
    return sorted(next({*family} for family in families(near) if name in family) - {name})


def states_of(arrivals: Mapping[str, Sequence[Version]]) -> list[dict[str, Version]]:
    """Each model's version after each delivery, oldest first.

    The closest arrivals are joined first, and no delivery has two versions of one model.
    """
    timed = [
        (at, model, version)
        for model, versions in arrivals.items()
        # A clock that was set back must not reorder one model's versions.
        for at, version in zip(
            itertools.accumulate((each.came_at for each in versions), max), versions, strict=True
        )
    ]
    timed.sort(key=lambda each: each[0])
    deliveries = [{model: version} for _, model, version in timed]
    gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(timed)]
    for index in sorted(range(len(gaps)), key=gaps.__getitem__):
        earlier, later = deliveries[index : index + 2]
        if gaps[index] <= LONGEST_GAP and earlier.keys().isdisjoint(later):
            earlier |= later
            deliveries = [earlier if each is later else each for each in deliveries]
    distinct = {id(each): each for each in deliveries}.values()
    return list(itertools.accumulate(distinct, lambda before, new: before | new))
