"""The copy that is made while a file is hashed."""

import contextlib
import os

from tests.harness.site import sha256
from trtd.base import disk
from trtd.models import spool
from trtd.models.spool import Spool

CONTENT = os.urandom(3 * disk.CHUNK + 1)


@contextlib.contextmanager
def spooled(tmp_path, folder):
    (path := tmp_path / "model").write_bytes(CONTENT)
    with contextlib.closing(Spool(folder)) as one, path.open("rb") as file:
        assert one.digest(file, len(CONTENT)) == sha256(CONTENT)
        path.write_bytes(b"written over")
        yield one


def test_a_build_takes_the_bytes_that_were_hashed_and_nothing_else_has_a_name(tmp_path):
    (jobs := tmp_path / "jobs").mkdir()
    with spooled(tmp_path, jobs) as one:
        assert list(jobs.iterdir()) == []
        assert not one.take(sha256(b"another"), jobs / "other")
        assert one.take(sha256(CONTENT), copy := jobs / "a/copy")
    assert copy.read_bytes() == CONTENT
    assert (copy.stat().st_mode & 0o777, copy.stat().st_nlink) == (0o600, 1)


def test_with_no_room_or_no_folder_a_file_is_only_hashed(tmp_path, monkeypatch):
    with spooled(tmp_path, tmp_path / "missing") as one:
        assert not one.take(sha256(CONTENT), tmp_path / "copy")
    monkeypatch.setattr(spool, "MOST_BYTES", Spool._held + len(CONTENT))
    with spooled(tmp_path, tmp_path), spooled(tmp_path, tmp_path) as second:
        assert not second.take(sha256(CONTENT), tmp_path / "copy")
    with spooled(tmp_path, tmp_path) as third:
        assert third.take(sha256(CONTENT), tmp_path / "copy")
