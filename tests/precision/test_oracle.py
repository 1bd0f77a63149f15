"""A worker's oracle loads an original once, runs equal cases once, and keeps little."""

import shutil
from collections import Counter

import numpy as np
import onnx
import pytest

from tests.precision.conversion import batches, span
from tests.precision.graphs import dense_model, normal, text_model
from trtd.compiler.graph.session import Session
from trtd.compiler.verify import oracle
from trtd.compiler.verify.oracle import Oracle
from trtd.compiler.verify.proof import CannotProve, prove

SIGNATURE = "g (float[batch, 32] x) => (float[batch, 32] y)"


@pytest.fixture
def work(monkeypatch):
    """Counts what oracles do with their originals."""
    counts = Counter()

    def counted(name, function):
        def call(*arguments, **options):
            counts[name] += 1
            return function(*arguments, **options)

        return call

    class Plain(Session):
        __init__ = counted("sessions", Session.__init__)
        run = counted("runs", Session.run)

    class Probed(oracle.ProbedSession):
        __init__ = counted("sessions", oracle.ProbedSession.__init__)
        run = counted("runs", oracle.ProbedSession.run)

    monkeypatch.setattr(oracle, "read_model", counted("loads", oracle.read_model))
    monkeypatch.setattr(oracle, "Session", Plain)
    monkeypatch.setattr(oracle, "ProbedSession", Probed)
    return counts


def prove_against(conversion, repair=None):
    repaired = conversion.folder / "repaired.onnx"
    onnx.save(repair, repaired) if repair else shutil.copy(conversion.original, repaired)
    return prove(conversion.original, repaired, {"x": batches(32)}, {}, None, 0.999)


def test_six_profiles_a_proof_and_a_search_share_one_original(conversion, work):
    conversion.put(dense_model()).convert("fp16")
    first = conversion.check(x=batches(32))
    assert work == {"loads": 1, "sessions": 1, "runs": 68}
    for most in range(2, 7):
        assert conversion.check(x=span([1, 32], [1, 32], [most, 32])) == first
    assert work["runs"] == 68
    assert prove_against(conversion).cosine == pytest.approx(1)
    conversion.search(None, 0.99, x=batches(32))
    assert (work["loads"], work["sessions"]) == (1, 1)


def test_a_search_leaves_the_original_as_it_was(conversion):
    data = conversion.data(x=normal(16, 32))
    conversion.put(dense_model()).convert("int8", calibration=data, fallback_precision="fp16")
    first = conversion.check(data, x=batches(32))
    before = str(Oracle.of(conversion.original, {}, []).model)
    conversion.search(data, 0.99999, x=batches(32))
    assert str(Oracle.of(conversion.original, {}, []).model) == before
    assert conversion.check(data, x=batches(32)) == first


def test_each_proof_of_a_random_graph_draws_the_same_numbers(conversion):
    conversion.put(text_model(f"{SIGNATURE} {{ noise = RandomNormalLike(x) y = Add(x, noise) }}"))
    assert [prove_against(conversion).cosine for _ in range(2)] == pytest.approx([1, 1])


def test_fixed_inputs_tell_two_originals_of_one_file_apart(conversion):
    conversion.put(text_model("g (float[2] x, float k) => (float[2] y) { y = Mul(x, k) }"))
    case = {"x": np.ones(2, np.float32)}
    outputs = [Oracle.of(conversion.original, {"k": k}, []).run(case)["y"][0] for k in (2, 3, 2)]
    assert outputs == [2, 3, 2]


def test_a_large_model_keeps_no_session_and_few_outputs(conversion, work, monkeypatch):
    monkeypatch.setattr(oracle, "_KEPT_WEIGHT_BYTES", 1 << 16)
    monkeypatch.setattr(oracle, "_KEPT_OUTPUT_BYTES", 2 * 1024 * 4)
    text = "g (float[1, 32] x) => (float[1, 1024] y) { y = MatMul(x, w) }"
    conversion.put(text_model(text, w=normal(32, 1024)))
    for values in ([1, 2, 3], [3, 2], [1]):
        with Oracle.of(conversion.original, {}, []) as judge:
            for value in values:
                judge.run({"x": np.full((1, 32), value, np.float32)})
    assert work == {"loads": 1, "sessions": 2, "runs": 4}


NOISY = """k = Constant<value_float = 1e3>() share = Constant<value_float = 0.15>()
    a = Mul(x, k) s = Sin(a) t = Mul(s, share) noise = Mul(t, x) y = Add(x, noise)"""


@pytest.mark.parametrize(
    ("original", "repair", "cure"),
    [
        ("y = Identity(x)", NOISY, "min_cosine"),
        ("y = Relu(x)", "y = Abs(x)", None),  # It is wrong for some inputs, and not noisy.
        ("y = Abs(x)", "a = Abs(x) y = Neg(a)", None),
        (
            "s = Constant<value_ints = [7]>() y = Reshape(x, s)",
            "y = Relu(x)",
            "samples",
        ),
    ],
)
def test_a_failed_proof_names_the_setting_that_may_cure_it(conversion, original, repair, cure):
    conversion.put(text_model(f"{SIGNATURE} {{ {original} }}"))
    with pytest.raises(CannotProve) as failure:
        prove_against(conversion, text_model(f"{SIGNATURE} {{ {repair} }}"))
    assert (failure.value.cure, "verify" in str(failure.value)) == (cure, bool(cure))
    assert "verify" not in failure.value.cause


def test_functions_are_inlined_again_only_for_other_exemptions(conversion, work):
    text = f"""{SIGNATURE} {{ y = local.Twice(x) }}
        <domain: "local", opset_import: ["": 17]> Twice (a) => (b) {{ b = Add(a, a) }}"""
    conversion.put(text_model(text))
    graphs = [Oracle.of(conversion.original, {}, kept).model.graph for kept in ((), [], ["Twice"])]
    assert ([graph[0].op_type for graph in graphs], work["loads"]) == (["Add", "Add", "Twice"], 2)
