"""Gets the report from the daemon, or from its stored copy."""

from typing import TYPE_CHECKING

from msgspec import structs

from trtd.base.errors import NoDaemon
from trtd.config.schema import Config
from trtd.control.client import NoAnswer, NotAllowed, ask
from trtd.control.messages import Selection, Status
from trtd.status.report import Report
from trtd.status.selection import named_by_config, narrowed
from trtd.status.stored import read_report, rechecked, with_liveness
from trtd.store.layout import Layout

if TYPE_CHECKING:
    from trtd.status.folder import EnginesFolder

TIMEOUT = 3.0
SILENT = "The daemon did not answer: it is busy, stopped or stuck. This is what it last knew."


def fetch(
    config: "Config | EnginesFolder", selection: Selection, *, recheck: bool = False
) -> Report:
    """With `recheck`, the daemon's answer is checked too: it may not have seen a change yet."""
    if not isinstance(config, Config):
        return config.report(selection)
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
