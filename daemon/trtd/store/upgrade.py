"""All that trtd knows about what earlier releases stored. `path` imports it, so keep it light."""

import re
from collections.abc import Iterable

from msgspec import Struct, structs

from trtd.config.build import Calibration
from trtd.config.profiles import Profile

# A stored report holds a digest of the settings, which readers of every release work out again.
# The first release's keys are in it even when they are not set.
_FIRST_KEYS = frozenset(
    """backend python command expect_version gpus build match name targets profiles
    batch dims inputs shape values data method min_cosine precision keep_fp32 calibration verify
    workspace tune optimization_level tf32 sparse_weights tactic_sources compute_capabilities
    hardware_compatibility version_compatible plugins partition cpu_nodes on_demand
    on_demand_profiles on_demand_max_elements""".split()  # noqa: SIM905
)
# How manifests said that an engine may be slow, before they had `do_not_share`.
_SLOW_NOTES = (
    "built while another process used the GPU, so its kernels may not be the fastest",
    "tactics were skipped for lack of GPU memory, so it may be slower than it could be",
)
_OF_THE_GRAPH = (
    "TensorRT(?: cannot| could not build| does not support|'s parser)|only ONNX Runtime can run"
    "|the worker crashed|repair|no plan can have|is also an input"
)


def without_later_defaults(settings: object) -> object:
    """A key that a later trtd adds, and that is not set, must not outdate the stored report."""
    if isinstance(settings, Calibration):  # The first release filled the method in.
        settings = structs.replace(settings, method=settings.method or "minmax")
    if isinstance(settings, Struct):
        # The first release had "precision" under [build] alone.
        first = _FIRST_KEYS - {"precision"} if isinstance(settings, Profile) else _FIRST_KEYS
        settings = {
            name: item
            for name, item in structs.asdict(settings).items()
            if name in first or item not in (None, {}, ())
        }
    if isinstance(settings, dict):
        return {key: without_later_defaults(item) for key, item in settings.items()}
    if isinstance(settings, tuple):
        return list(map(without_later_defaults, settings))
    return settings


def slow_note_among(notes: Iterable[str]) -> str | None:
    return next((note for note in notes if note in _SLOW_NOTES), None)


def may_be_repaired(message: str) -> bool:
    """Whether new repairs deserve a try at a failure that was remembered as its text alone."""
    return bool(re.search(_OF_THE_GRAPH, message))
