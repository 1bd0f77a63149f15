"""A target that is added while a model's files hold a version that the others do not serve."""

import numpy as np

from tests.harness.models import scale_model
from tests.operating.steps import publish, serves
from tests.scenarios.test_interface_changes import renamed


def test_a_new_target_starts_from_what_is_served_and_is_held_or_pinned_likewise(site):
    site.start()
    for name in ("held", "failed", "pinned"):
        publish(site, 1, name=name)
    publish(site, 2, name="pinned")
    site.trtd("rollback", "pinned")
    site.drop("held.onnx", renamed())
    site.drop("failed.onnx", scale_model(np.nan))
    site.until("held", held=True)

    site.configure("[targets.default]\n[targets.next]")
    site.trtd("reload")
    site.wait("--target", "next", "--usable")
    assert "trtd accept held" in site.wait("held", "--target", "next", expect=1).stderr
    site.wait("pinned", "--target", "next")
    for name in ("held", "failed", "pinned"):
        assert site.entry(name, "next") == site.entry(name)
        assert serves(site, name, scale_model(1))
    site.trtd("accept", "held")
    assert (site.entry("held", "next"), serves(site, "held", renamed())) == (
        site.entry("held"),
        True,
    )

    site.configure(retire_after="0s")
    site.trtd("reload")
    site.eventually(lambda: not any(site.engines.glob("next/*")))
    assert site.row("pinned")["state"] == "pinned"
