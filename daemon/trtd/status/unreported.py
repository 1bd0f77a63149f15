"""Brings a report up to date with the slots' links, which change before any report says so."""

from msgspec import structs

from trtd.config.schema import Config
from trtd.status.report import Report, Row, RowDetail
from trtd.status.stored import UNREPORTED
from trtd.status.wording import short_ranges
from trtd.store import slots
from trtd.store.entries import Entries, Entry
from trtd.store.layout import Layout, Slot


def with_unreported(report: Report, layout: Layout, config: Config | None) -> Report:
    """Add a row for each slot that it lacks, and for each model that came while no daemon ran."""
    known = {row.slot for row in report.engines}
    rows = [
        _as_unreported(Row(*slot, "waiting"), entry, layout)
        for slot, id in sorted(slots.published(layout).items())
        if slot not in known and not slot.is_piece and (entry := _open(layout, id))
    ]
    if config:
        from trtd.models.discovery import find_models

        seen = {row.model for row in (*report.engines, *rows)}
        rows += [
            Row(target, name, None, "waiting", reason="trtd has not seen it yet")
            for name in sorted(find_models(config).models.keys() - seen)
            for target in config.targets
        ]
    # A row with no profile stood for slots that were not known yet.
    found = {Slot(row.target, row.model, "") for row in rows if row.profile}
    kept = (row for row in report.engines if row.slot not in found or row.state != "waiting")
    return structs.replace(report, engines=(*kept, *rows))


def as_published(row: Row, layout: Layout, host_is_known: bool) -> Row:
    """For a slot that was published after its row was made, as the daemon stopped or was killed."""
    if row.retiring or not row.profile:
        return row
    try:
        id = slots.entry_at(layout, row.slot)
    except OSError:
        return row
    if not id or id == row.detail.entry or not (entry := _open(layout, id)):
        return row
    if entry.manifest.key != row.key or row.state == "failed":
        return row if row.path else _as_unreported(row, entry, layout)
    # Only an entry that has passed every check is published for the wanted key.
    return structs.replace(
        _showing(row, entry, layout),
        state="ready",
        serving="current",
        loadable=host_is_known or None,
        reason=None,
    )


def _as_unreported(row: Row, entry: Entry, layout: Layout) -> Row:
    row = structs.replace(_showing(row, entry, layout), key=row.key or entry.manifest.key)
    return structs.replace(row, serving="stale", loadable=None, reason=UNREPORTED)


def _showing(row: Row, entry: Entry, layout: Layout) -> Row:
    main = entry.manifest.main
    detail = RowDetail(entry.id, entry.manifest.files[main].size, sources=row.detail.sources)
    ranges = short_ranges(entry.manifest.inputs_for(row.slot.profile))
    detail = structs.replace(detail, ranges=ranges)
    path = str(layout.link(row.slot) / main)
    row = structs.replace(row, held=False, held_for=(), drift=None, accuracy=None)
    row = structs.replace(row, precision=entry.manifest.recipe.settings.precision)
    return structs.replace(row.without_work(), path=path, detail=detail, engine_weight_share=None)


def _open(layout: Layout, id: str) -> Entry | None:
    try:
        found = Entries(layout).open(id)
    except OSError:
        return None
    return found if isinstance(found, Entry) else None
