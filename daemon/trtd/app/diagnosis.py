"""This host's faults and their cures, for `doctor`."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from trtd.backends import backend_named
from trtd.backends.readings import GpuKind, Gpus, Target
from trtd.base.errors import ModelError
from trtd.base.text import plural
from trtd.config.schema import Config
from trtd.config.units import format_size
from trtd.host.prober import HostProber
from trtd.models.access import AllowedPaths, has_writer
from trtd.models.discovery import find_models, not_fetched

LOW_DISK = 2 << 30


class Diagnostic(NamedTuple):
    level: Literal["ok", "note", "fault"]
    text: str


def of_host(prober: HostProber) -> Iterator[Diagnostic]:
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


def of_folders(config: Config, daemon_runs: bool) -> Iterator[Diagnostic]:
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
