"""A model's profiles share its steps, and the workers that do them."""

from benchmarks.speed.profiles import MODEL
from tests.harness.models import scale_model


def profiles(*batches):
    return "".join(f"[profiles.b{n}]\nbatch = [1, 1, {n}]\n" for n in batches)


def test_a_repair_is_made_once_and_proved_for_each_profile(site):
    def count(heading):
        return sum(log.read_text().count(f" {heading}\n") for log in site.state.glob("logs/*"))

    site.drop("a.toml", '[build]\nprecision = "fp16"\n' + profiles(2, 3, 4))
    site.drop("a.onnx", MODEL)
    assert site.once() == 3
    # The original is converted too, before TensorRT refuses it.
    assert [*map(count, ("repair the graph", "convert to fp16", "prove the repair"))] == [1, 2, 3]
    for slot in ("a@b2", "a@b3", "a@b4"):
        assert "Det" in site.trtd("logs", slot).stdout, "each log has the parser's refusal"

    site.drop("a.toml", '[build]\nprecision = "fp16"\n' + profiles(2, 3, 4, 5))
    assert site.once() == 1
    assert [*map(count, ("repair the graph", "prove the repair"))] == [1, 4]
    assert site.manifest("a@b5")["repairs"][-1]["operators"] == ["Det"]
    assert (site.workers(), list(site.state.glob("jobs/*"))) == ([], [])


def test_a_builder_that_is_used_again_gives_what_a_new_one_does(site, valve):
    """A target with an interpreter of its own gets a new builder each time."""

    def built():
        site.once()
        slots = ("a@b2", "a@b64", "a@b8")
        return [(site.engine(slot).read_bytes(), site.manifest(slot)["memory"]) for slot in slots]

    site.drop("a.toml", profiles(2, 64, 8))
    site.drop("a.onnx", scale_model())
    afresh = built()
    assert len(set(valve.started())) == 3

    site.engines.rename(site.root / "earlier")
    site.configure("[workers]\njobs = 1")
    assert built() == afresh


def test_a_lost_copy_of_the_model_is_made_again(site, valve):
    site.configure(f"[workers]\njobs = 2\n{valve.target}")
    valve.hold()
    site.drop("a.toml", profiles(2, 3, 4, 5))
    site.start().drop("a.onnx", scale_model())
    site.eventually(lambda: len(valve.started()) == 2)
    copies = list(site.state.glob("jobs/*/model/*.onnx"))
    assert len(copies) == 1
    copies[0].unlink()
    valve.release()
    site.wait()
