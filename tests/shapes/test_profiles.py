import re
import tomllib
from pathlib import Path

import pytest

from trtd.base.errors import ModelError
from trtd.config.decoder import decode
from trtd.config.layers import Layers
from trtd.config.profiles import Profile, Span
from trtd.config.schema import Sidecar
from trtd.models.info import Tensor
from trtd.shapes import profiles
from trtd.shapes.axes import dynamic_axes, resolve
from trtd.shapes.fit import suggest_profile
from trtd.shapes.profiles import under_flags
from trtd.shapes.queries import ChosenAxis, ShapeAnswer


def inputs(**named):
    return tuple(Tensor(name, "int64", shape) for name, shape in named.items())


def profile(text):
    return decode(tomllib.loads(text), Profile, "a.toml", Path())


def ranges_of(text, tensors):
    return {name: str(r) for name, r in resolve(profile(text), tensors).shapes.items()}


TEXT = inputs(ids=("batch", "sequence"), mask=("batch", "sequence"))
CACHE = inputs(ids=("b", "new"), past=("b", "old"), mask=("b", "old + 1"))


@pytest.mark.parametrize(
    ("text", "tensors", "expected"),
    [
        ("batch = [1, 2, 4]", inputs(x=(None, 3)), {"x": "1x3 / 2x3 / 4x3"}),
        ("batch = 4", inputs(x=("n", 3), fixed=(2,)), {"x": "4x3"}),
        ("batch = 4", inputs(x=("n", 3), state=(2, "n")), {"x": "4x3", "state": "2x4"}),
        ("batch = 4\ndims.n = 2", inputs(x=("n",)), {"x": "2"}),
        ('batch = 1\ndims."seq*" = [0, 2, 3]', TEXT[:1], {"ids": "1x0 / 1x2 / 1x3"}),
        ('dims = { "*" = 1, sequence = 5, "s*" = 2 }', TEXT, {"ids": "1x5", "mask": "1x5"}),
        ('batch = 9\ndims.sequence = 9\ninputs.ids = "2x3"', TEXT, {"ids": "2x3", "mask": "2x3"}),
        (
            'inputs = { "*" = "1x1", a = [2, 2] }',
            inputs(a=(None, None), b=(None, None)),
            {"a": "2x2", "b": "1x1"},
        ),
        ('batch = 1\ndims = { new = 3, "old*" = 4 }', CACHE[2:], {"mask": "1x5"}),
        (
            'batch = 1\ndims = { new = 3, old = 4, "old + 1" = "old + new" }',
            CACHE[2:],
            {"mask": "1x7"},
        ),
        ('batch = 1\ndims = { "old + 1" = 9 }', CACHE[2:], {"mask": "1x9"}),
        ('batch = 1\ndims.absent = 2\ninputs.absent = "1"', inputs(x=("n",)), {"x": "1"}),
    ],
)
def test_each_axis_gets_its_range_from_the_most_specific_rule(text, tensors, expected):
    assert ranges_of(text, tensors) == expected


@pytest.mark.parametrize(
    ("text", "tensors", "words"),
    [
        ("batch = 1", TEXT, 'axis "sequence" of input "ids" is dynamic'),
        ("batch = 1", inputs(x=(1, None)), 'axis 1 of input "x" is dynamic'),
        ("batch = [1, 9, 4]", inputs(x=("n",)), "opt outside min and max"),
        ("batch = -1", inputs(x=("n",)), "between 0 and"),
        ("batch = 10000000000", inputs(x=("n",)), "between 0 and"),
        ('inputs.x = "1x4"', inputs(x=("n", 3)), "is fixed at 3"),
        ('inputs = { ids = "1x2", mask = "1x3" }', TEXT, "the same range wherever it appears"),
        ('batch = 1\ndims = { old = "new + 1", new = "old + 1" }', CACHE, "back to itself"),
        ("inputs.x.values = [1, 2, 3]", inputs(x=(2,)), "one for each element"),
        ("batch = 1", inputs(x=None), "has no rank"),
    ],
)
def test_what_tensorrt_would_accept_in_silence_is_refused(text, tensors, words):
    with pytest.raises(ModelError, match=re.escape(words)):
        ranges_of(text, tensors)


def test_names_that_the_model_lacks_are_listed_with_the_real_ones():
    (of_input, of_axis) = profiles.unmatched(profile('dims.seqence = 1\ninputs.id = "1x1"'), TEXT)

    assert of_input == 'the model has no input "id". Did you mean "ids"? Its inputs: "ids", "mask".'
    assert 'Did you mean "sequence"?' in of_axis


def test_a_sum_of_an_axis_that_the_model_lacks_names_that_part():
    (sentence,) = profiles.unmatched(profile('dims = { "old + 1" = "old + nwe" }'), CACHE)
    assert sentence.startswith(
        'dims gives "old + 1" as "old + nwe", but the model has no dynamic axis "nwe".'
    )


@pytest.mark.parametrize(
    ("base", "flags", "expected"),
    [
        ("dims = { batch = 2, sequence = 3 }", "batch = 4", "4x3"),
        ('inputs."[im]*" = "2x3"', "batch = 4", "4x3"),
        ('inputs.mask = "2x3"', "dims.sequence = 5", "2x5"),
        ("batch = 2\ndims.sequence = 3", 'dims."s*" = 5', "2x5"),
        ('inputs = { mask = "2x3", scalar = [] }', 'inputs.ids = "4x5"', "4x5"),
        ("batch = 2\ndims.absent = 3", "dims.sequence = 5", "2x5"),
    ],
)
def test_a_flag_wins_on_its_own_axes_and_leaves_the_others(base, flags, expected):
    tensors = (*TEXT, *inputs(scalar=()))
    layers = Layers({}, {"p": profile(base)}, "host", Sidecar())
    result = under_flags(layers, profile(flags), tensors).profiles["p"]

    assert profiles.unmatched(result, tensors) == []
    assert {str(shape) for shape in resolve(result, tensors).shapes.values()} == {expected}


@pytest.mark.parametrize(
    "tensors",
    [TEXT, CACHE, inputs(x=(None, 3, None, None)), inputs(**{"a.b": ("n", "odd name", None, "n")})],
)
def test_a_suggested_profile_gives_the_chosen_ranges_and_names_nothing_else(tensors):
    spans, chosen = {}, []
    for place in dynamic_axes(tensors):
        span = spans.setdefault(place.name or place, Span(1, 2, 3 + len(spans)))
        chosen.append(ChosenAxis("", (place[:2],), span, ""))
    answer = ShapeAnswer(tuple(chosen))
    written = profile('dims = { "seq*" = 7, other = 1 }\ninputs.absent = "1"')
    suggested = profile("\n".join(suggest_profile("p", written, tensors, answer)[1:]))

    assert profiles.unmatched(suggested, tensors) == []
    assert resolve(suggested, tensors) == resolve(Profile(), tensors, answer.spans)
