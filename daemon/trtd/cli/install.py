"""`install`: sets this trtd up as a systemd service."""

import shlex
from pathlib import Path

import click

from trtd.base.errors import TrtdError
from trtd.cli.installation import activation, files
from trtd.cli.installation.program import runnable_program


@click.command()
@click.option(
    "--root",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Only write the files, under DIR, as for an image.",
)
@click.option("--no-start", is_flag=True, help="Neither enable nor start the service.")
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
def install(root: Path | None, no_start: bool, dry_run: bool) -> None:
    """Install and start the systemd service.

    It writes a starter configuration, and never overwrites a file that you have edited.
    Run it again after an upgrade.

    \b
    Example:
      sudo /opt/trtd/bin/trtd install
    """
    program = runnable_program()
    if not root and not dry_run:
        activation.check_host()
    _write_files(root or Path("/"), program, dry_run)
    commands = activation.commands(start=not no_start)
    if not root:
        _run(commands, dry_run)
    if dry_run:
        advice = "This was a dry run. Nothing was changed."
    elif root:
        advice = "\n    ".join(["To finish, run on that system:", *map(shlex.join, commands)])
    elif no_start:
        advice = "Check /etc/trtd/config.toml, then run: systemctl enable --now trtd"
    else:
        advice = "trtd is running, as /etc/trtd/config.toml says. Try: trtd status"
    click.echo(advice, err=True)


def _write_files(root: Path, program: Path, dry_run: bool) -> None:
    try:
        for change in files.plan(root, program):
            if not dry_run:
                change.apply()
            why = f": {change.why}" if change.why else ""
            click.echo(f"{change.verb:10}{change.path}{why}")
    except OSError as error:
        raise TrtdError(
            f"Cannot install {error.filename or root}: {error.strerror}. "
            "Mend that, or use sudo, and install again."
        ) from None


def _run(commands: list[activation.Command], dry_run: bool) -> None:
    for command in commands:
        click.echo(f"{'run':10}{shlex.join(command)}")
        if not dry_run:
            activation.run(command)
