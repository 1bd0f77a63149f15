"""Who may read a file, by its mode, its ACL and its folders."""

import os
import struct

import pytest

from trtd.base import audience
from trtd.base.audience import EVERYONE, PRIVATE, Audience

GROUP = Audience(group=os.getegid())


def acl(group, named_user, others):
    entries = [(1, 6, -1), (2, named_user, 4242), (4, group, -1), (16, 4, -1), (32, others, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "models").mkdir()
    (path := tmp_path / "models/a.onnx").touch()
    return path


@pytest.mark.parametrize(
    ("folder", "file", "expected"),
    [
        (0o755, 0o644, EVERYONE),
        (0o711, 0o444, EVERYONE),
        (0o755, 0o640, GROUP),
        (0o750, 0o644, GROUP),
        (0o700, 0o644, PRIVATE),
        (0o755, 0o604, PRIVATE),
    ],
)
def test_only_folders_that_do_not_guard_the_copy_too_count(model, tmp_path, folder, file, expected):
    model.chmod(file)
    model.parent.chmod(folder)
    tmp_path.chmod(0o700)
    (link := tmp_path / "link.onnx").symlink_to(model)
    assert audience.for_copy([link], tmp_path / "engines") == expected
    assert audience.for_copy([link], tmp_path.parent / "engines") == PRIVATE


@pytest.mark.parametrize(
    ("entries", "expected"),
    [(acl(0, 4, 0), PRIVATE), (acl(4, 0, 4), PRIVATE), (acl(4, 4, 0), GROUP)],
    ids=["one user let in", "one user shut out", "the group too"],
)
def test_an_acl_is_not_taken_for_its_mask(model, entries, expected):
    os.setxattr(model, "system.posix_acl_access", entries)
    assert audience.of(model) == expected


def test_a_group_that_trtd_is_not_in_gets_nothing(model, monkeypatch):
    model.chmod(0o640)
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    monkeypatch.setattr(os, "getegid", lambda: 4242)
    monkeypatch.setattr(os, "getgroups", list)
    assert audience.of(model) == PRIVATE
