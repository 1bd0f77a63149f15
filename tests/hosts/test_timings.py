"""Kernel timings are saved, reused, repaired and moved between hosts."""

import fcntl

from tests.harness.models import scale_model
from tests.harness.site import Site, sha256
from tests.standins.host import L4

A, B, C = (scale_model(factor) for factor in (1, 2, 3))


def timed(*models):
    return sorted(map(sha256, models))


def test_timings_are_reused_unless_damaged_or_retuned(site, classic):
    def loaded():
        return classic.calls("build")[-1].timing_records

    site.drop("a.onnx", A)
    site.start().until("a", state="ready")
    [cache] = site.state.glob("tuning/*.cache")

    with open(f"{cache}.lock", "w") as lock:  # As trtexec and Polygraphy take it.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        site.drop("b.onnx", B)
        site.until("b", progress=lambda progress: progress and progress["elapsed"] > 1)
        site.eventually(lambda: not site.workers())
        assert (site.row("b")["state"], len(classic.calls("build"))) == ("building", 1)
    site.until("b", state="ready")
    assert loaded() == timed(A)

    site.trtd("rebuild", "a", "--retune", "--wait")
    assert loaded() == []
    site.trtd("rebuild", "a", "--wait")
    assert loaded() == timed(A, B)

    cache.write_bytes(b"damaged")
    site.drop("c.onnx", C)
    site.until("c", state="ready")
    assert (loaded(), cache.with_suffix(".damaged").read_bytes()) == ([], b"damaged")
    assert sha256(C).encode() in cache.read_bytes()


def test_timings_move_to_a_host_of_the_same_kind_and_no_other(site, host, classic, tmp_path):
    file = tmp_path / "a100.cache"
    assert "Build a model first" in site.trtd("tuning", "export", file, expect=1).stderr
    site.drop("a.onnx", A)
    site.once()
    site.trtd("tuning", "export", file)

    other = Site(tmp_path / "other")
    other.env |= host.env
    other.configure(classic.target())
    other.trtd("tuning", "import", file)
    other.drop("b.onnx", B)
    other.once()
    assert classic.calls("build")[-1].timing_records == timed(A)

    host.set(gpus=[L4])
    assert "from another GPU" in other.trtd("tuning", "import", file, expect=1).stderr
    assert len(list(other.state.glob("tuning/*.cache"))) == 1
