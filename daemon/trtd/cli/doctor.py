"""`doctor`: this host's faults, and their cures."""

import asyncio
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from trtd.app import diagnosis
from trtd.app.diagnosis import Diagnostic
from trtd.base.text import escape_controls, plural
from trtd.cli.json_output import json_option, print_json
from trtd.cli.options import config_option
from trtd.config.exports import TritonExport
from trtd.config.loader import Origin
from trtd.config.schema import Config
from trtd.control.messages import Selection
from trtd.host.prober import HostProber
from trtd.status.location import located, without_models
from trtd.status.reader import SILENT, fetch
from trtd.store.layout import Layout
from trtd.store.records import Records

_COLOURS = {"ok": "green", "note": "yellow", "fault": "red"}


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
    yield from diagnosis.of_host(prober)
    yield from _of_gpus(config, prober)
    if not origin.file and not origin.models:
        yield Diagnostic("note", "No configuration was found. Start with: trtd run --models DIR")
        return
    report = fetch(config, Selection())
    yield from diagnosis.of_folders(config, report.daemon.running)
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
