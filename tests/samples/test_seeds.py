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
