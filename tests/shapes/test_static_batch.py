"""A batch range in the sidecar of a model whose export fixed its batch."""

from tests.shapes.graphs import graph

STATIC = "(float[1, 4] x) => (float[1, 4] y)"
RANGE = "[profiles.default]\nbatch = [1, 2, 4]"


def test_the_batch_is_freed_or_the_slot_fails_with_a_cure(site):
    sidecars = {"freed": RANGE, "mixing": RANGE, "off": f"[build]\nrepair = false\n{RANGE}"}
    for name, sidecar in sidecars.items():
        mixes = "m = ReduceMean(x) y = Sub(x, m)" if name == "mixing" else "y = MatMul(x, w)"
        site.drop(f"{name}.onnx", graph(STATIC, mixes, w=(4, 4)))
        site.drop(f"{name}.toml", sidecar)
    site.once(expect=1)
    site.trtd("path", "freed", "--shape", "x=4x4")

    for name in ("mixing", "off"):
        assert "Set batch = 1 there" in site.row(name)["error"]
        site.drop(f"{name}.toml", sidecars[name].replace("[1, 2, 4]", "1"))
    site.once()
