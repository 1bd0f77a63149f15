"""`doctor`: this host's faults, and their cures."""

import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import click

from trtd.backends import backend_named
from trtd.backends.readings import GpuKind, Gpus, Target
from trtd.base.errors import ModelError
from trtd.base.text import escape_controls, plural
from trtd.cli.json_output import json_option, print_json
from trtd.cli.options import config_option
from trtd.config.exports import TritonExport
from trtd.config.loader import Origin
from trtd.config.schema import Config
from trtd.config.units import format_size
from trtd.control.messages import Selection
from trtd.host.prober import HostProber
from trtd.models.access import AllowedPaths, has_writer
from trtd.models.discovery import find_models, not_fetched
from trtd.status.location import located, without_models
from trtd.status.reader import SILENT, fetch
from trtd.store.layout import Layout
from trtd.store.records import Records

LOW_DISK = 2 << 30
_COLOURS = {"ok": "green", "note": "yellow", "fault": "red"}


class Diagnostic(NamedTuple):
    level: Literal["ok", "note", "fault"]
    text: str


@click.command()
@json_option
@config_option
def doctor(as_json: bool, config_file: str | None) -> None:
    """Look for faults on this host, and print their cures. Exits 1 if there is one.

    \b
    Example:
      sudo -u trtd trtd doctor
    """
    findings = []
    for level, text in _findings(located(config_file)):
        findings.append({"level": level, "text": text})
        if not as_json:
            click.echo(f"{click.style(f'{level:5}', fg=_COLOURS[level])}  {escape_controls(text)}")
    is_ok = all(finding["level"] != "fault" for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "findings": findings})
    sys.exit(0 if is_ok else 1)


def _findings(origin: Origin) -> Iterator[Diagnostic]:
    config = without_models(origin)
    with tempfile.TemporaryDirectory(prefix="trtd-") as folder:
        prober = HostProber(config, Path(folder), Records(Layout.of(config)))
        asyncio.run(prober.probe())
    yield from _of_host(prober)
    yield from _of_gpus(config, prober)
    if not origin.file and not origin.models:
        yield Diagnostic("note", "No configuration was found. Start with: trtd run --models DIR")
        return
    report = fetch(config, Selection())
    yield from _of_folders(config, report.daemon.running)
    if not report.daemon.running:
        yield Diagnostic("note", "The daemon is not running. Start it with `trtd run`.")
        return
    if SILENT in report.notes:
        yield Diagnostic(
            "fault", f"The daemon (pid {report.daemon.pid}) does not answer. See its log."
        )
        return
    yield Diagnostic("ok", f"The daemon is running (pid {report.daemon.pid})")
    # The daemon may have another user and environment than this command.
    for target in report.targets:
        if target.problem and not ((own := prober.targets.get(target.name)) and own.problem):
            yield Diagnostic("fault", f"Target {target.name}, for the daemon: {target.problem}")
    if failed := sum(row.state == "failed" for row in report.engines):
        yield Diagnostic("note", f"{plural(failed, 'slot')} failed. `trtd status` says why.")
    if held := sum(row.held for row in report.engines):
        yield Diagnostic("note", f"{plural(held, 'slot')} held. `trtd status` says why.")


def _of_host(prober: HostProber) -> Iterator[Diagnostic]:
    gpus = prober.gpus
    if gpus.driver:
        yield Diagnostic("ok", f"Driver {gpus.driver}, read through {gpus.source}")
    for gpu in gpus.gpus:
        free = "" if gpu.free_memory is None else f", {format_size(gpu.free_memory)} free"
        busy = ", busy" if gpu.busy else ""
        yield Diagnostic("ok", f"GPU {gpu.index}: {gpu.kind}{free}{busy} ({gpu.id})")
    for target in prober.targets.values():
        yield from _of_target(target)
    yield from _unserved_gpus(gpus, list(prober.targets.values()))
    for path in prober.plugins:
        if not os.access(path, os.R_OK):
            yield Diagnostic(
                "fault", f"Cannot read the plugin {path}. Install it, or correct its path."
            )


def _of_gpus(config: Config, prober: HostProber) -> Iterator[Diagnostic]:
    found = prober.gpus
    yield from (Diagnostic("fault", fault) for fault in found.faults)
    for gpu in found.gpus:
        if not gpu.load_known:
            yield Diagnostic(
                "note", f"GPU {gpu.index}: its load cannot be read, so it is never taken for idle"
            )
    for export in config.exports:
        target = prober.targets[export.target or next(iter(config.targets))]
        others = sorted({str(gpu.kind) for gpu in found.gpus if gpu.kind != target.gpu})
        if isinstance(export, TritonExport) and target.gpu and others and not export.gpus:
            yield Diagnostic(
                "note",
                f"Export to {export.folder}: Triton loads a plan on every GPU that it sees, and "
                f"these are for {target.gpu}, not {' or '.join(others)}. Set the export's gpus, "
                "or show Triton only that kind.",
            )


def _of_folders(config: Config, daemon_runs: bool) -> Iterator[Diagnostic]:
    listing = find_models(config)
    expected = {not_fetched(source.name) for source in config.sources}
    for why in listing.unseen.values():
        yield Diagnostic("note" if why in expected else "fault", why)
    if "" not in listing.unseen:
        count = plural(len(listing.models), "model")
        places = f"{config.models_dir}{' and the sources' if config.sources else ''}"
        yield Diagnostic("ok" if listing.models else "note", f"{count} in {places}")
    files = [
        config.models_dir / found.file for found in listing.models.values() if not found.source
    ]
    if any(_hides_writers(AllowedPaths.of(config), file) for file in files):
        yield Diagnostic(
            "note",
            "This user cannot tell whether some models are still open for writing: they are on a "
            "network share, or another user's. Give trtd CAP_LEASE, as its systemd unit does, or "
            "deliver each model by renaming it into place, or with a .sha256 file.",
        )
    for folder in (config.engines_dir, config.state_dir):
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not os.access(existing, os.W_OK) and not daemon_runs:
            yield Diagnostic("fault", f"This user cannot write in {existing}. Run as its owner.")
        elif (free := shutil.disk_usage(existing).free) < LOW_DISK:
            yield Diagnostic(
                "fault", f"Only {format_size(free)} is free under {folder}. Make room."
            )
        else:
            yield Diagnostic("ok", f"{format_size(free)} free under {folder}")


def _of_target(target: Target) -> Iterator[Diagnostic]:
    subject, library = f"Target {target.name}", target.library
    if target.problem or not library:
        yield Diagnostic("fault", f"{subject}: {target.problem}")
        return
    hardware = f"for {target.gpu}" if target.gpu else "with no GPU"
    yield Diagnostic("ok", f"{subject}: {library.backend} {library.version} {hardware}")
    yield from (Diagnostic("note", f"{subject}: {note}") for note in target.notes)
    backend = backend_named(library.backend)
    if backend.uses_gpu and not target.gpu:
        yield Diagnostic("note", f"{subject}: with no GPU, engines are built but never load-tested")
    elif target.builds_for_others:
        text = "its compute_capabilities leave out this GPU, so engines are built but never run"
        yield Diagnostic("note", f"{subject}: {text}")


def _unserved_gpus(gpus: Gpus, targets: list[Target]) -> Iterator[Diagnostic]:
    served = {target.gpu for target in targets if target.gpu}
    kinds: dict[GpuKind, list[str]] = {}
    for gpu in gpus.gpus if served else ():
        if gpu.kind not in served:
            kinds.setdefault(gpu.kind, []).append(gpu.id)
    for kind, ids in kinds.items():
        like = next(target for target in targets if target.gpu).config
        name = re.sub(r"[^a-z0-9]+", "-", str(kind).lower()).removeprefix("nvidia-").strip("-")
        copied = {"backend": like.backend, "python": like.python, "command": like.command}
        lines = [f"[targets.{name}]"]
        lines += (f"{k} = {json.dumps(v)}" for k, v in {**copied, "gpus": ids}.items() if v)
        # Naming a target drops the implied one.
        if [target.name for target in targets] == ["default"]:
            lines.insert(0, "# Keep [targets.default], or add that line if the file has none.")
        yield Diagnostic("note", f"No target builds for {kind}. Add:\n    " + "\n    ".join(lines))


def _hides_writers(allowed: AllowedPaths, path: Path) -> bool:
    try:
        with allowed.open(path) as file:
            return has_writer(file) is None
    except (OSError, ModelError):
        return False
