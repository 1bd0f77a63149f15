import pytest

from tests.exports.repository import parse, tensors
from trtd.base.errors import TrtdError
from trtd.config.profiles import Range
from trtd.exports.exporter import Claim, ServerSilent, why_refused
from trtd.exports.names import assign, exported_name
from trtd.exports.triton import pbtxt
from trtd.exports.triton.control import TritonRefused, check_reply
from trtd.exports.triton.records import ModelRecord, prunable
from trtd.store.layout import Slot
from trtd.store.manifest import Binding


def slot(label):
    model, _, profile = label.partition("@")
    return Slot("default", model, profile or "default")


def batched(least, most, *rest, name="x", dtype="float32"):
    span = Range((least, *rest), (least, *rest), (most, *rest))
    return Binding(name, dtype, (-1, *rest), range=span)


def plain(*shape, dtype="float32", **more):
    return Binding("y", dtype, shape, **more)


@pytest.mark.parametrize(
    ("label", "names", "expected"),
    [
        ("resnet", {}, "resnet"),
        ("resnet/1/model", {}, "resnet"),
        ("vision/resnet/12/model@small", {}, "vision__resnet__small"),
        ("resnet/v1/model", {}, "resnet__v1__model"),
        ("1/model", {}, "1__model"),
        ("a/b@small", {"a/b": "c"}, "c__small"),
        ("a/b@small", {"a/b": "c", "a/b@small": "d"}, "d"),
    ],
)
def test_names(label, names, expected):
    assert exported_name(slot(label), names) == expected


@pytest.mark.parametrize(
    ("wanted", "retiring", "holder", "winner", "refused"),
    [
        (["a", "a/1/model"], [], None, None, ["a", "a/1/model"]),
        (["a", "a/1/model"], [], "a", "a", ["a/1/model"]),
        (["a/1/model"], ["a"], "a", "a/1/model", []),
        ([], ["a", "a/1/model"], "a", "a", []),
    ],
)
def test_who_gets_a_shared_name(wanted, retiring, holder, winner, refused):
    claims = [Claim(slot(label), label in retiring) for label in wanted + retiring]
    slots, refusals = assign(claims, {}, {"a": slot(holder)} if holder else {})
    assert slots == {"a": winner and slot(winner)}
    assert list(refusals) == [slot(label) for label in refused]


@pytest.mark.parametrize("model", ["é" * 100 + "/" + "é" * 100, " "])
def test_a_name_that_triton_cannot_have_is_refused(model):
    slots, refusals = assign([Claim(slot(model))], {}, {})
    assert slots == {}
    assert "too long, or blank" in refusals[slot(model)]


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ([batched(1, 8, 3), batched(1, 8)], [plain(-1, 3)], 8),
        ([batched(1, 1, 3)], [plain(-1, 3)], 1),
        ([batched(2, 8, 3)], [plain(-1, 3)], 0),
        ([batched(1, 8, 3), batched(1, 4, 3)], [plain(-1, 3)], 0),
        ([batched(1, 8, 3), plain(3)], [plain(-1, 3)], 0),
        ([batched(1, 8, 3)], [plain(1, 3)], 0),
        ([batched(1, 8, 3), plain(2, is_shape_tensor=True)], [plain(-1, -1)], 0),
        ([], [plain(-1)], 0),
    ],
)
def test_max_batch_size(inputs, outputs, expected):
    assert parse(pbtxt.render("a", inputs, outputs)).max_batch_size == expected


def test_a_tensor_with_only_a_batch_axis_is_reshaped():
    (x,) = parse(pbtxt.render("a", [batched(1, 8)], [plain(-1, 3)])).input
    assert (list(x.dims), x.HasField("reshape"), list(x.reshape.shape)) == ([1], True, [])


def test_an_axis_that_the_profile_fixes_is_fixed():
    config = parse(pbtxt.render("a", [batched(4, 4, 3)], [plain(-1, 3)]))
    assert (config.max_batch_size, list(config.input[0].dims)) == (0, [4, 3])


def test_every_type_of_tritons_tensorrt_backend_is_in_the_schema():
    dtypes = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32"]
    config = parse(pbtxt.render("a", [plain(1, dtype=dtype) for dtype in dtypes], []))
    found = [name.removeprefix("TYPE_") for _, name, _ in tensors(config.input)]
    assert found == ["BOOL", "UINT8", "INT8", "INT32", "INT64", "FP16", "BF16", "FP32"]


def test_names_stay_text():
    name = 'é"\n\n} backend: "python" # \\ \x007'
    content = pbtxt.render(name, [batched(1, 8, name=name)], [plain(-1)])
    config = parse(content)
    assert (config.name, config.input[0].name, config.backend) == (name, name, "")
    assert pbtxt.is_generated(content)


@pytest.mark.parametrize(
    ("output", "fault"),
    [(plain(), "is a scalar"), (plain(1, dtype="fp8"), "is fp8")],
)
def test_a_tensor_that_triton_cannot_serve_is_refused_by_name(output, fault):
    with pytest.raises(TrtdError, match=f'output "y" {fault}'):
        pbtxt.render("a", [batched(1, 8)], [output])


def test_an_output_that_is_always_empty_is_served_and_such_an_input_is_not():
    (output,) = parse(pbtxt.render("a", [batched(1, 8)], [plain(0, 6, 1)])).output
    assert output.dims == [-1, 6, 1]
    with pytest.raises(TrtdError, match='input "y" has an empty axis'):
        pbtxt.render("a", [plain(0)], [plain(1)])


@pytest.mark.parametrize(
    ("keep", "answers", "expected"),
    [
        (2, None, [1, 2, 3]),
        (9, None, []),
        (1, ModelRecord("a", accepted=5), [1, 2, 3, 4]),
        (1, ModelRecord("a", accepted=2, refused=frozenset({3, 5})), [1, 3]),
        (1, ModelRecord("a"), []),
    ],
)
def test_pruning_spares_whatever_triton_may_be_serving(keep, answers, expected):
    assert prunable([5, 4, 3, 2, 1], keep, answers) == expected


@pytest.mark.parametrize(
    ("kind", "backend", "allow_rtx", "servable"),
    [
        ("plan", "tensorrt", False, True),
        ("plan", "tensorrt-rtx", False, False),
        ("plan", "tensorrt-rtx", True, True),
        ("partitioned", "tensorrt", True, False),
    ],
)
def test_which_engines_are_exported(kind, backend, allow_rtx, servable):
    assert (why_refused("Triton", kind, backend, allow_rtx) is None) == servable


@pytest.mark.parametrize(
    ("reply", "outcome", "words"),
    [
        (b'HTTP/1.1 400 Bad\r\n\r\n{"error": "no GPU;\\n"}', TritonRefused, r"load it: no GPU\Z"),
        (
            b'HTTP/1.1 400\r\nTransfer-Encoding: chunked\r\n\r\ne\r\n{"error":"no"}\r\n0\r\n\r\n',
            TritonRefused,
            "load it: no",
        ),
        (
            b'HTTP/1.1 503 No\r\n\r\n{"error": "explicit model load / unload is not allowed"}',
            TritonRefused,
            "--model-control-mode=explicit",
        ),
        (b"HTTP/1.1 504 Gateway Timeout\r\n\r\n<html>", ServerSilent, "504 Gateway Timeout"),
        (b"\x00\x00\x12\x04", ServerSilent, "Triton's HTTP port"),
        (b"", ServerSilent, "it said nothing"),
    ],
)
def test_only_tritons_own_error_counts_as_a_refusal(reply, outcome, words):
    with pytest.raises(outcome, match=words):
        check_reply(reply, "the address", "load")
