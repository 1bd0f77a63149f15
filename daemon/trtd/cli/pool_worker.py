"""`pool-worker`: a builder for other hosts."""

import asyncio

import click

from trtd.base import logs
from trtd.base.concurrency import until_signalled
from trtd.base.errors import ConfigError
from trtd.base.logs import log
from trtd.cli import options
from trtd.config.loader import find_file, load, require_extra
from trtd.status.location import named_file, origin_of


@click.command("pool-worker")
@options.config_option
def pool_worker(config_file: str | None) -> None:
    """Build engines for the hosts of a pool.

    It uses this machine's targets and plugins.

    \b
    Example:
      trtd pool-worker --config /etc/trtd/config.toml
    """
    origin = origin_of(named_file(config_file) or find_file())
    config = load(origin)
    if not config.pool:
        raise ConfigError(f"{origin.file} has no [pool]. Add one, with the Temporal address.")
    require_extra(config)
    logs.configure()
    from trtd.fleet.pool.worker import serve

    asyncio.run(until_signalled(serve(config), interrupted=None))
    log.info("stopped")
