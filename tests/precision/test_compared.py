"""The constants that a graph compares its inputs with."""

import onnx_ir as ir

from tests.precision.graphs import text_model
from trtd.compiler.graph.compared import Compared, compared_constants


def test_each_constant_is_found_through_copies_and_inside_bodies():
    model = text_model(
        """g (float[4] x, int64[1] sr, bool cached, float level) => (float[4] y, bool loud) {
            rate = Constant<value_int = 16000>()
            low = Constant<value = int32 {8000}>()
            limit = Constant<value = float {0.5}>()
            one = Squeeze(sr)
            is_wide = Equal(rate, one)
            loud = Greater(level, limit)
            y = If(cached) <
                then_branch = t () => (float[4] a) { a = Where(is_wide, x, x) },
                else_branch = e () => (float[4] b) {
                    wide = Cast<to = 7>(low)
                    is_low = Less(one, wide)
                    b = If(is_low) <then_branch = u () => (float[4] c) { c = Neg(x) },
                                    else_branch = v () => (float[4] d) { d = Abs(x) }>
                }>
        }"""
    )
    assert set(compared_constants(ir.from_proto(model).graph)) == {
        Compared("sr", 16000, is_ordering=False, chooses_branch=False),
        Compared("sr", 8000, is_ordering=True, chooses_branch=True),
        Compared("cached", False, is_ordering=False, chooses_branch=True),
        Compared("level", 0.5, is_ordering=True, chooses_branch=False),
    }
