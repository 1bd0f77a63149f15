"""Gets the report from the daemon, or from its stored copy."""

import functools
import os
import stat
from pathlib import Path

from msgspec import structs

from trtd.base import disk
from trtd.base.errors import NoDaemon
from trtd.config.schema import Config
from trtd.control.client import NoAnswer, NotAllowed, ask
from trtd.control.messages import Selection, Status
from trtd.status.report import Report, Row
from trtd.status.selection import NoMatch, named_by_config, named_by_rows, narrowed
from trtd.status.stored import checked_rows, read_report, rechecked, with_liveness
from trtd.store.layout import Layout

TIMEOUT = 3.0
SILENT = "The daemon did not answer: it is busy, stopped or stuck. This is what it last knew."


def fetch(config: Config | Path, selection: Selection, *, recheck: bool = False) -> Report:
    """A path is the `engines_dir` of a reader that has nothing else, perhaps on another host.

    With `recheck`, the daemon's answer is checked too: it may not have seen a change yet.
    """
    if isinstance(config, Path):
        return _in_folder(config, selection)
    selection = Selection(named_by_config(selection.selectors, config), selection.target)
    try:
        report = ask(config.state_dir, Status(selection), Report, TIMEOUT)
    except (NoDaemon, NotAllowed):
        return _stored(config, selection)
    except NoAnswer:
        report = _stored(config, selection, is_silent=True)
        return structs.replace(report, notes=(SILENT, *report.notes))
    return rechecked(report, config) if recheck else report


def _stored(config: Config, selection: Selection, is_silent: bool = False) -> Report:
    layout = Layout.of(config)
    report = with_liveness(read_report(layout), layout)
    if is_silent or not report.daemon.running or not report.engines:
        from trtd.status.unreported import with_unreported

        report = with_unreported(report, layout, config)
    return rechecked(narrowed(report, selection), config)


def _in_folder(engines_dir: Path, selection: Selection) -> Report:
    """The library is not checked: a reader's own, at the same path, is not the daemon's."""
    layout = Layout(engines_dir, Path(os.devnull))
    report = with_liveness(read_report(layout), layout)
    if not layout.store.is_dir():
        lack = "has no .store" if engines_dir.is_dir() else "is not a folder"
        raise NoMatch(
            f"{engines_dir} {lack}. Name the whole of trtd's engines_dir, "
            "with its hidden files, or start trtd on it."
        )
    if not report.daemon.running or not report.engines:
        from trtd.status.unreported import with_unreported

        report = with_unreported(report, layout, None)
    selectors = named_by_rows(selection.selectors, report.engines)
    report = narrowed(report, structs.replace(selection, selectors=selectors))
    return checked_rows(report, layout, _changed_source)


def _changed_source(row: Row) -> str | None:
    """Only a file that is seen to differ counts, since the models may not be mounted here."""
    for path, (stamp, sha256) in row.detail.sources.items():
        now = disk.stamp(path)
        if now and now != stamp and _differs(path, now, stamp, sha256):
            return os.path.basename(path)
    return None


@functools.lru_cache(maxsize=4096)  # `wait` asks several times a second.
def _differs(path: str, now: disk.Stamp, then: disk.Stamp | None, sha256: str | None) -> bool:
    if not then or now.size != then.size:
        return True
    if not sha256:
        return now.mtime_ns != then.mtime_ns  # Another mount may give it another inode.
    try:
        return not stat.S_ISREG(os.stat(path).st_mode) or disk.digest_of(Path(path)) != sha256
    except OSError:
        return False
