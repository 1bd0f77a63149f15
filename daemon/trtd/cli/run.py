"""`run`: the daemon, or one pass of it."""

import asyncio
import contextlib
import faulthandler
import signal
import sys
from functools import partial

import click

from trtd.app.lifetime import running
from trtd.app.notify import Notifier
from trtd.base import logs
from trtd.base.concurrency import Wakeup, on_signal, until_signalled
from trtd.base.logs import log
from trtd.cli import options
from trtd.cli.json_output import json_option
from trtd.config.loader import Origin, find_file, load
from trtd.config.schema import Config
from trtd.status.location import named_file, origin_of, record_last_run
from trtd.status.selection import named_by_config


@click.command()
@options.optional_selectors
@click.option("--once", is_flag=True, help="Bring everything, or SEL, up to date and exit.")
@click.option("--dry-run", is_flag=True, help="With --once: say what would be done.")
@click.option("--retry-failed", is_flag=True, help="With --once: forget remembered failures.")
@options.timeout_option
@json_option
@click.option("--models", metavar="DIR", type=click.Path(), help="The folder to watch.")
@click.option("--engines", metavar="DIR", type=click.Path(), help="Where engines are published.")
@click.option("--state", metavar="DIR", type=click.Path(), help="Where history and logs go.")
@options.backend_option
@options.python_option
@options.config_option
def run(
    selectors: tuple[str, ...],
    once: bool,
    dry_run: bool,
    retry_failed: bool,
    timeout: float | None,
    as_json: bool,
    config_file: str | None,
    **flags: str | None,
) -> None:
    """Watch the models and keep their engines current.

    The flags from --models on win over the configuration file. Each of those is also a variable,
    such as TRTD_MODELS.

    \b
    Examples:
      trtd run --models ./models
      trtd run --once --timeout 1h
    """
    if not once and (selectors or dry_run or retry_failed or as_json or timeout is not None):
        raise click.UsageError(
            "SEL, --timeout, --dry-run, --retry-failed and --json go with --once."
        )
    if dry_run and retry_failed:
        raise click.UsageError("--dry-run changes nothing, so it cannot forget failures.")
    origin = origin_of(named_file(config_file) or find_file(), **flags)
    config = load(origin)
    logs.configure()
    if not once:
        asyncio.run(until_signalled(_serve(origin, config), interrupted=None))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        log.info("stopped")
        return
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # `main` blocked it.
    from trtd.cli import once as single_pass

    selectors = named_by_config(selectors, config)
    if dry_run:
        sys.exit(asyncio.run(single_pass.dry_run(config, selectors, as_json)))
    work = single_pass.run_once(origin, config, selectors, timeout, retry_failed, as_json)
    sys.exit(asyncio.run(until_signalled(work, interrupted=1)))


async def _serve(origin: Origin, config: Config) -> None:
    hung_up = asyncio.Event()
    on_signal(signal.SIGHUP, hung_up.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # `main` blocked it.
    faulthandler.enable()  # The watchdog kills with SIGABRT, and this logs where we were stuck.
    notifier, ticked = Notifier(), Wakeup()
    async with contextlib.AsyncExitStack() as stack:
        with notifier.starting():
            announce = partial(record_last_run, origin, once=False)
            starting = running(origin, config, once=False, on_locked=announce)
            daemon = await stack.enter_async_context(starting)
        daemon.reload_on(hung_up)
        daemon.reconciler.on_tick.append(ticked.set)
        log.info("watching", models=str(config.models_dir), engines=str(config.engines_dir))
        for problem in daemon.reporter.report([]).problems:
            log.warning(problem)
        await notifier.serve(daemon.reconciler.check_liveness, ticked, daemon.reporter.report)
