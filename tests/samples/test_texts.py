"""A .txt file of samples."""

import numpy as np
import onnxruntime
import pytest

from tests.harness.models import INT64, decoder_model, scale_model, tensor
from tests.samples.forms import TOKENIZER, dataset, digest, put, read, taking, text_model
from trtd.runtime.failures import Refused

TEXT = "the cat sat\nthe café\n"
IDS = [[[2, 4, 5, 6, 3]], [[2, 4, 9, 3]]]


def texts(site, model=None, content=TEXT, **files):
    files = {"s.txt": content, "tokenizer.json": TOKENIZER, **files}
    return put(site, model or text_model(), "s.txt", files)


def ids(site, *fitting):
    return [case["input_ids"].tolist() for case in dataset(site).cases(*fitting)]


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        "\n  the cat sat\t\n \n\ufeffthe café\n\n",
    ],
)
def test_each_line_is_a_sample_however_the_file_was_saved(site, content):
    assert ids(texts(site, content=content)) == IDS


@pytest.mark.parametrize(
    "line", ["the cat\ton the mat", "the cat \t\t on the mat", '"the cat"\t"on the mat"']
)
def test_two_texts_with_a_tab_between_them_are_a_pair(site, line):
    names = ("input_ids", "token_type_ids")
    model = taking(*(tensor(name, ["batch", "sequence"], INT64) for name in names))
    content = f"{line}\ncat\n"
    pair, single = dataset(texts(site, model, content)).cases()
    assert pair["input_ids"].tolist() == [[2, 4, 5, 3, 7, 4, 8, 3]]
    assert pair["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 1]]
    assert single["input_ids"].tolist() == [[2, 5, 3]]

    ranges = {"input_ids": {bound: [1, 7] for bound in ("min", "opt", "max")}}
    assert ids(site, {}, ranges)[0] == [[2, 4, 5, 3, 7, 4, 3]]


def test_a_third_column_is_refused_but_tabs_in_one_text_of_many_are_not(site):
    with pytest.raises(Refused, match=r"line 2 of .* has 3 columns"):
        ids(texts(site, content="the\tcat\nthe\tmat\t1\n"))
    assert ids(texts(site, content="the\tcat\tsat\nthe café\n")) == IDS


def test_a_static_model_gets_padded_and_cut_texts_with_their_mask(site):
    names = ("input_ids", "attention_mask", "token_type_ids")
    model = taking(*(tensor(name, [3, 5], INT64) for name in names))
    (case,) = dataset(texts(site, model, "the cat sat on the mat\ncat")).cases()
    assert case["input_ids"].tolist() == [[2, 4, 5, 6, 3], [2, 5, 3, 0, 0], [2, 4, 5, 6, 3]]
    assert case["attention_mask"][1].tolist() == [1, 1, 1, 0, 0]
    assert not case["token_type_ids"].any()


def test_texts_are_fitted_to_the_models_limit_and_to_a_profile(site):
    texts(site, **{"config.json": '{"max_position_embeddings": 4}'})
    assert ids(site) == [[[2, 4, 5, 3]], [[2, 4, 9, 3]]]
    for length, first in ((1, [2]), (4, [2, 4, 5, 3]), (6, [2, 4, 5, 6, 3, 0])):
        ranges = {"input_ids": {bound: [1, length] for bound in ("min", "opt", "max")}}
        assert ids(site, {}, ranges)[0] == [first]


def test_a_decoder_gets_its_mask_positions_and_an_empty_past(site):
    model = decoder_model()
    model.graph.input.append(tensor("position_ids", ["batch_size", "sequence_length"], INT64))
    samples = dataset(texts(site, model))
    case = next(samples.cases())
    assert case["position_ids"].tolist() == [[0, 1, 2, 3, 4]]
    assert case["past_key_values.1.value"].shape == (1, 1, 0, 8)
    (output, *_) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, case)
    assert np.isfinite(output).all()

    two = {bound: [1, 1, 2, 8] for bound in ("min", "opt", "max")}
    case = next(samples.cases({}, {name: two for name in case if "past" in name}))
    assert case["attention_mask"].tolist() == [[0, 0, 1, 1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"content": TEXT.encode("cp1252")}, 'line 2 of "s.txt" in the sample data is not UTF-8'),
        ({"content": " \n\n"}, '"s.txt" in the sample data has no samples'),
        ({"content": "cat\n" * 10_001}, "has over 10000 texts"),
        ({"tokenizer.json": "{}"}, '"tokenizer.json" cannot be loaded'),
        ({"model": scale_model()}, 'input "x" cannot be made from a text'),
    ],
)
def test_what_cannot_be_used_is_named(site, change, message):
    with pytest.raises(Refused, match=message):
        ids(texts(site, **change))


def test_the_tokenizer_is_waited_for_and_is_in_the_key(site):
    put(site, text_model(), "s.txt", {"s.txt": TEXT})
    waiting = read(site)
    assert 'waiting for "tokenizer.json"' in waiting.outcome.reason
    first = digest(texts(site))
    assert waiting.is_outdated()
    site.drop("tokenizer.json", TOKENIZER.replace("cat", "dog"))
    second = digest(site)
    site.drop("tokenizer_config.json", '{"model_max_length": 8}')
    assert len({first, second, digest(site)}) == 3


def test_texts_calibrate_gate_and_choose_shapes(site):
    texts(site, content="cat\nthe cat sat\n" + "the mat " * 40)
    site.drop("a.toml", '[build]\nprecision = "int8"\ncalibration.data = "s.txt"')
    site.once()
    notes = " ".join(site.row("a")["notes"])
    assert "the samples have 3 to 82" in notes
    assert "seeded" not in notes
    assert site.manifest("a")["inputs"][0]["range"]["opt"] == [1, 5]
