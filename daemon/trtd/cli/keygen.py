"""`keygen`: a key pair for signing engines."""

import os
from pathlib import Path

import click
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from trtd.base.errors import TrtdError
from trtd.config.keys import public_key_of


@click.command()
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Where to write the private key. It must not exist.",
)
def keygen(output: Path) -> None:
    """Make a key for signing engines, and print its public key.

    Name the file in remote.signing_key. A host without the file names the printed line in
    remote.trusted_keys.

    \b
    Example:
      trtd keygen -o /etc/trtd/signing.key
    """
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    try:
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise TrtdError(f"{output} exists, and is left as it is. Choose another name.") from None
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o600)  # Whatever the umask is.
            file.write(pem)
            file.flush()
            os.fsync(descriptor)
    except OSError:
        output.unlink()
        raise
    click.echo(public_key_of(key))
