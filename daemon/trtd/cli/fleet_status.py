"""`status --fleet`: what every host last reported."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import click

from trtd.base.console import warn
from trtd.base.errors import ConfigError, TrtdError
from trtd.base.text import escape_controls, plural
from trtd.cli.display import MOST_ROWS, is_coloured
from trtd.cli.json_output import print_json
from trtd.config.loader import require_package
from trtd.config.schema import Config
from trtd.config.units import format_duration

require_package("status --fleet", "obstore", "fleet")

from trtd.fleet.survey import Host, survey  # noqa: E402

# The most pressing first.
_COLOURS = {
    "silent": "magenta",
    "failed": "red",
    "problem": "red",
    "stale": "yellow",
    "working": "cyan",
    "ready": "green",
}
_HEADINGS = ("HOST", "STATE", "CURRENT", "SEEN", "LIBRARY", "DRIVER", "GPU")
_WIDEST_COLUMN = 60


def show_fleet(config: Config, names: Sequence[str], as_json: bool, everything: bool) -> bool:
    """Returns whether every host is ready. `names` are globs of hosts."""
    if not (remote := config.shared_remote):
        raise ConfigError("--fleet reads the hosts' reports from the remote. Set remote.url.")
    found = asyncio.run(survey(remote))
    if names:
        hosts = [host for host in found.hosts if any(fnmatchcase(host.name, n) for n in names)]
        if not hosts:
            raise TrtdError("No host has such a name. `trtd status --fleet --all` lists them.")
        found = found._replace(hosts=hosts)
    for name, why in found.skipped:
        warn(_one_line(f"Skipped {name}: {why.rstrip('.')}."))
    if as_json:
        print_json(found.public())
    elif found.hosts:
        lines = _lines(found.hosts, everything or not sys.stdout.isatty())
        click.echo("\n".join(lines), color=is_coloured(sys.stdout))
    else:
        click.echo(f"No host has reported to {remote.url}. On each, set remote.report = true.")
    return found.is_good


def _lines(hosts: Sequence[Host], everything: bool) -> Iterator[str]:
    shown = sorted(hosts, key=lambda host: list(_COLOURS).index(host.state))
    if not everything and len(hosts) > MOST_ROWS:
        shown = [host for host in shown if host.state != "ready"][:MOST_ROWS]
    table = [_HEADINGS, *map(_cells, shown)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*table, strict=True)]
    heading, *rows = (list(map(str.ljust, cells, widths)) for cells in table)
    if shown:
        yield click.style("  ".join(heading).rstrip(), bold=True)
    for host, (name, state, *rest) in zip(shown, rows, strict=True):
        yield "  ".join([name, click.style(state, _COLOURS[host.state]), *rest]).rstrip()
        yield from (f"  {_one_line(detail)}" for detail in _details(host))
    if hidden := len(hosts) - len(shown):
        yield f"`trtd status --fleet --all` lists {hidden} more.\n"
        for kind, count in Counter(map(_software, hosts)).most_common(MOST_ROWS):
            yield "{}: {}, driver {}, GPU {}".format(plural(count, "host"), *kind)
    states = Counter[str](host.state for host in hosts)
    counts = (click.style(f"{states[s]} {s}", _COLOURS[s]) for s in _COLOURS if states[s])
    yield f"\n{plural(len(hosts), 'host')}: {', '.join(counts)}"


def _cells(host: Host) -> tuple[str, ...]:
    slots, seen = host.report.slots, f"{format_duration(round(host.age))} ago"
    current = f"{slots.current}/{slots.total}"
    return _one_line(host.name), host.state, current, seen, *_software(host)


def _software(host: Host) -> tuple[str, ...]:
    """The libraries, drivers and GPUs of its targets."""
    targets = host.report.targets
    columns = (
        [" ".join(filter(None, (one.backend, one.library_version))) for one in targets],
        [one.driver_version for one in targets],
        [one.gpu for one in targets],
    )
    return tuple(_one_line(", ".join(dict.fromkeys(filter(None, c)))) or "none" for c in columns)


def _details(host: Host) -> Iterator[str]:
    report = host.report
    if report.paused:
        yield "builds are paused"
    yield from report.problems
    yield from (f"target {one.name}: {one.problem}" for one in report.targets if one.problem)
    for word, named, count in (
        ("failed", report.failed, report.slots.failed),
        ("stale", report.stale, report.slots.stale),
    ):
        yield from (": ".join(filter(None, (f"{word} {one.slot}", one.why))) for one in named)
        if count > len(named):
            yield f"and {count - len(named)} more {word}"


def _one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))
