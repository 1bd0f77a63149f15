"""Settings that hold a secret in the wrong place, or that are past a limit."""

import asyncio
import socket

import pytest

from trtd.base.errors import ConfigError, TrtdError
from trtd.config.fleet import Pool
from trtd.config.loader import Origin, load
from trtd.fleet.pool.temporal import Temporal

TOKEN = "hf_hunter2AbCdEfGhIjKlMnOpQrStUvWxYz"


def refusal(site, text):
    site.configure(text)
    with pytest.raises(ConfigError) as caught:
        load(Origin(str(site.config)))
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('[hooks]\non_publish = ["curl", "-u", "me:hunter2" "x"]', "line 7, column 42"),
        ("[remote]\nurl = s3://id:hunter2@engines", 'sets "url"'),
        ("[remote]\nurl = \u201cs3://id:hunter2@engines\u201d", "U+201C"),
        ('[remote]\nurl = "a"\nurl = "hunter2"', "set earlier"),
        ("[remote]\nMC4CAQAwBQYDK2Vw+hunter2=\n", "line 7"),
        ('[remote]\nurl = "s3://id:hunter2/x@engines"', "remote.url"),
        ('[remote]\nurl = "s3://id:[hunter2]@engines"', "remote.url"),
        ('[remote]\nurl = "s3://id:hunter2\u2100@engines"', "remote.url"),
        (f'[remote]\nmode = "{TOKEN}"', "remote.mode"),
        (f"[remote]\n{TOKEN} = 1", 'unknown key "remote.'),
        ('[metrics]\nlisten = "me:hunter2@localhost:9464"', "metrics.listen"),
        ('[[exports]]\nkind = "triton"\nrepository = "r"\nurl = "http://me:hunter2"', "[0].url"),
    ],
)
def test_an_error_names_the_place_and_not_the_secret(site, text, place):
    said = refusal(site, text).replace(str(site.config), "")
    assert "hunter2" not in said
    assert place in said


def test_a_tls_key_that_is_pasted_in_place_of_its_path_is_not_shown(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, path = f"127.0.0.1:{server.getsockname()[1]}", tmp_path / TOKEN
        with pytest.raises(TrtdError, match="No such file") as caught:
            asyncio.run(Temporal(Pool(address, tls=True, tls_cert=path, tls_key=path)).connect())
    assert "hunter2" not in str(caught.value)


def test_a_secret_in_a_command_reaches_no_status_or_log(site):
    complains = '"sh", "-c", "echo cannot use $1 >&2; exit 1", "-"'
    site.configure(
        f'[targets.absent]\ncommand = ["no-such-runner", "--env", "X=hunter2"]\n'
        f'[targets.failing]\ncommand = [{complains}, "--env=API_TOKEN=hunter2"]\n'
    )
    done = site.trtd("run", "--once", expect=None)
    said = f"{done.stdout}{done.stderr}{site.stored_report()}"
    assert "no-such-runner" in said
    assert "cannot use --env=API_TOKEN=" in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("start", "table"), [("", ""), ('[[overrides]]\nmatch = "a"\n', "overrides.")]
)
def test_a_thousand_profiles_are_refused(site, start, table):
    profiles = "".join(f"[{table}profiles.p{n}]\nbatch = {n + 1}\n" for n in range(1000))
    assert "more than 256 profiles" in refusal(site, start + profiles)
