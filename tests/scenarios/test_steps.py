"""A model's profiles share one copy of it, and the steps that do not depend on shapes."""

from tests.harness.models import scale_model
from tests.repair.graphs import graph, rand

PROFILES = "".join(f"[profiles.p{n}]\nbatch = [1, {n + 1}, {2 * n + 2}]\n" for n in range(4))


def test_a_repair_and_its_conversion_are_made_once_for_all_profiles(site):
    body = """(float[N,64] x, float[N,2,2] m) => (float[N,64] y, float[N] d) {
        y = MatMul(x, w)  d = Det(m) }"""
    site.drop("a.toml", f'[build]\nprecision = "fp16"\n{PROFILES}')
    site.drop("a.onnx", graph(body, w=rand(64, 64) / 8).model)
    assert site.once() == 4
    logs = site.trtd("logs", "a").stdout
    assert [logs.count(step) for step in ("repair the graph", "prove the repair")] == [1, 4]


def test_a_lost_copy_of_the_model_is_made_again(site, valve):
    site.configure(f"[workers]\njobs = 2\n{valve.target}")
    valve.hold()
    site.drop("a.toml", PROFILES)
    site.start().drop("a.onnx", scale_model())
    site.eventually(lambda: len(valve.started()) == 2)
    copies = list(site.state.glob("jobs/*/model/*.onnx"))
    assert len(copies) == 1
    copies[0].unlink()
    valve.release()
    site.wait()
