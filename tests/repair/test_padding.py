"""Sizes that depend on the data are padded, where no output's size does."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.repair.building import build_all
from tests.repair.graphs import assert_close, f32, graph, i64, ints, rand, rewritten, run
from trtd.compiler.graph.labels import is_named
from trtd.compiler.repair.diagnosis import fixable_inputs
from trtd.compiler.repair.task import rewrite
from trtd.compiler.steps import Rewrite
from trtd.compiler.verify.proof import CannotProve, prove
from trtd.compiler.verify.purposes import purposes_of

SMALL = {
    **{f"i{n}": i64(n) for n in (0, 1, 2, 5, 6)},
    **{f"s{n}": np.int64(n) for n in (0, 1, 2)},
    "last": i64(-1),
    "all": i64(2**63 - 1),
    "row": i64(1, 1, -1),
    "limit": f32(3),
    "iou": f32([0.3]),
    "none": i64(),
}
FILTER = """m = Greater(s,limit)  z = NonZero(m)  at = Squeeze(z,i0)
    b2 = Gather(b,at)  p = Gather(s,at)"""
SEARCH = """b3 = Unsqueeze(b2,i0)  p3 = Reshape(p,row)  n = NonMaxSuppression(b3,p3,all,iou)
    k = Gather<axis=1>(n,s2)"""
BEST = "k6 = Slice(k,i0,i6,i0)  d = Gather(b2,k6)  c = Shape<end=1>(d)  more = Sub(i6,c)"
PAD = "pads = Concat<axis=0>(i0,i0,more,i0)  y = Pad(d,pads)"


def detector(*parts, result="float[6,4]", inputs="float[N,4] b, float[N] s", **weights):
    text = "  ".join(parts)
    words = set(text.translate(str.maketrans("(),", "   ")).split())
    small = {name: value for name, value in SMALL.items() if name in words}
    return graph(f"({inputs}) => ({result} y) {{ {text} }}", **small, **weights)


PADDED = {
    "pad": detector(FILTER, SEARCH, BEST, PAD),
    "concat": detector(
        FILTER,
        SEARCH,
        BEST,
        "r = Concat<axis=0>(more,four)  e = ConstantOfShape(r)  y = Concat<axis=0>(d,e)",
        four=i64(4),
    ),
    "assigned": detector(
        FILTER,
        SEARCH,
        BEST,
        "l = Squeeze(c,i0)  r = Range(s0,l,s1)  u = Unsqueeze(r,i1)  y = ScatterND(blank,u,d)",
        blank=rand(6, 4),
    ),
    "guarded": detector(
        FILTER,
        f"""count = Size(b2)  is_empty = Equal(count,s0)
        kept = If(is_empty) <then_branch = t () => (int64[?] e) {{ e = Identity(none) }},
            else_branch = f () => (int64[?] k) {{ {SEARCH} }}>""",
        BEST.replace("Slice(k,", "Slice(kept,"),
        PAD,
    ),
    "best_scores": detector(
        FILTER,
        """n = Shape(p)  both = Concat<axis=0>(n,i6)  c = ReduceMin(both)
        top, order = TopK(p,c)  g = Gather(b2,order)
        peak = ReduceSum(b2)  d = Add(g,peak)  more = Sub(i6,c)""",
        PAD,
    ),
    "searched_twice": detector(
        FILTER,
        """again = NonZero(m)  t = Transpose(again)  q = GatherND(s,t)  u = Unsqueeze(q,i1)
        moved = Add(b2,u)  d = Slice(moved,i0,i6,i0)  c = Shape<end=1>(d)  more = Sub(i6,c)""",
        PAD,
    ),
    "last_rows": detector(
        FILTER,
        "d = Slice(b2,back,all,i0)  c = Shape<end=1>(d)  more = Sub(i6,c)",
        PAD,
        back=i64(-6),
    ),
    "sums_to_the_end": detector(
        FILTER,
        "r = CumSum<reverse=1>(b2,s0)  d = Slice(r,i0,i6,i0)",
        "c = Shape<end=1>(d)  more = Sub(i6,c)",
        PAD,
    ),
    "filtered_after_the_search": detector(
        "b2 = Identity(b)  p = Identity(s)",
        SEARCH.replace("k = ", "found = "),
        "q = Gather(s,found)  m = Greater(q,limit)  z = NonZero(m)  at = Squeeze(z,i0)",
        "k = Gather(found,at)",
        BEST,
        PAD,
    ),
    "viewed_by_a_computed_shape": detector(
        FILTER,
        "w = Shape<start=1>(b)  v = Concat<axis=0>(last,w)  r = Reshape(b2,v)",
        "d = Slice(r,i0,i6,i0)  c = Shape<end=1>(d)  more = Sub(i6,c)",
        PAD,
    ),
    "infinite_scores": detector(
        FILTER,
        """high = Greater(p,four)  q = Where(high,p,never)  n = Shape(q)
        both = Concat<axis=0>(n,i6)  c = ReduceMin(both)  top, order = TopK(q,c)
        d = Gather(b2,order)  more = Sub(i6,c)""",
        PAD,
        four=f32(4),
        never=f32(-np.inf),
    ),
    "one_row_or_all": detector(
        FILTER,
        """count = Size(b2)  is_empty = Equal(count,s0)
        d = If(is_empty) <then_branch = t () => (float[?,4] e) { e = Identity(b) },
            else_branch = f () => (float[1,4] k) { r = Gather(b2,s0)  k = Unsqueeze(r,i0) }>
        y = ReduceSum(d,i0)""",
        result="float[1,4]",
    ),
    "one_row_against_all": detector(
        "top = ReduceMax(s)  j = ArgMax(s)  n = Shape(s)  l = Squeeze(n,i0)  r = Range(s0,l,s1)",
        "m = Equal(r,j)  z = NonZero(m)  at = Squeeze(z,i0)  one = Gather(b,at)  d = Mul(one,b)",
        "t = Transpose(d)  e = ReduceSum(t,i1)  y = Add(e,top)",
        result="float[4,1]",
    ),
    "summed_in_a_product": detector(
        FILTER, "t = Transpose(b2)  y = MatMul(t,b2)", result="float[4,4]"
    ),
    "place_of_the_least": detector(
        FILTER, "a = Concat<axis=0>(p,top)  y = ArgMin(a)", result="int64[1]", top=f32([7])
    ),
    "classes": detector(
        """d = NonMaxSuppression<center_point_box=1>(b,s,i2,iou,limit)
        c = Shape<end=1>(d)  more = Sub(twelve,c)""",
        PAD,
        result="int64[12,3]",
        inputs="float[2,N,4] b, float[2,3,N] s",
        twelve=i64(12),
    ),
}
LEFT = {
    "output": detector(FILTER, SEARCH, "y = Gather(b2,k)", result="float[K,4]"),
    "rows_mix": detector(
        FILTER, "d = Softmax<axis=0>(b2)  y = ReduceSum(d,i0)", result="float[1,4]"
    ),
    "branches_of_other_shapes": detector(
        FILTER,
        """count = Size(b2)  is_empty = Equal(count,s0)
        y = If(is_empty) <then_branch = t () => (float[1] e) { e = Identity(iou) },
            else_branch = f () => (float[4] k) { k = Gather(b2,s0) }>""",
        result="float[K]",
    ),
    "columns_first": detector(
        FILTER,
        "t = Transpose(b2)  f = Reshape(t,last)  g = Slice(f,i0,i5,i0)  y = ReduceSum(g)",
        result="float[1]",
    ),
}
BAGS = graph(
    """(int64[K] ids, int64[4] offsets) => (float[4,8] y) {
    n = Shape(ids)  edges = Concat<axis=0>(offsets,n)
    y = Loop(bags,yes) <body = l (int64 i, bool go) => (bool on, float[8] sum) {
        on = Identity(go)  at = Unsqueeze(i,zero)  after = Add(at,one)
        a = Gather(edges,at)  b = Gather(edges,after)  some = Slice(ids,a,b,zero)
        rows = Gather(table,some)  sum = ReduceSum<keepdims=0>(rows,zero) }> }""",
    feed={"ids": ints(0, 50, 12), "offsets": i64(0, 2, 2, 9)},
    bags=np.int64(4),
    yes=np.array(True),
    table=rand(50, 8),
    zero=i64(0),
    one=i64(1),
)


def feeds(case):
    """From no box above the limit to all of them. Scores are whole numbers, so many are equal."""
    boxes, scores = (*case.feed["b"].shape[:-2], 40, 4), (*case.feed["s"].shape[:-1], 40)
    for level in (-9, 1, 2, 3, 9):
        yield {"b": rand(*boxes, seed=level + 9) + 1, "s": np.round(rand(*scores) + level)}


@pytest.mark.parametrize("name", PADDED)
def test_the_padded_graph_gives_the_originals_rows(name):
    case = PADDED[name]
    model = ir.to_proto(rewritten(case, ["NonZero"]).model)
    assert not {"NonZero", "NonMaxSuppression", "If"} & {node.op_type for node in model.graph.node}
    for feed in feeds(case):
        assert_close(run(model, feed), run(case.model, feed), 1e-6)


@pytest.mark.parametrize("name", LEFT)
def test_a_graph_that_padding_would_change_is_left_whole(name):
    rewriter = rewritten(LEFT[name], ["NonZero"])
    assert "padding" not in rewriter.applied
    feed = list(feeds(LEFT[name]))[-1]
    assert_close(run(ir.to_proto(rewriter.model), feed), run(LEFT[name].model, feed))


def test_the_gate_takes_the_padded_rows_for_a_list_of_detections():
    purpose = purposes_of(rewritten(PADDED["pad"], ["NonZero"]).model.graph)["y"]
    assert (purpose.may_be_boxes, purpose.is_ranked) == (True, True)


def test_a_constant_is_no_cure_while_a_count_depends_on_the_data():
    text = """(float[N] x, float k) => (float[M] r, int64[1,C] z) {
        r = Range(zero,k,one)  z = NonZero(x) }"""
    model = ir.from_proto(graph(text, zero=f32(0), one=f32(1)).model)
    assert fixable_inputs(model.graph) == []
    model.graph[-1].op_type = "Shape"
    assert fixable_inputs(model.graph) == ["k"]


def test_a_search_that_the_backend_takes_is_kept():
    assert "padding" not in rewritten(PADDED["pad"]).applied


def test_the_proof_has_boxes_that_pass_the_threshold_and_overlap(tmp_path):
    """No made-up score reaches the limit, and the false repair only lets more boxes overlap."""
    original, repair = tmp_path / "original.onnx", tmp_path / "repair.onnx"
    onnx.save(PADDED["pad"].model, original)
    shapes = {"b": [40, 4], "s": [40]}
    shapes = {name: dict.fromkeys(("min", "opt", "max"), each) for name, each in shapes.items()}
    model = rewritten(PADDED["pad"], ["NonZero"]).model
    ir.save(model, repair)
    assert prove(original, repair, shapes, {}, None, 0.99999).cosine == pytest.approx(1)
    model.graph.initializers["iou"].const_value = ir.tensor(f32([0.9]), name="iou")
    ir.save(model, repair)
    with pytest.raises(CannotProve, match="differs"):
        prove(original, repair, shapes, {}, None, 0.99999)


MARKED = """(int64[30] ids, float[30,4] x) => (float[30,4] y) {{
    m = Equal(ids,mark)  z = NonZero(m)  at = Transpose(z)  {}  y = ScatterND(x,to,rows) }}"""
MARKED_USES = {
    "in_pairs": """r = GatherND(x,at)  p = Reshape(r,pairs)  s = Softmax(p)
        rows = Reshape(s,singles)  to = Identity(at)""",
    "but_the_last": """n = Shape<end=1>(at)  e = Sub(n,one)  to = Slice(at,zero,e,zero)
        r = GatherND(x,to)  rows = Neg(r)""",
}


def marked(use):
    numbers = {"pairs": i64(-1, 8), "singles": i64(-1, 4), "one": i64(1), "zero": i64(0)}
    numbers["first"] = np.int64(0)
    used = {name: value for name, value in numbers.items() if name in use}
    ids = np.where(np.isin(np.arange(30), (3, 8, 20, 25)), 4242, 7)
    return graph(MARKED.format(use), feed={"ids": ids}, mark=np.int64(4242), **used)


@pytest.mark.parametrize("name", MARKED_USES)
def test_marked_rows_that_depend_on_their_number_keep_their_results(name):
    case = marked(MARKED_USES[name])
    model = ir.to_proto(rewritten(case, ["NonZero"]).model)
    assert "NonZero" not in {node.op_type for node in model.graph.node}
    assert_close(run(model, case.feed), run(case.model, case.feed))


def test_the_proof_marks_rows_that_no_made_up_id_would_and_offers_no_lower_limit(tmp_path):
    original, repair = tmp_path / "original.onnx", tmp_path / "repair.onnx"
    onnx.save(marked(MARKED_USES["but_the_last"]).model, original)
    every = marked("to = Identity(at)  r = GatherND(x,to)  rows = Neg(r)")
    ir.save(rewritten(every, ["NonZero"]).model, repair)
    with pytest.raises(CannotProve, match="differs") as refusal:
        prove(original, repair, {}, {}, None, 0.99999)
    assert "min_cosine" not in str(refusal.value)


def test_features_that_are_merged_at_marked_tokens_get_a_range_and_their_places(tmp_path):
    case = graph(
        """(int64[T] ids, float[F,8] features) => (float[T,8] y) {
        e = Gather(table,ids)  m = Equal(ids,mark)  z = NonZero(m)  at = Transpose(z)
        old = GatherND(e,at)  new = Add(old,features)  y = ScatterND(e,at,new) }""",
        table=rand(200, 8),
        mark=np.int64(199),
    )
    outcome = build_all(tmp_path, {"a": case.model})["a"]
    assert outcome.state == "repaired", outcome.error
    assert outcome.manifest.recipe.shapes["features"].max[0] >= 64
    for marks, rows in ((0, 1), (1, 1), (4, 1), (4, 4), (12, 12)):
        feed = {"ids": np.where(np.arange(12) * 5 % 12 < marks, 199, 7), "features": rand(rows, 8)}
        assert_close(run(outcome.graph, feed), run(case.model, feed))


def test_a_column_of_places_builds(tmp_path):
    use = "c = Gather<axis=1>(at,first)  r = Gather(x,c)  p = Reshape(r,pairs)  s = Softmax(p)"
    case = marked(f"{use}  rows = Reshape(s,singles)  to = Unsqueeze(c,one)")
    outcome = build_all(tmp_path, {"a": case.model})["a"]
    assert outcome.state == "repaired", outcome.error
    assert_close(run(outcome.graph, case.feed), run(case.model, case.feed))


def test_a_classifier_that_reads_the_last_end_token_builds(tmp_path):
    case = graph(
        """(int64[N,T] ids) => (float[N,8] y) {
        e = Gather(table,ids)  h = CumSum(e,one)  m = Equal(ids,end)  z = NonZero(m)
        t = Transpose(z)  rows = GatherND(h,t)  n = Shape<end=1>(h)  w = Shape<start=2>(h)
        v = Concat<axis=0>(n,rest,w)  r = Reshape(rows,v)  y = Gather<axis=1>(r,last) }""",
        table=rand(5000, 8),
        one=np.int64(1),
        end=np.int64(2),
        rest=i64(-1),
        last=np.int64(-1),
    )
    outcome = build_all(tmp_path, {"a": case.model})["a"]
    assert outcome.state == "repaired", outcome.error
    for ids in ([[0, 7, 2]], [[0, 2, 2, 9, 2], [2, 8, 2, 2, 1]], [[5, 2, 1], [5, 6, 2], [2, 1, 1]]):
        feed = {"ids": np.array(ids)}
        assert_close(run(outcome.graph, feed), run(case.model, feed))


@pytest.mark.parametrize("opset", [9, 17])
def test_a_squeeze_of_a_single_row_is_repaired_only_if_that_changes_nothing(tmp_path, opset):
    def squeezing(rest, result):
        text = f"""(int64[32] ids) => ({result} y) {{ h = Gather(table,ids)  m = Equal(ids,mark)
            z = NonZero(m)  t = Transpose(z)  at = Squeeze(t)  rows = Gather(h,at)  {rest} }}"""
        return graph(text, opset, table=rand(200, 8), mark=np.int64(103)).model

    models = {
        "along": squeezing("s = ReduceL1<axes=[0],keepdims=0>(rows)  y = Add(h,s)", "float[32,8]"),
        "place": squeezing("y = ArgMax<keepdims=0>(rows)", "int64[?]"),
        "whole": squeezing("s = ReduceSum<keepdims=0>(rows)  y = Add(h,s)", "float[32,8]"),
    }
    ids = np.where(np.arange(32) == 3, 103, 7)
    samples = {"place": '[build]\nverify.data = "samples.npz"'}
    outcomes = build_all(tmp_path, models, samples, {"ids": ids})
    for name in ("along", "place"):
        assert "Export it with its axes" in outcomes[name].error
    assert_close(run(outcomes["whole"].graph, {"ids": ids}), run(models["whole"], {"ids": ids}))


def test_a_proof_refuses_another_rank_where_the_data_decides_a_size(tmp_path):
    text = "(float[8] x) => (int64[] y) {{ z = NonZero(x)  y = ReduceSum<keepdims={}>(z) }}"
    paths = tmp_path / "original.onnx", tmp_path / "repair.onnx"
    for keeps, path in enumerate(paths):
        onnx.save(graph(text.format(keeps)).model, path)
    with pytest.raises(CannotProve, match=r"has shape \[1, 1\], not \[\]"):
        prove(*paths, {}, {}, None, 0.99999)


def test_boxes_are_suppressed_in_fp32_whatever_the_precision(tmp_path):
    onnx.save(PADDED["pad"].model, source := tmp_path / "original.onnx")
    result = rewrite(
        Rewrite(
            model=str(source),
            refused=["NonZero"],
            suspected=[],
            may_approximate=True,
            frees_batch=False,
            keep_fp32=(),
            cpu_nodes=None,
        ),
        tmp_path,
    )
    repaired = ir.load(tmp_path / "model.onnx").graph
    assert [node.op_type for node in repaired if not is_named(node, result.keep_fp32)][:1] == [
        "Greater"
    ]
    assert all(
        is_named(node, result.keep_fp32)
        for node in repaired.all_nodes()
        if node.op_type in ("Mul", "Div")
    )


def test_they_build_with_no_settings_or_get_a_cure(tmp_path):
    squeezed = graph(
        """(float[N,5,4] x) => (float[4] y) {
        m = ReduceMean<axes=[1]>(x)  s = Squeeze(m)  y = Softmax<axis=0>(s) }""",
        feed={"x": rand(1, 5, 4)},
    )
    zipped = graph(
        """(float[N,2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(p) }"""
    )
    cases = {"guarded": PADDED["guarded"], "bags": BAGS, "squeezed": squeezed}
    models = {name: case.model for name, case in (cases | {"zipped": zipped}).items()}
    outcomes = build_all(tmp_path, models, {"squeezed": "[profiles.default]\nbatch = [1, 1, 1]"})
    for name, case in cases.items():
        assert outcomes[name].state == "repaired", outcomes[name].error
        feed = list(feeds(case))[3] if name in PADDED else case.feed
        assert_close(run(outcomes[name].graph, feed), run(case.model, feed))
    assert not any(each.is_shape_tensor for each in outcomes["bags"].manifest.inputs)
    assert "zipmap=False" in outcomes["zipped"].error
