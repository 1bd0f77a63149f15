"""Who is given a token, who may read what it downloaded, and when the hub is asked again."""

import asyncio
import contextlib
import os
import stat
import time
from email.utils import formatdate

import pytest

from tests.harness.models import scale_model
from tests.sources.hub import URL, Hub
from trtd.config.sources import Source
from trtd.sources.poller import poll_in_child

TOKEN = "hf_dummyTokenForTests"


@pytest.fixture(autouse=True)
def repository(hub, monkeypatch, tmp_path):
    hub.push({"onnx/a.onnx": scale_model()})
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "login"))


def tokens_seen(hub):
    return {given for _, given in hub.requests}


def modes(copy):
    paths = (copy.folder, copy.files, *copy.files.rglob("*"))
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}


@pytest.mark.parametrize("by_variables", [False, True], ids=["saved-login", "HF_ENDPOINT"])
def test_a_mirror_gets_no_token_unasked(hub, copy, monkeypatch, tmp_path, by_variables):
    if by_variables:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    else:
        monkeypatch.delenv("HF_TOKEN")
        (tmp_path / "login").write_text(TOKEN)
    source = Source("acme", URL, endpoint=None if by_variables else hub.endpoint)

    # In a child, since the hub's client reads its variables when it is imported.
    outcome = asyncio.run(poll_in_child(source, copy.folder, lambda working: None))

    assert (outcome.problem, tokens_seen(hub)) == (None, {None})


def test_a_named_token_goes_to_its_mirror_and_follows_no_redirect(hub, fetch, monkeypatch):
    assert "HF_MIRROR_TOKEN, which is not set" in fetch(token_env="HF_MIRROR_TOKEN").problem
    hub.token = "for-the-mirror"
    monkeypatch.setenv("HF_MIRROR_TOKEN", hub.token)
    assert 'add token_env = "HF_TOKEN"' in fetch().problem
    hub.requests.clear()
    with contextlib.closing(Hub()) as other:
        other.push(hub.files)
        hub.moved_to = other.endpoint
        # As if it were Hugging Face, which the client gives any token to.
        trusted = {("http", "127.0.0.1", int(other.endpoint.rpartition(":")[2]))}
        monkeypatch.setattr("huggingface_hub.utils._http._HUB_ORIGINS", trusted)

        assert fetch(token_env="HF_MIRROR_TOKEN").problem is None

    assert (tokens_seen(hub), tokens_seen(other)) == ({"Bearer for-the-mirror"}, {None})


def test_hugging_face_gets_its_token_and_plain_http_gets_none():
    from trtd.sources.hub_access import token_for
    from trtd.sources.origin import SourceError

    assert token_for("https://huggingface.co", None) == TOKEN
    assert token_for("http://huggingface.co", None) is None
    assert token_for("https://mirror.invalid", "HF_TOKEN") == TOKEN
    with pytest.raises(SourceError, match="https:// endpoint"):
        token_for("http://mirror.invalid", "HF_TOKEN")


def test_a_files_mode_says_whether_it_took_a_token(hub, fetch, copy):
    public, private = {(True, 0o755), (False, 0o644)}, {(True, 0o750), (False, 0o640)}
    umask = os.umask(0o077)
    try:
        fetch()
    finally:
        os.umask(umask)
    assert modes(copy) == public

    hub.token = "another"
    assert fetch(token_env="HF_TOKEN").problem
    assert modes(copy) == private
    hub.token = TOKEN
    hub.push({"onnx/b.onnx": scale_model(3)})
    assert fetch(token_env="HF_TOKEN").problem is None
    assert (modes(copy), hub.downloads) == (private, ["onnx/b.onnx"])

    # A gated repository lists its files to anyone.
    hub.token, hub.broken = None, {"onnx/a.onnx": 401}
    assert fetch().problem
    assert modes(copy) == private
    hub.broken = {}
    assert (fetch().problem, modes(copy)) == (None, public)


@pytest.mark.parametrize(
    ("limited", "headers", "seconds"),
    [
        ("/api/", {"RateLimit": '"pages";r=7;t=900, "api";r=0;t=200'}, 200),
        ("/resolve/", {"RateLimit": '"resolvers";r=0;t=200'}, 200),
        ("/api/", {"Retry-After": "700"}, 700),
        ("/api/", {"Retry-After": "9" * 400}, 24 * 3600),
        ("/api/", {"Retry-After": "date"}, 300),
        ("/api/", {"Retry-After": "soon"}, 60),
    ],
)
def test_a_rate_limit_ends_the_poll_with_its_reset_time(hub, fetch, limited, headers, seconds):
    date = formatdate(time.time() + seconds, usegmt=True)
    hub.limited, hub.limit = limited, {k: v.replace("date", date) for k, v in headers.items()}
    outcome = fetch()
    assert "limits the rate" in outcome.problem
    assert outcome.retry_after == pytest.approx(seconds, abs=10)


def test_nothing_polls_before_the_reset_time(site, hub):
    hub.push({"onnx/a.onnx": "junk"})
    hub.limit = {"RateLimit": '"api";r=0;t=3'}
    site.configure(hub.table('interval = "1s"'))
    site.start().eventually(lambda: "status 429" in str(site.status()["problems"]))
    hub.limit = None
    site.trtd("audit", expect=None)
    site.eventually(lambda: site.status()["sources"][0]["revision"])

    first, second = (at for at, _ in hub.requests[:2])
    assert second - first > 3
