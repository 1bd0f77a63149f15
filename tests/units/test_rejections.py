"""What a rollback's rejection keeps out of a slot."""

import pytest

from trtd.store.versions import Version, Versions

P, Q = "default/p", "default/q"


def rolled_back(*served):
    """From the last to the first. Each is a digest and its settings, which make its key."""
    arrivals = [Version(key, key.split()[0], 0, keys={P: key}, served={P}) for key in served]
    versions = Versions("a", arrivals, serving={P: served[0]})
    versions.reject(P, served[-1], arrivals[0].digest)
    return versions


def bars(versions, key, place=P):
    return versions.bars(place, key.split()[0], key)


@pytest.mark.parametrize(
    ("served", "place", "key", "is_barred"),
    [
        (["v1 small", "v2 small"], P, "v2 small", True),
        (["v1 small", "v2 small"], P, "v2 wide", True),
        (["v1 small", "v2 small"], Q, "v2 small", True),
        (["v1 small", "v2 small"], P, "v3 small", False),
        (["v1 small", "v2 small", "v2 wide"], P, "v2 small", True),
        (["v1 small", "v1 wide"], P, "v1 wide", True),
        (["v1 small", "v1 wide"], P, "v1 wider", False),
        (["v1 small", "v1 wide"], Q, "v1 wide", False),
    ],
)
def test_a_rollback_rejects_the_weights_unless_it_keeps_them(served, place, key, is_barred):
    assert bars(rolled_back(*served), key, place) == is_barred


def test_unpin_allows_one_arrival_as_it_was():
    versions = rolled_back("v1 small", "v2 small")
    versions.arrivals[-1].is_allowed = True
    assert (bars(versions, "v2 small"), bars(versions, "v2 wide")) == (False, True)
    versions.arrivals.append(Version("v3", "v3", 0, keys={P: "v3 small"}))
    assert bars(versions, "v2 small")


def test_rejected_weights_that_serve_again_may_get_other_settings_and_slots():
    versions = rolled_back("v1 small", "v2 small")
    versions.serving[P] = "v2 small"
    assert (bars(versions, "v2 wide"), bars(versions, "v2 small", Q)) == (False, False)
    assert versions.is_rejected(P, "v2", "v2 small")
