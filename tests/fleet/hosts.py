"""Several sites that share one remote, and perhaps one pool."""

import contextlib
import json
import re

from tests.fleet.keys import Key
from tests.fleet.servers import KEY_ID, SECRET, with_dummy_credentials
from tests.harness.site import Site, eventually


class Fleet:
    """`tables` is the TOML that all of them have."""

    def __init__(self, root, tables=""):
        self.tables = tables
        self.key = Key(root / "fleet.key")
        self._root = root
        self._sites = []

    def host(self, text="", **watch):
        site = Site(self._root / f"site{len(self._sites)}")
        site.env = with_dummy_credentials(site.env)
        site.configure(f"{self.tables}\n{text}", **watch)
        self._sites.append(site)
        return site

    def use_keys(self, lines=""):
        """For the hosts to come: these lines under [remote], in place of the earlier ones."""
        kept = re.sub(r"(signing_key|trusted_keys|allow_unsigned) = .*\n", "", self.tables)
        self.tables = kept.replace("[remote]\n", f"[remote]\n{lines}")

    def builder(self, text=""):
        site = self.host(text)
        site.launch(command="pool-worker")
        eventually(lambda: site.events("serving"), site.log)
        return site

    def close(self):
        with contextlib.ExitStack() as stack:
            for site in self._sites:
                stack.callback(site.close)
        for site in self._sites:
            assert KEY_ID not in site.describe()
            assert SECRET not in site.describe()


def without_signature(content):
    return {name: value for name, value in json.loads(content).items() if name != "signature"}


def notes(site):
    return "\n".join(site.status()["notes"])


def counts(site):
    """Builds started, and cache hits. Those of a run that has ended cost no further process."""
    daemon = (site.status() if site.process else site.stored_report())["daemon"]
    return daemon["builds_started"], daemon["cache_hits"]
