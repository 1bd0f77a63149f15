"""What `partition = true` adds to a model's recipe, and takes from each of its pieces."""

from pathlib import Path

from msgspec import structs

from trtd.base.errors import ModelError
from trtd.config.build import BuildConfig
from trtd.models.info import ModelInfo
from trtd.recipes.recipe import Partition, Recipe
from trtd.recipes.settings import needs_calibration

# Raise it when the pieces that `compiler/partition` makes mean something else.
REVISION = 1


def partition_of(build: BuildConfig, info: ModelInfo, digests: dict[Path, str]) -> Partition | None:
    if not build.partition:
        return None
    conflicts = {
        "fixed": build.fixed,
        "dynamic_batch": build.dynamic_batch,
        "io_precision": build.io_precision == "fp16",
    }
    if key := next(filter(conflicts.get, conflicts), None):
        raise ModelError(f"{key} and partition = true cannot be used together. Remove one of them.")
    if needs_calibration(build, info):
        raise ModelError(
            f'precision "{build.precision}" cannot be calibrated for the pieces of a partitioned '
            'model. Use precision = "fp16", weights_only = true, or a graph that has Q/DQ nodes '
            "already."
        )
    patterns = sorted({p for p in build.cpu_nodes or () if info.node_patterns[p]})
    data = build.verify.data if build.verify else None
    return Partition(REVISION, tuple(patterns), digests[data] if data else None)


def for_piece(build: BuildConfig, cut: Recipe) -> BuildConfig:
    """Sample data is of the model's inputs, so a piece is checked on seeded ones."""
    return structs.replace(
        build,
        partition=None,
        cpu_nodes=None,
        fixed=None,
        integer_inputs=None,
        calibration=None,
        # The model's own recipe says whether anything is left to convert.
        precision=cut.settings.precision,
        fallback_precision=cut.settings.fallback_precision or "fp32",
        keep_fp32=cut.settings.keep_fp32,
        verify=structs.replace(build.verify, data=None) if build.verify else None,
    )


def idle_settings(build: BuildConfig, info: ModelInfo) -> list[str]:
    """A note for each key of partitioning or learning that has no effect."""
    notes = [
        f"{key} has no effect without on_demand or partition"
        for key in ("on_demand_profiles", "on_demand_max_elements")
        if key in build.given() and not (build.on_demand or build.learns_pieces)
    ]
    if build.cpu_nodes and not build.partition:
        return [*notes, "cpu_nodes has no effect without partition = true"]
    unmatched = (p for p in build.cpu_nodes or () if not info.node_patterns[p])
    return [*notes, *(f'cpu_nodes: "{p}" matches no node name or operator' for p in unmatched)]
