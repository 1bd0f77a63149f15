"""Each kind of graph that TensorRT refuses builds, and matches the original on unseen inputs."""

import copy
import random

import onnx
import onnx_ir as ir
import pytest

from benchmarks.conformance import suite
from tests.repair.building import build_all
from tests.repair.cases import operators, runtime_forms, structure
from tests.repair.cases.made_by_tools import TOOLS, made_by_tools
from tests.repair.graphs import assert_close, run
from trtd.compiler.repair.rewriter import Rewriter

WRITTEN = structure.CASES | operators.CASES | runtime_forms.CASES
# A build costs ten times what a rewriting does, so these are only rewritten and compared.
UNBUILT = (
    *("uint8_wraps_around", "uint32_hash", "reduced_flags", "integer_matmul", "range_as_nonzero"),
    *("nine_axes_matmul", "nine_axes_slice_and_tile", "sequence_map", "list_read_in_its_loop"),
    *("attention_with_cache", "dilated_pooling", "antialias_of_bytes", "dft", "scatter_min"),
    *("determinant", "inverse", "wide_lrn", "coupled_lstm", "linear_model", "masked_update"),
    *("counted_mask", "compress_then_sum", "attention_with_lengths", "attention_with_past"),
    *("multi_head_with_past", "group_query_with_past", "rotary_and_rms_norms", "large_top_k"),
)
BUILT = {name: case for name, case in WRITTEN.items() if name not in UNBUILT}
# Where values are rounded, the same sums in another order can differ by a step.
TOLERANCES = dict.fromkeys(("dynamic", "qdq", "qlinear", "qlinear_with_pooling"), 0.03)
SAMPLED = 16


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return BUILT | made_by_tools(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, cases):
    models = {name: case.model for name, case in cases.items()}
    # A model that came quantised would otherwise get its rest in fp16, after the repair.
    sidecars = dict.fromkeys(models, '[build]\nfallback_precision = "fp32"')
    return build_all(tmp_path_factory.mktemp("kinds"), models, sidecars)


@pytest.mark.parametrize("name", [*BUILT, *TOOLS])
def test_it_is_repaired_and_gives_the_originals_outputs(cases, outcomes, name):
    case, outcome = cases[name], outcomes[name]
    assert outcome.state == "repaired", outcome.error
    expected = run(case.model, case.feed)
    assert_close(run(outcome.graph, case.feed), expected, TOLERANCES.get(name, 1e-4))
    built = outcome.manifest
    assert [each.name for each in (*built.inputs, *built.outputs)] == [*case.feed, *expected]


@pytest.mark.parametrize("name", UNBUILT)
def test_a_rule_gives_the_originals_outputs(name):
    case = WRITTEN[name]
    rewriter = Rewriter(ir.from_proto(copy.deepcopy(case.model)))
    rewriter.run(refused=(), suspected=())
    assert set(rewriter.applied) > {"opset"} or "functions" in rewriter.applied
    assert_close(run(ir.to_proto(rewriter.model), case.feed), run(case.model, case.feed))


@pytest.mark.parametrize("name", ["dynamic", "qdq", "qlinear", "four_bits"])
def test_quantised_weights_stay_small(cases, outcomes, name):
    def weight_bytes(model):
        return sum(each.ByteSize() - len(each.name) for each in model.graph.initializer)

    assert weight_bytes(onnx.load(outcomes[name].graph)) < 1.5 * weight_bytes(cases[name].model)


@pytest.mark.parametrize("name", ["symmetric_uint8", "qlinear_with_pooling"])
def test_symmetric_activations_stay_in_int8(outcomes, name):
    used = {node.op_type for node in onnx.load(outcomes[name].graph).graph.node}
    assert ("QuantizeLinear" in used, "Round" in used) == (True, False)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("dynamic", "close to the original, not exact"),
        ("scatter_add", "memory"),
        ("normal_floats", "eight times the room"),
        ("squeeze_after_pooling", 'output "y" keeps a dynamic axis of size 1'),
    ],
)
def test_a_repair_with_a_cost_says_so(outcomes, name, note):
    assert note in "\n".join(outcomes[name].manifest.notes)


def test_an_exact_repair_is_used_where_the_close_one_is_not_close(outcomes):
    def is_exact(name):
        return all(repair.exact for repair in outcomes[name].manifest.repairs)

    assert (is_exact("dynamic"), is_exact("dynamic_with_an_outlier")) == (False, True)


def test_a_seeded_sample_of_onnxs_operator_tests_builds(tmp_path):
    sample = suite.sample(SAMPLED, random.Random(0))
    outcomes = build_all(tmp_path, {case.name: case.model for case in sample})
    states = [outcome.state for outcome in outcomes.values()]
    assert "waiting" not in states
    assert states.count("failed") <= SAMPLED // 10
    repaired = [case for case in sample if outcomes[case.name].graph]
    assert repaired
    assert [c.name for c in repaired if not c.is_met_by(str(outcomes[c.name].graph))] == []
