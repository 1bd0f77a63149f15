"""Fleet settings that cannot be honoured are refused by name."""

import pytest

from trtd.base.errors import ConfigError
from trtd.config.loader import Origin, load

REMOTE = '[remote]\nurl = "s3://engines"\n'
POOL = '[pool]\naddress = "127.0.0.1:7233"\n'


@pytest.mark.parametrize(
    ("tables", "cure"),
    [
        ('[remote]\nurl = "ftp://engines"', "remote.url: write a URL"),
        ('[remote]\nurl = "file://engines"', "remote.url: write a URL"),
        ('[remote]\nurl = "file:engines"', "remote.url: write a URL"),
        ('[remote]\nurl = "s3://id:hunter2@engines"', "environment variables"),
        (REMOTE + 'endpoint = "http://127.0.0.1:1/?sig=hunter2"', "environment variables"),
        ('[remote]\nmode = "read-only"', '"url" is required'),
        ('[remote]\nsigning_key = "key"\nreport = true', '"url" is required'),
        ('[remote]\nsigning_key = "key"\n' + POOL, "Add a [remote]"),
        (REMOTE + 'trusted_keys = ["hunter2"]', "trtd keygen"),
        (REMOTE + "trusted_keys = []", "Add a public key"),
        (REMOTE + 'host_name = "../x"', "use letters"),
        (POOL, "Add a [remote]"),
        (REMOTE + 'mode = "read-only"\n' + POOL, 'mode = "read-write"'),
        (REMOTE + POOL + 'tls_ca = "ca.pem"', "tls = true"),
        (REMOTE + POOL + 'tls = true\ntls_key = "host.key"', "Set both"),
    ],
)
def test_a_refusal_gives_the_cure_and_repeats_no_secret(site, tables, cure):
    site.configure(tables)
    with pytest.raises(ConfigError) as refusal:
        load(Origin(str(site.config)))
    assert cure in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
