import json
import platform
from pathlib import Path

import pytest

from tests.compatibility import stored_site
from trtd.store.layout import FORMAT


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored keys are an x86-64 host's")
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_what_an_earlier_release_stored_opens_whole_with_no_rebuild(tmp_path, number):
    stored = json.loads((Path(__file__).parent / f"formats/{number}.json").read_text())
    site, library = stored_site.prepare(tmp_path)
    stored_site.unpack(stored, site)

    assert site.once(expect=1) == 0
    rows = {row["model"]: (row["state"], row["retiring"]) for row in site.status()["engines"]}
    assert rows == {
        "vision/split": ("ready", False),
        "pinned": ("pinned", False),
        "refused": ("failed", False),
        "removed": ("waiting", True),
    }
    assert library.calls() == []
    for name in stored["links"]:
        assert (site.root / name / "model.engine").read_bytes() == stored_site.PLACEHOLDER
    history = site.trtd("explain", "pinned").stdout.partition("HISTORY")[2]
    assert (history.count("built in"), history.count("rolled back")) == (2, 1)
