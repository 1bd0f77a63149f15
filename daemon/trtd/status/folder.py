"""The report of a reader that has `engines_dir` and nothing else, perhaps on another host."""

import functools
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from trtd.base import disk
from trtd.control.messages import Selection
from trtd.status.report import Report, Row
from trtd.status.selection import NoMatch, named_by_rows, narrowed
from trtd.status.stored import checked_rows, read_report, with_liveness
from trtd.status.unreported import with_unreported
from trtd.store.layout import Layout


@dataclass(frozen=True)
class EnginesFolder:
    engines_dir: Path

    def report(self, selection: Selection) -> Report:
        """The library is not checked: a reader's own, at the same path, is not the daemon's."""
        layout = Layout(self.engines_dir, Path(os.devnull))
        report = with_liveness(read_report(layout), layout)
        if not layout.store.is_dir():
            lack = "has no .store" if self.engines_dir.is_dir() else "is not a folder"
            raise NoMatch(
                f"{self.engines_dir} {lack}. Name the whole of trtd's engines_dir, "
                "with its hidden files, or start trtd on it."
            )
        if not report.daemon.running or not report.engines:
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
