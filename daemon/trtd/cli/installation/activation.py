"""The commands that make the installed files take effect."""

import os
import shlex
import subprocess

from trtd.base.errors import TrtdError
from trtd.cli.installation.files import SYSUSERS, TMPFILES

Command = tuple[str, ...]


def commands(start: bool) -> list[Command]:
    steps: list[Command] = [
        ("systemd-sysusers", f"/{SYSUSERS}"),
        ("systemd-tmpfiles", "--create", f"/{TMPFILES}"),
        ("systemctl", "daemon-reload"),
    ]
    if start:
        # A restart, so that after an upgrade the daemon is the new trtd.
        steps += [("systemctl", "enable", "trtd.service"), ("systemctl", "restart", "trtd.service")]
    return steps


def check_host() -> None:
    if os.geteuid() != 0:
        raise TrtdError("Only root can install the service. Use sudo, or look with --dry-run.")
    if not os.path.isdir("/run/systemd/system"):
        raise TrtdError(
            "systemd is not running here. To prepare an image, pass --root /. "
            "On WSL2, set systemd=true under [boot] in /etc/wsl.conf."
        )


def run(command: Command) -> None:
    try:
        subprocess.run(command, check=True)
    except OSError as error:
        raise TrtdError(f"Cannot run {command[0]}: {error.strerror}. Install it.") from None
    except subprocess.CalledProcessError:
        where = "`journalctl -u trtd -p err` says why" if "restart" in command else "See above"
        raise TrtdError(
            f"`{shlex.join(command)}` failed. {where}. Mend that, and install again."
        ) from None
