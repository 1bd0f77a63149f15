"""The copy that is made while a file is hashed."""

import math
import os
import time

import pytest

from tests.harness.site import sha256
from trtd.base import disk
from trtd.models import spool
from trtd.models.spool import Spool

CONTENT = os.urandom(3 * disk.CHUNK + 1)


def spooled(tmp_path, into, content=CONTENT):
    (path := tmp_path / "model").write_bytes(content)
    with path.open("rb") as file:
        assert into.digest(file, len(content)) == sha256(content)
    path.write_bytes(b"written over")
    return into


def test_a_build_takes_the_bytes_that_were_hashed_and_nothing_else_has_a_name(tmp_path):
    (jobs := tmp_path / "jobs").mkdir()
    one = spooled(tmp_path, Spool(jobs))
    assert list(jobs.iterdir()) == []
    assert not one.take(sha256(b"another"), jobs / "other")
    assert one.take(sha256(CONTENT), copy := jobs / "a/copy")
    assert copy.read_bytes() == CONTENT
    assert (copy.stat().st_mode & 0o777, copy.stat().st_nlink) == (0o600, 1)
    assert one.is_empty


@pytest.mark.parametrize(("limit", "value"), [("MOST_BYTES", len(CONTENT) + 1), ("MOST_FILES", 1)])
def test_with_no_room_or_no_folder_a_file_is_only_hashed(tmp_path, monkeypatch, limit, value):
    assert spooled(tmp_path, Spool(tmp_path / "missing")).is_empty
    monkeypatch.setattr(spool, limit, value)
    one, second = spooled(tmp_path, Spool(tmp_path)), CONTENT[::-1]
    assert not spooled(tmp_path, one, second).take(sha256(second), tmp_path / "copy")
    one.expire(math.inf)
    assert spooled(tmp_path, one, second).take(sha256(second), tmp_path / "copy")


def test_a_copy_expires_once_it_is_old_and_no_job_awaits_it(tmp_path):
    began, one = time.monotonic(), spooled(tmp_path, Spool(tmp_path))
    one.expire(began)
    one.expire(math.inf, {sha256(CONTENT)})
    assert not one.is_empty
    one.expire(time.monotonic())
    assert one.is_empty
