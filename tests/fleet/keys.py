"""A key pair from `trtd keygen`, with the lines that name it under [remote]."""

import json

import msgspec
from click.testing import CliRunner

from trtd.cli.keygen import keygen
from trtd.config.fleet import Remote
from trtd.fleet.signatures import Keyring
from trtd.store.manifest import Manifest


class Key:
    def __init__(self, path):
        self.path = path
        self.public = CliRunner().invoke(keygen, ["-o", str(path)]).stdout.strip()
        self.signs = f'signing_key = "{path}"\n'
        self.trusted = f'trusted_keys = ["{self.public}"]\n'

    def sign(self, manifest):
        keyring = Keyring(Remote(signing_key=self.path))
        return json.loads(keyring.encode(msgspec.convert(manifest, Manifest)))
