"""Made-up inputs follow one table of roles, whoever asks for them."""

from itertools import islice

import numpy as np
import onnx_ir as ir
import pytest

from tests.repair.graphs import graph, rand
from trtd.compiler.samples.seeds import InputMaker, Role


def maker_of(text, **weights):
    return InputMaker(ir.from_proto(graph(text, **weights).model).graph)


@pytest.mark.parametrize(
    ("declared", "role"),
    [
        ("int64[N] attention_mask", Role.MASK),
        ("float[N] mask_sliding_window", Role.MASK),
        ("int32[N] mask_index", Role.MASK),
        ("int64[N] masked_positions", Role.BOUNDED),
        ("int32[N] seqlens_k", Role.BOUNDED),
        ("int64[N] position_ids", Role.POSITIONS),
        ("int64[N] text_lengths", Role.LENGTHS),
        ("float[N] length_scale", Role.REALS),
        ("int64[N] age", Role.INTEGERS),
    ],
)
def test_an_input_has_one_role(declared, role):
    name = declared.split()[1]
    maker = maker_of(f"({declared}) => (int64[1] y) {{ y = Shape({name}) }}")
    assert maker.roles == {name: role}


def test_every_kind_of_case_keeps_to_the_tables_and_the_lengths():
    maker = maker_of(
        """(int64[2, 9] ids, int64[2] lengths, int64[2, 40] masked_positions) => (float[2, 9, 4] y)
        { copy = Identity(ids)  y = Gather(table, copy)  z = Gather(larger, ids) }""",
        table=rand(50, 4),
        larger=rand(900, 4),
    )
    first, second = islice(maker.seeded({}, {}), 2)
    shapes = {name: array.shape for name, array in first.items()}
    plain = {each.name: maker.plain(each, shapes) for each in maker.inputs}
    assert maker.tables == {"ids": 50}
    assert not np.array_equal(first["ids"], second["ids"])
    for case in (first, plain, *maker.harder(first), *maker.wider(second, ())):
        assert 0 <= case["ids"].min() <= case["ids"].max() < 50
        assert (case["lengths"].tolist(), case["masked_positions"].max() <= 1) == ([9, 9], True)


def test_varied_cases_take_each_branch_and_are_padded():
    maker = maker_of(
        """(int64[2, 8] ids, int64[2] lengths, int64 sr, float level) => (float[2, 8, 4] y) {
        is_pad = Equal(ids, pad)  is_wide = Equal(sr, wide)  is_loud = Greater(level, limit)
        both = And(is_wide, is_loud)
        y = If(both) <then_branch = t () => (float[2, 8, 4] a) { a = Gather(table, ids) },
                      else_branch = e () => (float[2, 8, 4] b) { b = Gather(table, ids) }> }""",
        table=rand(50, 4),
        pad=np.array(49),
        wide=np.array(16000),
        limit=np.array(20, np.float32),
    )
    first = next(maker.seeded({}, {}))
    *modes, padded = maker.varied(first)
    assert any(case["sr"] == 16000 and case["level"] > 20 for case in modes)
    assert (padded["lengths"].tolist(), padded["ids"][:, 6:].tolist()) == ([6, 6], [[49, 49]] * 2)
    assert np.array_equal(padded["ids"][:, :6], first["ids"][:, :6])


@pytest.mark.parametrize(
    ("declared", "body", "kernel", "peak"),
    [
        ("float[1, 3, 8, 8] x", "Conv(x, w)", (4, 3, 1, 1), 255),
        ("float[1, 1, 512] x", "Conv(x, w)", (4, 1, 64), 32767),
        ("float[1, 16000] x", "Relu(x)", (1,), 32767),
        ("float[1, 1600] x", "Reshape(x, frames)", (1,), 32767),
        ("float[1, 4] x", "MatMul(x, w)", (4, 64), 1_000_000),
        ("int16[1, 4] x", "Cast<to = 1>(x)", (1,), 32767),
        ("float[1, 9, 64] x", "MatMul(x, w)", (64, 64), None),
        ("float[1, 2, 9, 8] x", "MatMul(x, x)", (1,), None),
    ],
    ids=[
        "pixels",
        "filtered sound",
        "long sound",
        "frames",
        "amounts",
        "integers",
        "states",
        "a cache",
    ],
)
def test_the_loudest_case_suits_the_kind_of_input(declared, body, kernel, peak):
    maker = maker_of(
        f"({declared}) => (float[1, 10, 160] y) {{ y = {body} }}",
        w=rand(*kernel),
        frames=np.array([1, 10, 160]),
    )
    loudest = maker.loudest(next(maker.seeded({}, {})))
    assert max((each.case["x"].max() for each in loudest), default=None) == peak


def test_an_input_that_the_graph_standardises_lies_around_its_centre():
    centre = np.float32([40.75, -73.97])
    maker = maker_of(
        "(float[50, 2] x) => (float[50, 2] y) { c = Sub(x, centre) y = Div(c, spread) }",
        centre=centre,
        spread=np.float32([0.04, 0.04]),
    )
    first = next(maker.seeded({}, {}))
    for case in (first, *maker.harder(first), *maker.wider(first, ())):
        assert 0.04 < np.abs(case["x"] - centre).max() < 0.5


def test_what_decides_sizes_or_rounds_is_never_made_loud():
    maker = maker_of(
        """(float[40] durations, int64 steps, float[4] x) => (float[N] y, float[4] z) {
        total = ReduceSum<keepdims = 0>(durations)  y = Range(zero, total, one)
        count = Cast<to = 1>(steps)
        z = Loop(steps, , x) <body = b (int64 i, bool go, float[4] a) => (bool on, float[4] c) {
            on = Identity(go)  c = Div(a, count) }> }""",
        zero=np.array(0, np.float32),
        one=np.array(1, np.float32),
    )
    first = next(maker.seeded({}, {}))
    loud = next(maker.loudest(first)).case
    assert [name for name in first if loud[name] is not first[name]] == ["x"]


@pytest.mark.parametrize(
    ("sizing", "value"), [("Identity(size)", 64), ("Div(one, size)", 1)], ids=["a size", "a speed"]
)
def test_a_float_that_decides_a_size_is_never_near_zero(sizing, value):
    maker = maker_of(
        f"""(float[2] size) => (float[H, W] y) {{
        made = {sizing}  whole = Cast<to = 7>(made)  y = Expand(one, whole) }}""",
        one=np.array(1, np.float32),
    )
    made = next(maker.seeded({}, {}))["size"], maker.plain(maker.inputs[0], {"size": (2,)})
    assert np.array(made).tolist() == [[value, value]] * 2


def test_pixels_of_255_are_tried_apart_from_amounts():
    maker = maker_of(
        """(float[1, 3, 8, 8] x, float[1] gain) => (float[1, 4, 8, 8] y) {
        c = Conv(x, w)  y = Mul(c, gain) }""",
        w=rand(4, 3, 1, 1),
    )
    found = {
        (each.case["x"].max() > 1, abs(each.case["gain"]).max() > 1, each.is_doubtful)
        for each in maker.loudest(next(maker.seeded({}, {})))
    }
    assert found == {(False, True, False), (True, False, True)}
