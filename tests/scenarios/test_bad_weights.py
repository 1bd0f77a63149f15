"""Weights that are not numbers never replace an engine."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.harness.models import model_of, scale_model, split_weights, tensor
from tests.operating.steps import publish, serves

node = helper.make_node
NAN, INF = np.float32("nan"), np.float32("inf")


def with_one(value, dtype=np.float32, count=64):
    weights = np.ones(count, dtype)
    weights[-1] = value
    return weights


def using(weights, *nodes):
    return model_of(nodes, [tensor("x", [64])], [tensor("y", [64])], {"w": np.asarray(weights)})


MUL, MATMUL, ADD = (node(op, ["x", "w"], ["y"]) for op in ("Mul", "MatMul", "Add"))
CAST = node("Cast", ["w"], ["v"], to=TensorProto.FLOAT), node("Mul", ["x", "v"], ["y"])
PICK = node("IsInf", ["x"], ["bad"]), node("Where", ["bad", "w", "x"], ["y"])
LISTED = helper.make_tensor("", TensorProto.FLOAT, [2], [1, NAN])


@pytest.mark.parametrize(
    ("model", "is_suspect", "fault"),
    [
        (using(with_one(NAN, count=300_000), MUL), True, '"w" holds NaN'),
        (using(NAN, MUL), True, '"w" holds NaN'),
        (using(with_one(NAN, np.float16), *CAST), True, '"w" holds NaN'),
        (using(with_one(NAN, np.float64), *CAST), True, '"w" holds NaN'),
        (using(0, node("Constant", [], ["v"], value=LISTED), CAST[1]), True, '"v" holds NaN'),
        (using(with_one(INF), MATMUL), True, '"w" holds infinity'),
        (using(with_one(-INF), ADD), True, None),
        (using(NAN, *PICK), True, None),
        (using(with_one(NAN), node("Relu", ["x"], ["y"])), True, None),
        (using(-INF, ADD), False, None),
        (using(with_one(np.finfo(np.float32).min), MUL), False, None),
        (using(with_one(65504, np.float16), *CAST), False, None),
    ],
)
def test_only_values_that_would_spoil_the_answers_are_faults(tmp_path, model, is_suspect, fault):
    from trtd.compiler.bad_weights import FindBadWeights
    from trtd.models.weights import may_have_bad_weights

    (path := tmp_path / "a.onnx").write_bytes(model.SerializeToString())
    assert may_have_bad_weights(path) == is_suspect
    assert FindBadWeights(model=str(path)).work(tmp_path) == ([fault] if fault else [])


def test_nan_weights_fail_and_the_old_engine_stays(site):
    publish(site.start(), 1)
    graph, data = split_weights(scale_model(NAN), "a.data")
    site.drop("a.data", data)
    site.drop("a.onnx", graph)
    assert '"w" holds NaN' in " ".join(site.wait(expect=1).stderr.split())
    assert (site.row("a")["state"], serves(site, "a", scale_model(1))) == ("failed", True)


def test_a_model_whose_outputs_are_not_finite_on_its_samples_fails(site):
    def root(factor):
        nodes = [node("Mul", ["x", "w"], ["v"]), node("Sqrt", ["v"], ["y"])]
        weights = {"w": np.full(64, factor, np.float32)}
        return model_of(nodes, [tensor("x", [1, 64])], [tensor("y", [1, 64])], weights)

    np.savez(site.models / "samples.npz", x=np.ones((4, 64), np.float32))
    site.drop("a.toml", '[build]\nverify.data = "samples.npz"')
    publish(site.start(), root(1))
    site.drop("a.onnx", root(-1))
    site.wait(expect=1)
    assert (site.row("a")["state"], serves(site, "a", root(1))) == ("failed", True)
