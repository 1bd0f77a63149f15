"""`install`: sets this trtd up as a systemd service."""

import os
import shlex
import subprocess
from pathlib import Path

import click

from trtd.base.errors import TrtdError
from trtd.cli.installation import files
from trtd.cli.installation.program import runnable_program

Command = tuple[str, ...]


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
        _check_host()
    _write_files(root or Path("/"), program, dry_run)
    commands = _activation(start=not no_start)
    if not root:
        for command in commands:
            click.echo(f"{'run':10}{shlex.join(command)}")
            if not dry_run:
                _run(command)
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


def _activation(start: bool) -> list[Command]:
    """The commands that make the installed files take effect."""
    steps: list[Command] = [
        ("systemd-sysusers", f"/{files.SYSUSERS}"),
        ("systemd-tmpfiles", "--create", f"/{files.TMPFILES}"),
        ("systemctl", "daemon-reload"),
    ]
    if start:
        # A restart, so that after an upgrade the daemon is the new trtd.
        steps += [("systemctl", "enable", "trtd.service"), ("systemctl", "restart", "trtd.service")]
    return steps


def _check_host() -> None:
    if os.geteuid() != 0:
        raise TrtdError("Only root can install the service. Use sudo, or look with --dry-run.")
    if not os.path.isdir("/run/systemd/system"):
        raise TrtdError(
            "systemd is not running here. To prepare an image, pass --root /. "
            "On WSL2, set systemd=true under [boot] in /etc/wsl.conf."
        )


def _run(command: Command) -> None:
    try:
        subprocess.run(command, check=True)
    except OSError as error:
        raise TrtdError(f"Cannot run {command[0]}: {error.strerror}. Install it.") from None
    except subprocess.CalledProcessError:
        where = "`journalctl -u trtd -p err` says why" if "restart" in command else "See above"
        raise TrtdError(
            f"`{shlex.join(command)}` failed. {where}. Mend that, and install again."
        ) from None
