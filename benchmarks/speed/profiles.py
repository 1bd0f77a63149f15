"""How processor time grows with a model's profiles: python -m benchmarks.speed.profiles"""

import resource
import statistics
import tempfile
from pathlib import Path

from tests.harness.site import Site
from tests.repair.graphs import graph, rand

ROUNDS = 3
# TensorRT refuses Det, so the model is repaired, converted and checked.
MODEL = graph(
    """(float[N,64] x, float[N,2,2] m) => (float[N,64] y, float[N] d) {
    h = MatMul(x, w)  y = Relu(h)  d = Det(m) }""",
    w=rand(64, 64) / 8,
).model


def processor_time(profiles: int) -> float:
    """Of `run --once` and all its children."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        tables = (f"[profiles.p{n}]\nbatch = [1, {n + 1}, {2 * n + 2}]\n" for n in range(profiles))
        site.drop("a.toml", '[build]\nprecision = "fp16"\n' + "".join(tables))
        site.drop("a.onnx", MODEL)
        before = used()
        assert site.once() == profiles
        assert site.manifest("a@p0")["repairs"]
        return used() - before


if __name__ == "__main__":
    pairs = [(processor_time(1), processor_time(6)) for _ in range(ROUNDS)]
    one, six = map(statistics.median, zip(*pairs, strict=True))
    print(f"One profile: {one:.2f} s. Six: {six:.2f} s, which is {six / one:.2f} times as much.")
