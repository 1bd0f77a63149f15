"""`logs`: what the builder said."""

import contextlib
import time

import click

from trtd.base.errors import TrtdError
from trtd.base.text import escape_controls
from trtd.cli.options import config_option, required_selectors, target_option
from trtd.control.messages import Selection
from trtd.status.location import locate
from trtd.status.reader import fetch
from trtd.status.report import Row
from trtd.store.layout import Layout, Slot

POLL = 0.2


@click.command()
@required_selectors
@click.option("-f", "--follow", is_flag=True, help="Keep printing while the slots have work.")
@target_option
@config_option
def logs(
    selectors: tuple[str, ...], follow: bool, target: str | None, config_file: str | None
) -> None:
    """Print the builder's own output for a slot's latest build.

    \b
    Example:
      trtd logs bert@long --follow
    """
    config, selection = locate(config_file), Selection(selectors, target)
    tails = _Tails(Layout.of(config))
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            report = fetch(config, selection)
            has_work = report.daemon.running and not all(row.is_at_rest for row in report.engines)
            is_last = not (follow and has_work)
            for row in report.engines:
                _print(row, tails.read_new(row), len(report.engines) > 1, is_last)
            if is_last:
                return
            time.sleep(POLL)


class _Tails:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._offsets: dict[tuple[Slot, str], int] = {}

    def read_new(self, row: Row) -> str | None:
        """What the slot's log has gained since the last call, or None if it has no log."""
        # A model that failed before it had a recipe has no log, and its old engine's would mislead.
        if row.detail.unbuildable or not row.key:
            return None
        try:
            with self._layout.log(row.key).open("rb") as file:
                file.seek(self._offsets.get((row.slot, row.key), 0))
                content = file.read()
                self._offsets[row.slot, row.key] = file.tell()
        except FileNotFoundError:
            return None
        except PermissionError:
            raise TrtdError(
                "Only trtd's own user and group may read its logs, and only if they may read the "
                f"model. Use sudo, or join the group that owns {self._layout.state_dir}."
            ) from None
        # A build's log is created, empty, when it is queued.
        return content.decode(errors="replace") if self._offsets[row.slot, row.key] else None


def _print(row: Row, text: str | None, titled: bool, is_last: bool) -> None:
    if is_last and row.error:
        text = f"{text or ''}{row.error}\n"
    if text:
        click.echo(escape_controls(f"==> {row.slot} <==\n{text}" if titled else text), nl=False)
    elif text is None and is_last:
        why = row.reason or "nothing was built"
        click.echo(escape_controls(f"{row.slot} has no log: {why}"), err=True)
