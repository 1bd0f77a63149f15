"""Triton batches a model only if it can cut the outputs apart again."""

import json
import shutil

import numpy as np
import pytest
from onnx import helper

from tests.exports.repository import tensors
from tests.harness.models import INT64, model_of, scale_model, tensor
from tests.precision.graphs import normal, text_model
from tests.standins.host import A100, L4, Host, compile_driver
from trtd.compiler.shapes.batching import prove_batch
from trtd.compiler.steps import CompareRows


def model(nodes, inputs, output, **weights):
    """Every model here declares that its output's first axis is the batch."""
    made = [helper.make_node(op, ins.split(), [out], **more) for op, ins, out, more in nodes]
    arrays = {name: np.array(value) for name, value in weights.items()}
    return model_of(made, [tensor("x", ["n", *inputs])], [tensor("y", ["n", *output])], arrays)


def rows():
    return model([("Reshape", "x to", "y", {})], [100, 6], [6], to=[-1, 6])


def flattened():
    return model([("Reshape", "x to", "y", {})], [100, 6], [600], to=[-1, 600])


GRAPHS = {
    "rows": (rows(), False),
    "flattened": (flattened(), True),
    "first_seven": (model([("Slice", "x a b a", "y", {})], [4], [4], a=[0], b=[7]), False),
    "pairs": (model([("Gemm", "x x", "y", {"transB": 1})], [4], ["m"]), False),
}


@pytest.mark.parametrize(("graph", "is_proved"), GRAPHS.values(), ids=GRAPHS)
def test_a_graph_is_examined_whatever_it_declares(tmp_path, graph, is_proved):
    (tmp_path / "a.onnx").write_bytes(graph.SerializeToString())
    rest = [dim.dim_value for dim in graph.graph.input[0].type.tensor_type.shape.dim[1:]]
    shapes = {"x": {"min": [1, *rest], "opt": [1, *rest], "max": [8, *rest]}}
    recipe = {"shapes": shapes, "values": {}, "settings": {"fixed": {}}}
    assert prove_batch(tmp_path / "a.onnx", recipe) is is_proved


def test_a_size_that_depends_on_the_data_proves_nothing(tmp_path):
    nodes = [
        helper.make_node("NonZero", ["mask"], ["z"]),
        helper.make_node("Transpose", ["z"], ["y"]),
    ]
    graph = model_of(nodes, [tensor("mask", ["n"], INT64)], [tensor("y", ["n", 1], INT64)])
    (tmp_path / "a.onnx").write_bytes(graph.SerializeToString())
    shapes = {"mask": {"min": [1], "opt": [1], "max": [8]}}
    recipe = {"shapes": shapes, "values": {}, "settings": {"fixed": {}}}
    assert not prove_batch(tmp_path / "a.onnx", recipe)


def test_the_builder_settles_it_and_the_manifest_records_it(site, repository):
    site.configure(repository.table())
    for name, (graph, _) in GRAPHS.items():
        site.drop(f"{name}.onnx", graph)
    site.once()
    assert {name: repository.config(name).max_batch_size for name in GRAPHS} == {
        name: 1024 * is_proved for name, (_, is_proved) in GRAPHS.items()
    }
    assert all(site.manifest(name)["batchable"] is proved for name, (_, proved) in GRAPHS.items())
    config = repository.config("rows")
    assert [dims for _, _, dims in tensors([*config.input, *config.output])] == [
        [-1, 100, 6],
        [-1, 6],
    ]
    assert "and 2 more: max_batch_size is 0" in site.stored_report()["notes"][0]


def text(body, signature="(float[n, 8] x) => (float[n, 8] y)", **weights):
    return text_model(f"g {signature} {{ {body} }}", **weights)


MIXING = {
    "centred": text("m = ReduceMean<axes = [0]>(x) y = Sub(x, m)"),
    "loudest": text("a = Abs(x) m = ReduceMax(a) y = Div(x, m)"),
    "softmax": text("y = Softmax<axis = 0>(x)"),
    "running": text("y = CumSum(x, zero)", zero=np.array(0)),
    "by_count": text("s = Size(x) f = Cast<to = 1>(s) y = Div(x, f)"),
    "noisy": text("r = RandomNormalLike(x) m = ReduceMax(x) z = Add(r, m) y = Add(x, z)"),
}
APART = {
    "centred_alone": text("m = ReduceMean<axes = [1]>(x) y = Sub(x, m)"),
    "dense": text("h = MatMul(x, w) y = Softmax(h)", w=normal(8, 8)),
    "logarithm": text("y = Log(x)"),
    "noisy_alone": text("r = RandomNormalLike(x) y = Add(x, r)"),
}


@pytest.mark.parametrize("name", MIXING | APART)
def test_a_row_is_compared_alone_and_beside_others(tmp_path, name):
    (tmp_path / "a.onnx").write_bytes((MIXING | APART)[name].SerializeToString())
    shapes = {"x": {"min": [1, 8], "opt": [1, 8], "max": [8, 8]}}
    step = CompareRows(model=str(tmp_path / "a.onnx"), fixed={}, shapes=shapes)
    assert step.work(tmp_path) == ("y" if name in MIXING else "")


def test_requests_are_not_joined_if_one_would_change_anothers_answer(site, repository):
    site.configure(repository.table() + 'config.meant = "max_batch_size: 8"')
    models = {"centred": MIXING["centred"], "meant": MIXING["loudest"], "dense": APART["dense"]}
    for name, graph in models.items():
        site.drop(f"{name}.onnx", graph)
    site.once()
    assert [repository.config(name).max_batch_size for name in models] == [0, 8, 16384]
    (note,) = site.stored_report()["notes"]
    assert "centred" in note
    assert "would change another's answer" in note


def test_stored_engines_are_examined_and_not_rebuilt(site, repository):
    graphs = {"rows": rows(), "flattened": flattened(), "changed": scale_model()}
    for name, graph in graphs.items():
        site.drop(f"{name}.onnx", graph)
    site.once()
    for name in graphs:  # As the first release wrote them.
        path, manifest = site.entry(name) / "manifest.json", site.manifest(name)
        manifest.pop("batchable", None)
        path.unlink()
        path.write_text(json.dumps(manifest))
    shutil.rmtree(site.engines / ".store/sources")
    site.drop("changed.onnx", b"no longer a model")
    site.configure(repository.table())

    assert site.once(expect=1) == 0
    assert [repository.config(name).max_batch_size for name in graphs] == [0, 1024, 0]
    assert "model has since changed" in " ".join(site.stored_report()["notes"])

    site.drop("flattened.onnx", b"the proof is stored")
    site.drop("changed.onnx", scale_model())
    assert site.once(expect=1) == 0
    assert [repository.config(name).max_batch_size for name in graphs] == [0, 1024, 8]


def test_gpus_are_named_and_a_running_triton_is_told(site, repository, triton, tmp_path):
    site.configure(repository.table(url=triton.url))
    site.drop("a.onnx", scale_model())
    site.once()
    assert not repository.config("a").instance_group
    host = Host(tmp_path / "host", compile_driver(tmp_path))
    host.set(gpus=[A100, L4], driver="580.65.06")
    assert "Set the export's gpus" in site.trtd("doctor", env=site.env | host.env).stdout

    site.configure(repository.table(url=triton.url, gpus=[2, "0"]))
    site.once()
    (group,) = repository.config("a").instance_group
    assert (group.kind, list(group.gpus)) == (group.KIND_GPU, [0, 2])
    site.once()
    assert triton.requests == [("load", "a", 1)] * 2
