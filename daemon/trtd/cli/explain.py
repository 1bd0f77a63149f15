"""`explain`: the wanted recipe against the published one, and why each past build happened."""

import time
from collections.abc import Iterable, Iterator

import click

from trtd.base.names import piece_name
from trtd.base.text import escape_controls, plural, timestamp
from trtd.cli.json_output import json_option, print_json
from trtd.cli.options import config_option, required_selectors, target_option
from trtd.client._engines import PublishedEngines
from trtd.config.units import format_duration, format_size
from trtd.control.messages import Selection
from trtd.recipes import diff
from trtd.status import wording
from trtd.status.location import locate
from trtd.status.reader import fetch
from trtd.status.report import Row, SourceStatus
from trtd.store.entries import Entries, Entry
from trtd.store.events import Event, read_events
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest

MOST_EVENTS = 20


@click.command()
@required_selectors
@json_option
@target_option
@config_option
def explain(
    selectors: tuple[str, ...], as_json: bool, target: str | None, config_file: str | None
) -> None:
    """Say why a slot is as it is.

    It gives the slot's notes, accuracy and repairs, how its engine differs from the one that is
    wanted, and why each build happened.

    \b
    Example:
      trtd explain vision/resnet50@small
    """
    config = locate(config_file)
    report = fetch(config, Selection(selectors, target))
    layout = Layout.of(config)
    if as_json:
        rows = zip(report.public()["engines"], report.engines, strict=True)
        print_json({"engines": [public | _explained(row, layout) for public, row in rows]})
        return
    texts = ("\n".join(_lines(row, report.sources, layout)) for row in report.engines)
    click.echo(escape_controls("\n\n".join(texts)))


def _lines(row: Row, sources: Iterable[SourceStatus], layout: Layout) -> Iterator[str]:
    loadable = {True: "loadable", False: "not loadable", None: "not known to be loadable"}
    serving = f"{row.serving}, {loadable[row.loadable]}" if row.path else "nothing"
    yield f"{row.slot}: {'held' if row.held else row.state}, serving {serving}"
    if progress := row.progress:
        yield f"  {progress.phase}, after {format_duration(progress.elapsed)}"
    said = (wording.outlook(row), row.reason, wording.pin_advice(row), row.error)
    for text in filter(None, (*said, *wording.warnings(row))):
        yield from (f"  {line}" for line in text.splitlines())
    yield from (f"  note: {note}" for note in wording.plain_notes(row))
    for source in sources:
        if source.name == row.detail.origin and source.revision:
            yield f"  source: {source.url}, revision {source.revision}"
    entry = Entries(layout).open(row.detail.entry) if row.detail.entry else None
    events = read_events(layout.history, row.slot)
    if isinstance(entry, Entry):
        yield from ("", *_published(entry, row, events or []), "", *_recipe(entry, row))
        yield from _repairs(entry)
        yield from _kept(entry)
        yield from _pieces(entry, row, layout)
    yield from ("", *_history(events))


def _whole_times(events: list[Event]) -> dict[str | None, float]:
    """By entry: to its publish, or else to the end of its build."""
    return {event.entry: event.seconds for event in reversed(events) if event.seconds is not None}


def _published(entry: Entry, row: Row, events: list[Event]) -> Iterator[str]:
    manifest, host = entry.manifest, entry.manifest.built_with
    took = format_duration(_whole_times(events).get(entry.id, manifest.build_seconds))
    place = f"{host.gpu}, driver {host.driver}" if host.gpu else "a host with no GPU"
    cosine = "" if row.cosine is None else f"; cosine {row.cosine:.6f}"
    yield f"  key       {manifest.key}"
    yield f"  built     {manifest.built_at} in {took}, {format_size(entry.size)}"
    yield f"  on        {place}"
    yield f"  precision {row.precision}"
    yield f"  verified  {manifest.verified}{cosine}"
    unmeasured = "only its repair was compared" if manifest.repairs else "nothing was compared"
    yield f"  accuracy  {row.accuracy or unmeasured}"
    yield from _figures(manifest, row.profile)


def _figures(manifest: Manifest, profile: str | None) -> Iterator[str]:
    for name in ("weights", "activations"):
        if (size := getattr(manifest.memory, name)) is not None:
            yield f"  {'memory.' + name:18}  {size} bytes ({format_size(size)})"
    if manifest.kernels is not None:
        attention = {True: "; attention is fused", False: "; attention is not fused", None: ""}
        yield f"  {'kernels':18}  {manifest.kernels}{attention[manifest.fused_attention]}"
    own = next((each for each in manifest.profiles if each.name == profile), manifest)
    if latency := own.latency:
        yield f"  {'latency':18}  {latency} at the opt shape, on {latency.device}"
    if not manifest.profiles:
        return
    width = max(len("PROFILE"), *(len(each.name) for each in manifest.profiles))
    yield from ("", f"  INDEX  {'PROFILE':{width}}  ACTIVATIONS  LATENCY")
    for each in manifest.profiles:
        size = "-" if each.activations is None else format_size(each.activations)
        yield f"  {each.index:<5}  {each.name:{width}}  {size:11}  {each.latency or '-'}"


def _recipe(entry: Entry, row: Row) -> Iterator[str]:
    published = diff.describe(entry.manifest.recipe)
    changed = {field: (old, new) for field, old, new in row.detail.differences}
    table = [(" ", "FIELD", "PUBLISHED", "WANTED" if changed else "")]
    for field in published | changed:
        if field in changed:
            table.append(("*", field, *changed[field]))
        elif published[field] not in ("none", "false"):
            table.append((" ", field, published[field], "same" if changed else ""))
    first, second = (max(len(line[column]) for line in table) for column in (1, 2))
    for mark, field, old, new in table:
        yield f"{mark} {field:{first}}  {old:{min(second, 40)}}  {new}".rstrip()


def _repairs(entry: Entry) -> Iterator[str]:
    if repairs := entry.manifest.repairs:
        cosine = (
            "" if repairs[0].cosine is None else f" (proved with cosine {repairs[0].cosine:.6f})"
        )
        yield from ("", f"  REPAIRS{cosine}")
    for repair in repairs:
        nodes = plural(repair.count, "node")
        where = f": {nodes} ({', '.join(repair.operators)})" if repair.count else ""
        yield f"  {repair.name:12}  {repair.summary}{where}{'' if repair.exact else '; not exact'}"


def _kept(entry: Entry) -> Iterator[str]:
    manifest = entry.manifest
    kept = {"fp32": manifest.kept_fp32}
    fallback = manifest.recipe.settings.fallback_precision or "fp32"
    fallback = "fp32" if manifest.rest_in_fp32 else fallback
    kept[fallback] = kept.get(fallback, ()) + manifest.kept_in_fallback
    for precision, nodes in kept.items():
        if nodes:
            yield from ("", f"  KEPT IN {precision.upper()}", *(f"  {node}" for node in nodes))
    if manifest.search_seconds is not None:
        yield f"  (the search took {format_duration(manifest.search_seconds)})"


def _pieces(entry: Entry, row: Row, layout: Layout) -> Iterator[str]:
    manifest = entry.manifest
    if manifest.pieces:
        yield from ("", f"  {'PIECE':14}  {'RUNS ON':11}  WEIGHTS  WHY")
    for piece in manifest.pieces:
        name = piece_name(row.model, (manifest.files[file].sha256 for file in piece.files))
        candidates = PublishedEngines(layout.engines_dir, row.target, name).candidates()
        place = "engine" if candidates else "onnxruntime"
        lack = "; it has no engine" if place != piece.runs_on else ""
        yield f"  {piece.files[0]:14}  {place:11}  {piece.weight_share:7.1%}  {piece.why}{lack}"
        yield from (
            f"    {candidate.engine.manifest['key'][:8]}  {candidate}" for candidate in candidates
        )


def _history(events: list[Event] | None) -> Iterator[str]:
    if not events:
        yield "  No history." if events == [] else "  The history is missing, or not yours to read."
        return
    # A build is followed by its own publishing, which is not worth a line.
    built = {event.entry for event in events if event.kind == "built"}
    shown = [e for e in events if e.kind != "published" or e.entry not in built][:MOST_EVENTS]
    times = _whole_times(events)
    yield "  HISTORY"
    for event in shown:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.at))
        took = "" if event.seconds is None else f" in {format_duration(times[event.entry])}"
        why = f": {event.reason.splitlines()[0]}" if event.reason else ""
        yield f"  {when}  {(event.key or '')[:8]:8}  {event.kind}{took}{why}"


def _explained(row: Row, layout: Layout) -> dict[str, object]:
    entry = Entries(layout).open(row.detail.entry) if row.detail.entry else None
    events = read_events(layout.history, row.slot)
    return {
        "manifest": entry.manifest if isinstance(entry, Entry) else None,
        "cosine": row.cosine,
        "differences": [
            {"field": field, "published": old, "wanted": new}
            for field, old, new in row.detail.differences
        ],
        "history": None if events is None else list(map(_event, events)),
    }


def _event(event: Event) -> dict[str, object]:
    return {
        "at": timestamp(event.at),
        "kind": event.kind,
        "key": event.key,
        "reason": event.reason,
        "seconds": event.seconds,
    }
