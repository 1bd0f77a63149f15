"""`check`: whether the daemon would publish a file, and what would change."""

import asyncio
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import click
from msgspec import Struct

from trtd.app.activity import Activity
from trtd.app.check import Checked, check_file
from trtd.base import logs
from trtd.base.accuracy import Accuracy
from trtd.base.console import print_error
from trtd.base.errors import TrtdError
from trtd.base.processes import end_on_sigterm
from trtd.base.text import escape_controls
from trtd.cli import options
from trtd.cli.build import following
from trtd.cli.json_output import json_option, print_json
from trtd.config.loader import find_file
from trtd.config.profiles import Range
from trtd.config.units import format_size
from trtd.status.location import named_file, origin_of, without_models
from trtd.store.entries import Entry, Verdict
from trtd.store.manifest import Latency, Memory


class Figures(Struct, frozen=True):
    """`--json` prints these and `Result`, so fields may be added but never changed."""

    key: str
    ranges: dict[str, Range]
    size: int
    memory: Memory
    accuracy: Accuracy | None
    latency: Latency | None


class Result(Struct, frozen=True, kw_only=True):
    target: str
    model: str
    profile: str | None
    against: str | None
    before: Figures | None
    after: Figures | None
    interface_changes: tuple[str, ...]
    drift: float | None
    held_for: tuple[str, ...]
    reason: str | None  # Why it would be held.
    error: str | None  # Why it would fail.
    notes: tuple[str, ...]


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "--against",
    metavar="FILE|MODEL",
    help="An earlier file, or a model's serving version. Default: the model with FILE's name.",
)
@json_option
@options.backend_option
@options.python_option
@options.target_option
@options.config_option
def check(
    file: str,
    against: str | None,
    as_json: bool,
    target: str | None,
    config_file: str | None,
    **flags: str | None,
) -> None:
    """Say what a new version would change. Exits 1 if it would fail or be held.

    It builds the file with the configuration that `run` would use, and publishes nothing.

    \b
    Examples:
      trtd check export/ranker.onnx
      trtd check new.onnx --against old.onnx
    """
    config = without_models(origin_of(named_file(config_file) or find_file(), **flags))
    other = Path(os.path.abspath(against)) if against and os.path.isfile(against) else against
    logs.configure(logging.WARNING)
    end_on_sigterm()
    activity = Activity(config, Path(file).stem)
    work = check_file(config, path := Path(os.path.abspath(file)), other, target, activity)
    try:
        checked = asyncio.run(following(work, activity))
    except TrtdError as error:
        if not as_json:
            raise
        print_error(str(error))
        print_json({"error": str(error), "ok": False, "file": path, "engines": []})
        raise SystemExit(error.exit_code) from None
    results = list(map(_result, checked))
    is_ok = not any(result.error or result.reason for result in results)
    if as_json:
        print_json({"ok": is_ok, "file": path, "engines": results})
    else:
        parts = ("\n".join(_lines(*each)) for each in zip(checked, results, strict=True))
        click.echo(escape_controls("\n\n".join(parts)))
        for note in dict.fromkeys(note for result in results for note in result.notes):
            click.echo(escape_controls(f"note: {note}"), err=True)
    raise SystemExit(0 if is_ok else 1)


def _result(checked: Checked) -> Result:
    slot, baseline, (causes, drift, _), built, review, changes = checked
    old = review.serving if review else None
    return Result(
        target=slot.target,
        model=slot.model,
        profile=slot.profile or None,
        against=baseline.name,
        before=_figures(old, baseline.verdicts.get(old.id), slot.profile) if old else None,
        after=_figures(built.entry, built.verdict, slot.profile) if built else None,
        interface_changes=changes,
        drift=drift.value if drift else None,
        held_for=tuple(cause.kind for cause in causes),
        reason=", and ".join(cause.text for cause in causes) or None,
        error=built.verdict.error if built else None,
        notes=tuple(dict.fromkeys(built.notes)) if built else (),
    )


def _figures(entry: Entry, verdict: Verdict | None, profile: str) -> Figures:
    manifest = entry.manifest
    own = next((each for each in manifest.profiles if each.name == profile), None)
    return Figures(
        manifest.key,
        manifest.recipe.for_profile(profile).shapes,
        entry.size,
        Memory(manifest.memory.weights, own.activations) if own else manifest.memory,
        verdict.accuracy if verdict else None,
        (own or manifest).latency,
    )


def _lines(checked: Checked, result: Result) -> Iterator[str]:
    beside = f"against {result.against}" if result.against else "with nothing to compare it with"
    yield f"{checked.slot}, {beside}"
    facts = {}
    if result.against:
        facts["interface"] = "; ".join(result.interface_changes) or "the same"
    before, after = _cells(result.before), _cells(result.after)
    for name in after | before:
        old, new = before.get(name, "-"), after.get(name, "-")
        facts[name] = new if old == new or not before else f"{old} -> {new}"
    if drift := checked.findings.drift:
        facts["drift"] = str(drift).removeprefix("is ")
    elif checked.review and checked.review.has_new_weights and not result.error:
        facts["drift"] = "not measured: set verify.data"
    width = max(map(len, facts), default=0)
    yield from (f"  {name:{width}}  {fact}" for name, fact in facts.items())
    if result.error:
        yield f"It would fail: {result.error}"
    else:
        yield f"It would be held, since {result.reason}." if result.reason else "It passes."


def _cells(figures: Figures | None) -> dict[str, str]:
    if not figures:
        return {}
    memory, accuracy = figures.memory, figures.accuracy
    sizes = {"size": figures.size, "weights": memory.weights, "activations": memory.activations}
    return {
        **{f'range of "{name}"': str(each) for name, each in figures.ranges.items()},
        **{name: format_size(size) for name, size in sizes.items() if size is not None},
        "accuracy": f"agreement {accuracy.agreement:.4f}" if accuracy else "not compared",
        **({"latency": str(figures.latency)} if figures.latency else {}),
    }
