"""What trtd costs with thousands of slots."""

import asyncio
import contextlib
import random
import sys
import time
from collections.abc import Iterator

from benchmarks.speed import gauges
from benchmarks.speed.crowds import crowd
from benchmarks.speed.figures import (
    COUNT,
    MEGABYTES,
    MILLISECONDS,
    PERCENT,
    SECONDS,
    Figure,
    flush,
    interleaved,
)
from tests.harness.models import scale_model
from tests.harness.site import TRTD, Site
from trtd.base.errors import NoDaemon
from trtd.config.loader import Origin, load
from trtd.control.client import ask
from trtd.control.messages import Status
from trtd.status.report import Report
from trtd.store.history import History
from trtd.store.layout import Layout
from trtd.watch.catalogue import Catalogue

# Long enough for a daemon to finish tidying up after a start or a publish.
REST = 3.0
RESCAN = 60.0
# Commands take a tenth of a second, so they can afford more pairs.
QUICK = 3


def commands(rounds: int) -> Iterator[Figure]:
    with crowd(1000) as site:
        _restart(site)
        time.sleep(REST)
        status, path, click = interleaved(
            QUICK * rounds,
            lambda n: gauges.seconds_of([TRTD, "status", "--json"], site),
            lambda n: gauges.seconds_of([TRTD, "path", f"model-{n}"], site),
            lambda n: gauges.seconds_of([sys.executable, "-c", "import click"], site),
        )
        audits = [gauges.seconds_of([TRTD, "audit"], site) for _ in range(rounds)]
    yield Figure("`status --json`, 1,000 slots", MILLISECONDS, status, 3, "`import click`", click)
    yield Figure("`path`, 1,000 slots", MILLISECONDS, path, 2, "`import click`", click)
    yield Figure("`audit`, 1,000 slots", SECONDS, audits, 1)


def one_drop(rounds: int) -> Iterator[Figure]:
    with crowd(1000) as many, crowd(10) as few:
        for site in (many, few):
            _restart(site)
        among_many, among_few = interleaved(rounds, lambda n: _drop(many), lambda n: _drop(few))
    what = "One drop among 1,000 idle models, to its build starting"
    yield Figure(what, MILLISECONDS, among_many, 1.5, "Among 10", among_few)


def growth(rounds: int) -> Iterator[Figure]:
    with crowd(10_000) as large, crowd(1000) as small:
        scans = interleaved(rounds, lambda n: _scan(large), lambda n: _scan(small))
        with gauges.reads_in(small.models) as read:
            restarts = interleaved(
                rounds, lambda n: _restart(large, stay=False), lambda n: _restart(small, stay=False)
            )
        for site in (large, small):
            _restart(site)
        time.sleep(3 * REST)
        statuses = interleaved(
            rounds,
            lambda n: gauges.seconds_of([TRTD, "status", "--json"], large),
            lambda n: gauges.seconds_of([TRTD, "status", "--json"], small),
        )
    yield Figure("Restart with 1,000 unchanged models, to all ready", SECONDS, restarts[1], 2)
    yield Figure("Models read in all of those restarts", COUNT, [len(read)], 0)
    yield Figure("Scan of 10,000 models", MILLISECONDS, scans[0], 12, "1,000", scans[1])
    yield Figure("Restart with 10,000", SECONDS, restarts[0], 12, "1,000", restarts[1])
    yield Figure("`status --json`, 10,000", MILLISECONDS, statuses[0], 12, "1,000", statuses[1])


def idle(rounds: int) -> Iterator[Figure]:
    with crowd(1000) as site:
        _restart(site)
        gauges.seconds_of([TRTD, "audit"], site)
        time.sleep(REST)
        pid, shares, sizes = site.process.pid, [], []
        for _ in range(rounds):
            before = gauges.processor_seconds(pid)
            time.sleep(RESCAN)
            shares.append((gauges.processor_seconds(pid) - before) / RESCAN)
            sizes.append(sum(map(gauges.memory, [pid, *site.workers()])))
    yield Figure("Memory of an idle daemon with 1,000 slots", MEGABYTES, sizes, 80e6)
    yield Figure("Its share of a core, in a minute with one rescan", PERCENT, shares, 0.005)


def _restart(site: Site, stay: bool = True) -> float:
    """From starting the process until it says that every slot is ready."""
    size = len(list(site.models.iterdir()))

    def is_ready() -> bool:
        with contextlib.suppress(NoDaemon):
            report = ask(site.state, Status(), Report)
            assert not report.daemon.builds_started
            return report.is_good and len(report.engines) == size
        return False

    began = time.perf_counter()
    site.launch()
    # Asking costs the daemon time for each slot, so it is asked as much less often.
    seconds = gauges.seconds_until(is_ready, began, poll=max(0.01, size / 20_000))
    if not stay:
        site.stop()
    return seconds


def _drop(site: Site) -> float:
    staged, path = site.root / "staged", site.models / "newcomer.onnx"
    staged.write_bytes(scale_model(-random.random()).SerializeToString())
    flush()
    time.sleep(REST)
    with (site.root / "daemon.log").open("rb") as log:
        log.read()
        began = time.perf_counter()
        staged.replace(path)
        seconds = gauges.seconds_until(lambda: b'"building"' in log.read(), began, poll=0.0005)
    site.wait("newcomer")
    path.unlink()
    site.trtd("gc", "--retire")
    return seconds


def _scan(site: Site) -> float:
    """No command does just this, so the daemon's catalogue is run here."""
    config = load(Origin(str(site.config)))

    async def second_scan(history: History) -> float:
        async with asyncio.TaskGroup() as tasks:
            changed = asyncio.Event()
            catalogue = Catalogue(config, history, tasks, lambda name: changed.set())
            await catalogue.scan()
            while catalogue.is_catching_up:
                changed.clear()
                await changed.wait()
            began = time.perf_counter()
            await catalogue.scan()
            return time.perf_counter() - began

    with contextlib.closing(History(Layout.of(config).history)) as history:
        return asyncio.run(second_scan(history))
