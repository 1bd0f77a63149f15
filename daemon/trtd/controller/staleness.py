"""Whether a published entry is the wanted one, and whether this host can load it. Pure."""

from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.builds.spec import BuildSpec
from trtd.recipes import diff
from trtd.store.entries import Damaged, Entry
from trtd.store.records import SlotRecord

NEW = "nothing is published yet"
REVISED = "an earlier version of trtd repaired its graph"


def driver_of(entry: Entry, record: SlotRecord) -> str | None:
    """This host's driver when the slot took the entry."""
    if record.driver and record.driver[0] == entry.id:
        return record.driver[1]
    return entry.manifest.built_with.driver


def driver_change(
    published: Entry | Damaged | None, record: SlotRecord, target: Target
) -> str | None:
    # A partitioned entry holds only graphs. Its pieces' slots answer for their engines.
    if not isinstance(published, Entry) or published.manifest.recipe.partition:
        return None
    before = driver_of(published, record)
    changed = before and target.driver and before != target.driver
    return f"driver {before} -> {target.driver}" if changed else None


def why_stale(
    published: Entry | Damaged | None, spec: BuildSpec, new_driver: str | None
) -> str | None:
    """`new_driver` describes a change of driver that calls for a rebuild."""
    if published is None:
        return NEW
    if isinstance(published, Damaged):
        return published.reason
    recipe = published.manifest.recipe
    if spec.backend.satisfies(recipe, spec.recipe):
        return REVISED if published.manifest.has_outdated_repairs else new_driver
    return diff.summary(diff.differences(recipe, spec.recipe))


def is_loadable(published: Entry | Damaged | None, target: Target | None) -> bool | None:
    if not isinstance(published, Entry):
        return False
    if not target or not target.library or not target.library_known:
        return None
    backend = backend_named(target.library.backend)
    if target.incompatibility:
        return False
    if not backend.can_load(published.manifest.recipe, target.library, target.gpu):
        return False if target.gpu_known or target.gpu else None
    return True if target.gpu_known else None
