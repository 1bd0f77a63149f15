"""Loops that count with a condition, as tf2onnx writes a recurrent layer with a mask."""

import numpy as np

from tests.shapes.graphs import graph


def counting(start=0, raised="next = Add(time, one)"):
    """Each round reads a step of x, and a row of a table of 700."""
    return graph(
        "(float[batch, length, 4] x) => (float[] y)",
        f"""steps = Transpose<perm = [1, 0, 2]>(x) shape = Shape(steps) size = Gather(shape, zero)
        n = Cast<to = 6>(size) go = Less(start, n) state = Gather(steps, zero)
        a, b, c, rows = Loop(, go, start, n, state) <body = body (
            int64 i, bool on, int32 time, int32 limit, float[?, 4] h
        ) => (bool again, int32 next, int32 same, float[?, 4] sum, float[?, 4] row) {{
            {raised} same = Identity(limit) step = Gather(steps, time) place = Gather(table, time)
            both = Add(step, place) sum = Add(h, both) row = Tanh(sum)
            left = Cast<to = 1>(next) right = Cast<to = 1>(limit) again = Less(left, right) }}>
        y = Transpose<perm = [1, 0, 2]>(rows)""",
        zero=0,
        one=np.int32(1),
        two=np.int32(2),
        start=np.int32(start),
        table=(700, 4),
    )


def test_a_length_grows_through_a_loop_as_far_as_the_table_in_it(analyse):
    assert analyse(counting())["length"]["span"] == [1, 128, 700]


def test_a_loop_that_counts_builds_and_one_that_skips_is_not_taken_for_it(site):
    site.drop("counts.onnx", counting())
    site.drop("late.onnx", counting(start=3))
    site.drop("late.toml", "[profiles.default]\nbatch = 2\ndims.length = [4, 9, 99]")
    site.drop("skips.onnx", counting(raised="next = Add(time, two)"))
    site.once(expect=1)
    states = [site.row(name)["state"] for name in ("counts", "late", "skips")]
    assert states == ["ready", "ready", "failed"]
    assert "differs" not in site.row("skips")["error"]
