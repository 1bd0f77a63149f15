"""Refuses a configuration that needs a package or a key file that this host lacks."""

import importlib.util
import sys

from trtd.base.errors import ConfigError
from trtd.config.keys import read_private_key
from trtd.config.schema import Config


def require_extra(config: Config) -> None:
    if remote := config.shared_remote:
        require_package("[remote]", "obstore", "fleet")
        if remote.signing_key and (remote.is_writable or not remote.trusted_keys):
            read_private_key(remote.signing_key)
    for source in config.sources:
        if not source.repository:
            require_package(f'The source "{source.name}"', "obstore", "fleet")
    if config.pool:
        require_package("[pool]", "temporalio", "fleet")


def require_package(subject: str, package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise ConfigError(
            f"{subject} needs {package}, which is not installed. "
            f"Run: {sys.executable} -m pip install 'trtd[{extra}]'"
        )
