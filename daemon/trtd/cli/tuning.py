"""`tuning`: moves saved kernel timings between hosts."""

import asyncio
from pathlib import Path

import click

from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.base import logs
from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.builds.timing_cache import TimingCache
from trtd.cli.options import config_option, target_option
from trtd.config.schema import Config
from trtd.config.units import format_size
from trtd.host.prober import HostProber
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import JobError
from trtd.launcher.folders import job_folder
from trtd.status.location import located, without_models
from trtd.store.layout import Layout
from trtd.store.records import Records


@click.group()
def tuning() -> None:
    """Move classic TensorRT's timing cache between hosts.

    They must have the same GPU and version.

    \b
    Example:
      trtd tuning export a100.cache    # then, on another host:
      trtd tuning import a100.cache
    """


@tuning.command("export")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@target_option
@config_option
def export_timings(file: Path, target: str | None, config_file: str | None) -> None:
    """Write a target's timing cache to FILE, which trtexec can read too.

    \b
    Example:
      trtd tuning export a100.cache
    """
    _move(file, target, config_file, importing=False)


@tuning.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@target_option
@config_option
def import_timings(file: Path, target: str | None, config_file: str | None) -> None:
    """Merge FILE, from trtd or trtexec, into a target's timing cache.

    \b
    Example:
      trtd tuning import a100.cache
    """
    _move(file, target, config_file, importing=True)


def _move(file: Path, name: str | None, config_file: str | None, importing: bool) -> None:
    config = without_models(located(config_file)).with_one_target(name)
    logs.configure()
    try:
        size = asyncio.run(_transfer(config, file, importing))
    except JobError as error:
        raise TrtdError(f"{file}: {error}. Nothing was changed.") from None
    except OSError as error:
        raise TrtdError(f"{error.filename}: {error.strerror}. Run this as trtd's user.") from None
    click.echo(f"{'Imported' if importing else 'Exported'} {format_size(size)}.", err=True)


async def _transfer(config: Config, file: Path, importing: bool) -> int:
    layout = Layout.of(config)
    layout.prepare()
    prober = HostProber(config, layout.jobs, Records(layout))
    await prober.probe()
    (target,) = prober.targets.values()
    _check_is_tuned(target)
    compatibility = config.build.under(target.config.build).hardware_compatibility or "none"
    cache = TimingCache(layout.tuning, target, compatibility)
    if not importing:
        if not (timings := await cache.read()):
            raise TrtdError(f"No timings are saved for {target.gpu} yet. Build a model first.")
        return await in_thread(file.write_bytes, timings)
    if not (timings := await in_thread(file.read_bytes)):
        raise TrtdError(f"{file} is empty. Export it again.")
    async with job_folder(layout.jobs) as folder:
        await cache.merge(Child(folder, Interpreter.of(target.config), target.gpu_ids[0]), timings)
    return len(timings)


def _check_is_tuned(target: Target) -> None:
    if target.problem or not target.library:
        raise TrtdError(f"Target {target.name}: {target.problem}")
    if not backend_named(target.library.backend).times_tactics:
        raise TrtdError(f"{target.library.backend} keeps no timings. Only classic TensorRT does.")
