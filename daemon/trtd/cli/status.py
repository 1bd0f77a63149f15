"""`status`: it needs only read access, and no daemon."""

import contextlib
import sys
import time
from collections.abc import Callable

import click

from trtd.cli.json_output import json_option, print_json
from trtd.cli.options import config_option, engines_option, optional_selectors, target_option
from trtd.config.loader import load
from trtd.control.messages import Selection
from trtd.status.location import folder_alone, locate, located
from trtd.status.reader import fetch
from trtd.status.report import Report

WATCH_POLL = 0.25


@click.command()
@optional_selectors
@json_option
@click.option("--watch", is_flag=True, help="Keep it up to date. With --json, a line a change.")
@click.option("--check", is_flag=True, help="Exit 1 unless all is current and healthy.")
@click.option("-v", "--verbose", is_flag=True, help="List every slot, with its notes.")
@click.option("--all", "show_all", is_flag=True, help="List every slot, however many.")
@click.option("--fleet", is_flag=True, help="Show every host that reports to the remote.")
@target_option
@engines_option
@config_option
def status(
    selectors: tuple[str, ...],
    as_json: bool,
    watch: bool,
    check: bool,
    verbose: bool,
    show_all: bool,
    fleet: bool,
    target: str | None,
    engines: str | None,
    config_file: str | None,
) -> None:
    """Show what each slot serves, and what needs attention.

    ACCURACY is the engine's agreement with the original, where 1 is the same answers, on your
    samples or on generated inputs. --verbose and `trtd explain` give the reasons.

    \b
    Example:
      trtd status 'vision/*' --watch
    """
    if watch and check:
        raise click.UsageError("--check ends at once and --watch never does. Choose one.")
    if fleet:
        if watch or target:
            raise click.UsageError("--fleet takes neither --watch nor --target.")
        from trtd.cli.fleet_status import show_fleet

        is_good = show_fleet(load(located(config_file)), selectors, as_json, show_all or verbose)
        sys.exit(int(check and not is_good))
    config = folder_alone(config_file, engines) or locate(config_file, engines)
    selection = Selection(selectors, target)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(lambda: fetch(config, selection), as_json, verbose)
        return
    report = fetch(config, selection, recheck=check)
    if as_json:
        print_json(report.public())
    else:
        from trtd.cli import display

        display.show(report, show_all, verbose)
    if check:
        sys.exit(0 if report.is_good else 1)


def _watch(look: Callable[[], Report], as_json: bool, is_verbose: bool) -> None:
    from trtd.cli import display

    with display.watching(as_json, is_verbose) as update:
        while True:
            update(look())
            time.sleep(WATCH_POLL)
