"""The report that the daemon leaves behind, checked against the disk before it is believed."""

import hashlib
import os
from collections.abc import Callable, Container
from pathlib import Path

import msgspec
from msgspec import structs

from trtd.base import audience, disk
from trtd.base.errors import ModelError, TrtdError
from trtd.config.schema import Config
from trtd.models.access import AllowedPaths
from trtd.status.report import Report, Row
from trtd.store.layout import Layout
from trtd.store.locks import is_running
from trtd.store.upgrade import without_later_defaults

UNREPORTED = (
    "trtd's report of it is missing, so whether it is current is not known. "
    "Start trtd, or run `trtd run --once`"
)


def settings_digest(config: Config) -> str:
    """Of the settings that decide what each slot should hold."""
    parts = (config.models_dir, config.targets, config.build, config.profiles, config.overrides)
    sources = [(source.name, source.selection) for source in config.sources]
    settings = without_later_defaults((*parts, *sources))
    encoded = msgspec.json.encode(settings, enc_hook=str, order="sorted")
    return hashlib.sha256(encoded).hexdigest()


def read_report(layout: Layout) -> Report:
    try:
        return msgspec.json.decode(layout.report.read_bytes(), type=Report)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return Report()
    except OSError as error:
        raise TrtdError(f"Cannot read {layout.report}: {error.strerror}. Check its mode.") from None


def with_liveness(report: Report, layout: Layout) -> Report:
    running = is_running(layout)
    pid = report.daemon.pid if running else None
    return structs.replace(report, daemon=structs.replace(report.daemon, running=running, pid=pid))


def rechecked(report: Report, config: Config) -> Report:
    """Never show an outdated row as current: the model may have new weights."""
    digests = report.detail.host_digests
    upgraded = {
        target
        for target, files in report.detail.host_files.items()
        if any(_is_replaced(path, stamp, digests.get(path)) for path, stamp in files.items())
    }
    reconfigured = not report.daemon.running and report.detail.settings != settings_digest(config)
    allowed = AllowedPaths.of(config).with_folder(config.downloads_dir)
    return checked_rows(
        report, Layout.of(config), lambda row: _changed_source(row, allowed), upgraded, reconfigured
    )


def checked_rows(
    report: Report,
    layout: Layout,
    changed_source: Callable[[Row], str | None],
    upgraded: Container[str] = (),
    reconfigured: bool = False,
) -> Report:
    """`upgraded` holds the targets whose library has changed since the report."""
    verdicts: dict[str, str | None] = {}
    engines_dir = str(layout.engines_dir)
    sound = {t.name for t in report.targets if not t.problem}

    def recheck(row: Row) -> Row:
        if row.state not in ("ready", "pinned"):
            # Imported only here, since it would slow `path` down.
            from trtd.status.unreported import as_published

            row = as_published(row, layout, row.target in sound)
        if not report.daemon.running and (row.progress or row.queue_position or row.estimate):
            row = row.without_work()
        if row.detail.idle and (reconfigured or changed_source(row)):
            detail = structs.replace(row.detail, idle=False)
            return structs.replace(row, reason="it changed since trtd last looked", detail=detail)
        if row.path:
            # The reader may have `engines_dir` mounted at another path than the daemon has.
            path = os.path.join(engines_dir, str(row.slot), os.path.basename(row.path))
            row, stamp = structs.replace(row, path=path), disk.stamp(path)
            if not stamp and not audience.is_refused(path):
                return _doubted(
                    row, "its engine is gone", serving="none", loadable=False, path=None
                )
            if stamp and stamp.size != row.detail.size and _is_at(path, row.detail.entry):
                return _doubted(row, "its engine is damaged", loadable=False)
        if row.path and row.target in upgraded:
            return _doubted(row, "the library changed since trtd last looked", loadable=None)
        if row.serving == "current" and reconfigured:
            return _doubted(row, "the configuration changed since trtd last ran")
        if row.serving == "current" or (row.state == "pinned" and not row.kept_back):
            if row.model not in verdicts:
                verdicts[row.model] = changed_source(row)
            if name := verdicts[row.model]:
                changed = f"{name} changed since trtd last looked"
                if row.state == "pinned":
                    changed += "; the pin keeps it back, until `trtd unpin`"
                    return _doubted(row, changed, kept_back=True)
                return _doubted(row, changed)
        if not report.daemon.running and row.state in ("queued", "building"):
            return structs.replace(row, state="waiting")
        return row

    return structs.replace(report, engines=tuple(map(recheck, report.engines)))


def _is_at(path: str, entry: str | None) -> bool:
    """False if the slot has been published anew since the report."""
    return os.path.dirname(os.path.realpath(path)).endswith(f"/{entry}")


def _doubted(row: Row, reason: str, **changes: object) -> Row:
    state = row.state if row.state in ("pinned", "failed") else "waiting"
    changes = {"serving": "stale", "state": state, **changes}
    return structs.replace(row.without_work(), reason=reason, **changes)


def _changed_source(row: Row, allowed: AllowedPaths) -> str | None:
    for path, (stamp, sha256) in row.detail.sources.items():
        if _differs(path, stamp) and not (sha256 and _still_holds(Path(path), sha256, allowed)):
            return os.path.basename(path)
    return None


def _differs(path: str, stamp: disk.Stamp | None) -> bool:
    try:
        return disk.Stamp.of(os.stat(path)) != stamp
    except FileNotFoundError:
        # A folder that is not visible here, as in a container, proves nothing.
        return stamp is not None and os.path.isdir(os.path.dirname(path))
    except OSError:
        return False


def _is_replaced(path: str, stamp: disk.Stamp | None, sha256: str | None) -> bool:
    """A library's stamp also changes with its mode, its links and its times."""
    if not _differs(path, stamp):
        return False
    try:
        if not stamp or os.stat(path).st_size != stamp.size:
            return True
        return all(of(Path(path)) != sha256 for of in (disk.digest_of_ends, disk.digest_of))
    except OSError:
        return True


def _still_holds(path: Path, sha256: str, allowed: AllowedPaths) -> bool:
    try:
        with allowed.open(path) as file:
            return disk.digest(file) == sha256
    except (OSError, ModelError):
        return False
