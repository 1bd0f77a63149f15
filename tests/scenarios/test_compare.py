"""`trtd compare`."""

import json

from tests.client.targets import ON_CPU
from tests.samples.forms import TOKENIZER, text_model


def test_precisions_are_compared_and_nothing_is_published(site):
    site.drop("a.onnx", text_model((1, 8)))
    site.drop("tokenizer.json", TOKENIZER)
    site.drop("s.txt", "the cat sat\non the mat")
    strict = "verify.min_cosine = 0.9999999"
    site.drop("a.toml", f'[build]\ncalibration.data = "s.txt"\n{strict}')
    done = site.trtd("compare", "a", "--precision", "FP32, int8", "--json")
    whole, int8 = json.loads(done.stdout)["engines"]
    assert (whole["precision"], whole["error"], whole["latency"]) == ("fp32", None, None)
    assert whole["size"] > whole["memory"]["weights"] > 0
    assert 0.99 < int8["cosine"] < 0.9999999
    assert "cosine" in int8["error"]
    assert not list(site.engines.glob("*/a@*"))

    table = site.trtd("compare", "a", "--precision", "int8").stdout.splitlines()
    headings = ["PRECISION", "SIZE", "WEIGHTS", "ACTIVATIONS", "COSINE", "AGREEMENT", "LATENCY"]
    assert table[0].split() == [*headings, "KERNELS"]
    assert table[1].split()[-4] == str(int8["kernels"])
    assert table[1].endswith("fails its gate")
    assert f"{int8['cosine']:.6f}" in table[1]


def test_latency_is_given_where_the_engine_runs_and_a_refusal_is_one_row(site):
    site.configure(ON_CPU)
    file = site.drop("a.onnx", text_model((1, 8)))
    done = site.trtd("compare", file, "--config", site.config, "--precision", "fp32,int8")
    _, whole, int8 = done.stdout.splitlines()
    assert (whole.split()[-2:] == ["ms", "-"], int8.endswith("not built")) == (True, True)
    assert "error (int8):" in done.stderr
    refused = json.loads(site.trtd("compare", "b", "--json", expect=2).stdout)
    assert "neither a file nor a model" in refused["error"]
