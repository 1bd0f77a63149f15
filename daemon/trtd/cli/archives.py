"""`export` and `import`: entries in a file, for a host with no network."""

import asyncio
import contextlib
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import click

from trtd.base import audience, logs
from trtd.base.errors import NoDaemon, TrtdError
from trtd.base.text import escape_controls, plural
from trtd.cli import options
from trtd.cli.connection import LONGEST_SILENCE
from trtd.config.loader import load
from trtd.config.schema import Config
from trtd.config.units import format_size
from trtd.control.client import ask
from trtd.control.messages import Audit
from trtd.fleet import signatures
from trtd.fleet.archive import open_archive, write_archive
from trtd.fleet.imports import import_archive
from trtd.fleet.signatures import Keyring
from trtd.fleet.validation import why_unshared
from trtd.models.access import audience_outside
from trtd.status.location import located
from trtd.status.report import Report
from trtd.status.selection import named_by_config, select
from trtd.store import slots
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.layout import Layout, Slot

AUDIT_TIMEOUT = 600.0


@click.command()
@options.required_selectors
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file, or a pipe such as /dev/stdout.",
)
@options.target_option
@options.config_option
def export(
    selectors: tuple[str, ...], output: Path, target: str | None, config_file: str | None
) -> None:
    """Write published engines to an archive, for `trtd import`.

    This copies engines to a host with no network. It is neither `[[exports]]`, which keeps a
    server's folder up to date, nor an ONNX export, which makes a model.

    \b
    Example:
      trtd export 'vision/**' -o engines.tar
    """
    config = _whole_config(config_file)
    layout = Layout.of(config)
    published, entries = slots.published(layout), Entries(layout)
    keyring = Keyring(config.remote)
    try:
        chosen = _with_pieces(published, named_by_config(selectors, config), target)
        found = [_shareable(entries, slot, published[slot], keyring) for slot in chosen]
        # Each host cuts a partitioned model for itself, and needs only the pieces' engines.
        by_key = {e.manifest.key: e for e in found if not e.manifest.recipe.partition}
        readers = audience.narrowest(audience.of(entry.folder) for entry in found)
        readers &= audience_outside(config, output.resolve().parent)
        write_archive(output, by_key.values(), keyring, readers)
    except OSError as error:
        raise TrtdError(f"Cannot export to {output}: {error.strerror}. Check its folder.") from None
    size = format_size(sum(entry.size for entry in by_key.values()))
    click.echo(f"Exported {plural(len(by_key), 'engine')}: {size}", err=True)


def _whole_config(config_file: str | None) -> Config:
    """Other commands read past a fault in the file, which here would leave out its keys."""
    return load(located(config_file))


def _with_pieces(
    published: Collection[Slot], selectors: Sequence[str], target: str | None
) -> list[Slot]:
    pieces = {slot for slot in published if slot.is_piece}
    chosen = select(set(published) - pieces, selectors, target)
    owners = {(slot.target, slot.model) for slot in chosen}
    return sorted(chosen | {slot for slot in pieces if (slot.target, slot.owner) in owners})


def _shareable(entries: Entries, slot: Slot, id: str, keyring: Keyring) -> Entry:
    try:
        found = entries.open(id)
    except PermissionError:
        raise TrtdError(audience.not_allowed(slot)) from None
    if isinstance(found, Entry):
        found = entries.verify_digests(found)
    if isinstance(found, Damaged):
        raise _not_shareable(slot, found.reason)
    if doubt := why_unshared(found.manifest):
        raise _not_shareable(slot, doubt)
    if not signatures.may_send(entries, found, keyring):
        raise _not_shareable(
            slot, "it was taken with no need of a signature, so this host will not sign it"
        )
    return found


def _not_shareable(slot: Slot, fault: str) -> TrtdError:
    return TrtdError(f"{slot} is not fit to share: {fault}. Run `trtd rebuild {slot.label}`.")


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.config_option
def import_(file: Path, config_file: str | None) -> None:
    """Check and store the engines in a file from `trtd export`.

    Each is published, with no build, once this host has the same model and settings.

    \b
    Example:
      trtd import engines.tar
    """
    config = _whole_config(config_file)
    logs.configure()
    try:
        verbs = asyncio.run(_import(config, file))
    except OSError as error:
        where = error.filename or config.state_dir
        raise TrtdError(f"Cannot import: {where}: {error.strerror}. Mend that first.") from None
    if "imported" in verbs:
        with contextlib.suppress(NoDaemon):
            ask(config.state_dir, Audit(), Report, AUDIT_TIMEOUT, LONGEST_SILENCE)
    sys.exit(int("refused" in verbs))


async def _import(config: Config, file: Path) -> set[str]:
    verbs: set[str] = set()
    with open_archive(file) as archive:
        async for key, verb, why in import_archive(config, archive):
            line = f"{verb:10}{key[:12]}"
            click.echo(escape_controls(f"{line}: {why}" if why else line))
            verbs.add(verb)
    return verbs
