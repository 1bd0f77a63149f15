"""A worker's file is moved into the store only if nothing could tell it from a copy."""

import contextlib
import os

import pytest

from tests.harness.site import sha256
from trtd.store.entries import take
from trtd.store.manifest import StoredFile


def label(path, stack):
    try:
        os.setxattr(path, "user.label", b"a container's")
    except OSError:
        pytest.skip("needs extended attributes")


def give_away(path, stack):
    if os.geteuid():
        pytest.skip("needs root")
    os.chown(path, 1234, 1234)


@pytest.mark.parametrize(
    ("meddle", "is_moved"),
    [
        (lambda path, stack: None, True),
        (lambda path, stack: stack.enter_context(path.open("ab")), False),
        (lambda path, stack: path.with_name("twin").hardlink_to(path), False),
        (label, False),
        (give_away, False),
    ],
    ids=["plain", "still open", "linked", "labelled", "another user's"],
)
def test_a_file_that_its_worker_could_still_change_is_copied(tmp_path, meddle, is_moved):
    source, destination = tmp_path / "made", tmp_path / "stored"
    source.write_bytes(b"engine")
    source.chmod(0o644)
    inode = source.stat().st_ino
    with contextlib.ExitStack() as stack:
        meddle(source, stack)
        assert take(source, destination) == StoredFile(6, sha256(b"engine"))

    found = destination.stat()
    assert (found.st_ino == inode, destination.read_bytes()) == (is_moved, b"engine")
    assert (found.st_uid, found.st_mode & 0o777) == (os.geteuid(), 0o600)


def test_a_link_that_a_worker_left_is_not_followed(tmp_path):
    (tmp_path / "secret").write_text("not an engine")
    (tmp_path / "made").symlink_to("secret")
    with pytest.raises(OSError, match="symbolic links"):
        take(tmp_path / "made", tmp_path / "stored")
    assert not (tmp_path / "stored").exists()
