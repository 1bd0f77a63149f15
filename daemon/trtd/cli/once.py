"""The daemon's work with no daemon: `run --once`, its dry run, `gc`, `accept` and a first fetch."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import TypeVar

import click

from trtd.app.daemon import Daemon
from trtd.app.lifetime import running
from trtd.app.preview import preview
from trtd.base import logs
from trtd.base.concurrency import until_signalled
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.base.text import escape_controls, plural
from trtd.cli import display
from trtd.cli.json_output import print_json
from trtd.config.loader import Origin
from trtd.config.schema import Config
from trtd.control.messages import Accept, Collect, Collected, Selection
from trtd.controller.decide import Action, Build, Check, Fail, Hold, LoadTest, Publish, Trial, Wait
from trtd.controller.desired import Removed
from trtd.controller.slot_table import SlotState
from trtd.models.copies import Copy
from trtd.models.discovery import find_models, no_models
from trtd.status.location import record_last_run
from trtd.status.report import Report, Row
from trtd.status.selection import named_by_config, select

T = TypeVar("T")

POLL = 0.05


async def run_once(
    origin: Origin,
    config: Config,
    selectors: Sequence[str],
    timeout: float | None,
    retry_failed: bool,
    as_json: bool,
) -> int:
    latest: list[Report] = []
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(timeout),
            running(origin, config, once=True) as daemon,
        ):
            record_last_run(origin, once=True)
            if retry_failed:
                daemon.failures.forget_all()
            await _fetching(daemon, daemon.commands.sources.poll_all())
            await daemon.reconciler.catch_up()
            await _until_at_rest(daemon, selectors, latest)
            await daemon.finish()
            final = daemon.reporter.report(daemon.commands.select(Selection(tuple(selectors))))
        if as_json:
            _print_outcome(final, timed_out=False)
        return _conclude(final)
    if as_json:
        _print_outcome(latest[0] if latest else Report(), timed_out=True)
    pending = [row for report in latest for row in report.wanted if not row.is_good]
    display.show_rows(pending, ["Timed out."])
    return 1


async def _fetching(daemon: Daemon, work: Coroutine[None, None, None]) -> None:
    polling = asyncio.ensure_future(work)
    try:
        with display.following() as update:
            while not (await asyncio.wait([polling], timeout=POLL))[0]:
                busy = (source for source in daemon.commands.sources.statuses() if source.progress)
                if rows := [Row("", s.name, None, "building", progress=s.progress) for s in busy]:
                    update(rows)
    finally:
        polling.cancel()
    polling.result()


async def _until_at_rest(daemon: Daemon, selectors: Sequence[str], latest: list[Report]) -> None:
    selection = Selection(tuple(selectors))
    if selectors:
        await daemon.commands.until_read()
        daemon.reconciler.work_on({state.slot for state in daemon.commands.select(selection)})
    else:
        daemon.reconciler.work_on(None)
    await _follow(daemon, lambda: daemon.commands.select(selection), latest)


async def _follow(
    daemon: Daemon, states: Callable[[], list[SlotState]], latest: list[Report]
) -> None:
    with display.following() as update:
        while True:
            await daemon.reconciler.catch_up()
            latest[:] = [daemon.reporter.report(states())]
            if all(row.is_at_rest for row in latest[0].engines):
                return
            update(latest[0].wanted)
            await asyncio.sleep(POLL + len(latest[0].engines) / 2000)


def _print_outcome(report: Report, timed_out: bool) -> None:
    public = report.public()
    public["daemon"] |= {"running": False, "pid": None}
    print_json({"ok": report.is_good and not timed_out, "timed_out": timed_out, **public})


def _conclude(report: Report) -> int:
    if report.is_good:
        built = plural(report.daemon.builds_started, "build")
        log.info(f"{plural(len(report.wanted), 'slot')} up to date, after {built}")
        return 0
    problems = [*(t.problem for t in report.targets if t.problem), *report.problems, *report.notes]
    display.show_rows([row for row in report.wanted if not row.is_good], problems)
    return 1


def collect(origin: Origin, config: Config, request: Collect) -> Collected:
    async def work() -> Collected | None:
        async with running(origin, config, once=True, with_loops=False) as daemon:
            done = await daemon.commands.collect(request)
            if not request.dry_run:
                if done.evicted:  # The probes may have failed for lack of room.
                    await daemon.auditor.look()
                await daemon.finish_subscribers()  # So that exports drop what was retired.
        return done

    return _quietly(work())


def fetch(origin: Origin, config: Config, model: str) -> None:
    """Fetch the source that a model is in, and build nothing."""

    async def work() -> bool:
        async with running(origin, config, once=True, with_loops=False) as daemon:
            await _fetching(daemon, daemon.commands.sources.until_fetched([model]))
        return True

    _quietly(work(), logging.ERROR)


def accept(origin: Origin, config: Config, request: Accept) -> Report:
    typed = request.selection
    selection = Selection(named_by_config(typed.selectors, config), typed.target)
    request = Accept(selection, request.versions, request.kinds)

    async def work() -> Report | None:
        latest: list[Report] = []
        async with running(origin, config, once=True) as daemon:
            await daemon.commands.until_read()
            chosen = await daemon.commands.accept(request)
            daemon.reconciler.work_on({state.slot for state in chosen})
            await _follow(
                daemon, lambda: [s for s in daemon.reconciler.table if s in chosen], latest
            )
            await daemon.finish()
        return latest[0]

    return _quietly(work(), logging.ERROR)


def _quietly(work: Coroutine[None, None, T | None], level: int = logging.WARNING) -> T:
    logs.configure(level)
    if not (done := asyncio.run(until_signalled(work, interrupted=None))):
        raise click.Abort
    return done


async def dry_run(config: Config, selectors: Sequence[str], as_json: bool) -> int:
    steps = await preview(config)
    unfetched = [s for s in config.sources if not Copy.of(config, s.name).record_for(s)]
    for source in () if as_json else unfetched:
        click.echo(f"{'fetch':8}{source.name}: {source.url}")
    if not steps and not unfetched:
        raise TrtdError(no_models(config, find_models(config)))
    slots = select({step.slot for step in steps}, selectors, None) if steps else set()
    chosen = sorted((step for step in steps if step.slot in slots), key=lambda step: step.slot)
    is_ok = not any(isinstance(step.action, Fail | Wait) for step in chosen)
    listed = []
    for slot, action, stale in chosen:
        verb, why = _describe(action, stale)
        listed.append(
            slot._asdict()
            | {"profile": slot.profile or None, "action": verb, "reason": why or None}
        )
        if not as_json:
            click.echo(escape_controls(f"{verb:8}{slot}{why and ': '}{why}"))
    if as_json:
        fetch = [{"name": source.name, "url": source.url} for source in unfetched]
        print_json({"ok": is_ok, "steps": listed, "fetch": fetch})
    return 0 if is_ok else 1


def _describe(action: Action | Removed, stale: str | None) -> tuple[str, str]:
    match action:
        case Removed():
            return "retire", stale or ""
        case Build():
            return "build", stale or ""
        case Publish():
            return "reuse", stale or ""
        case Check() | LoadTest() | Trial():
            return "check", stale or ""
        case Fail():
            return "fail", action.message
        case Hold():
            return "hold", action.reason
        case Wait():
            return "wait", action.reason
        case _:
            return "keep", stale or ""
