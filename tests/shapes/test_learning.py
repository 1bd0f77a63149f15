"""From the shapes that missed to a profile's ranges."""

import pytest

from trtd.base.errors import ModelError
from trtd.config.profiles import Range
from trtd.models.info import Tensor
from trtd.shapes.axes import Resolved
from trtd.shapes.misses import Learned, bucket, check, learn

DECODER = (
    Tensor("ids", "int64", ("batch", "new")),
    Tensor("cache", "float32", ("batch", "past", 8)),
    Tensor("mask", "int64", ("batch", "past + 1")),
)
UNTRACED = Resolved({}, {})


@pytest.mark.parametrize(
    ("size", "span"),
    [(0, (0, 0, 0)), (1, (1, 1, 1)), (2, (2, 2, 2)), (64, (33, 64, 64)), (65, (65, 128, 128))],
)
def test_a_size_gets_the_range_up_to_the_next_power_of_two(size, span):
    assert bucket(size) == span


def test_a_sum_is_the_sum_of_its_parts_at_every_bound():
    shapes = {"ids": (1, 3), "cache": (1, 100, 8), "mask": (1, 103)}

    learned = learn(DECODER, shapes, {}, {"past + 1": "past + new"}, UNTRACED)

    assert learned.shapes["mask"] == Range((1, 68), (1, 132), (1, 132))
    assert Learned(learned.shapes).fits(DECODER)


def test_axes_of_one_name_must_agree_and_stand_in_for_each_other():
    pair = (Tensor("a", "int64", ("n",)), Tensor("b", "int64", ("n",)))

    assert learn(pair, {"a": (3,)}, {}, {}, UNTRACED).shapes["b"] == Range((3,), (4,), (4,))
    with pytest.raises(ModelError, match=r'input "a" is 3, so .* input "b" cannot be 4'):
        check(pair, {"a": (3,), "b": (4,)}, {})
    with pytest.raises(ModelError, match='shape of its input "cache" too'):
        learn(DECODER, {"ids": (1, 3)}, {}, {}, UNTRACED)


def test_what_a_trace_found_constant_is_not_widened():
    inputs = (Tensor("x", "float32", (None, None)), Tensor("size", "int64", (2,)))
    traced = Range((192, 1), (192, 4), (192, 8))
    asked = {"x": (192, 20), "size": (2,)}

    learned = learn(
        inputs, asked, {"size": (192, 20)}, {}, Resolved({"x": traced}, {"size": traced})
    )

    assert learned.shapes["x"] == learned.values["size"] == Range((192, 17), (192, 32), (192, 32))


def test_an_axis_that_followed_another_in_the_trace_goes_on_following_it():
    inputs = (Tensor("rows", "float32", (None,)), Tensor("flat", "float32", (None,)))
    traced = {"rows": Range((2,), (4,), (8,)), "flat": Range((7,), (13,), (25,))}

    tied, free = (
        learn(inputs, {"rows": (20,), "flat": (size,)}, {}, {}, Resolved(traced, {})).shapes["flat"]
        for size in (61, 62)
    )

    assert (tied, free) == (Range((52,), (97,), (97,)), Range((33,), (64,), (64,)))
