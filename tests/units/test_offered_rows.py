"""The slots that a server waits for with `--usable`, when one profile has no engine."""

import pytest

from trtd.status.report import Report, Row


@pytest.mark.parametrize(
    ("serving", "added", "is_offered"),
    [
        ("stale", {"state": "failed"}, False),
        ("stale", {"state": "building"}, False),
        ("current", {"state": "waiting", "held": True}, False),
        ("current", {"state": "building"}, True),
        ("current", {"state": "failed"}, True),
        ("none", {"state": "failed"}, True),
    ],
)
def test_a_profile_that_an_unpublished_version_adds_is_left_out(serving, added, is_offered):
    path = None if serving == "none" else "default/a@p/model.engine"
    old, new = (
        Row("default", "a", "p", "waiting", serving, path=path),
        Row("default", "a", "q", **added),
    )
    assert Report(engines=(old, new)).offered == ([old, new] if is_offered else [old])
