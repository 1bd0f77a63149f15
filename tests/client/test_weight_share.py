"""`status` says how much of a partitioned model is in engines."""

import numpy as np
from onnx import helper

from tests.harness.models import INT64, model_of, scale_model, tensor

CUT = "[build]\npartition = true\n"


def two_products(on_cpu):
    """The first has a fifth of the weights."""
    weights = {"v": np.ones((32, 32), np.float32), "w": np.ones((32, 128), np.float32)}
    nodes = [
        helper.make_node("MatMul", ["x", "v"], ["h"], name="first"),
        helper.make_node("MatMul", ["h", "w"], ["y"], name="second"),
    ]
    model = model_of(nodes, [tensor("x", [1, 32])], [tensor("y", [1, 128])], weights)
    return model, CUT + f'cpu_nodes = ["{on_cpu}"]'


def test_status_gives_the_share_of_weights_in_engines_and_warns_when_it_is_small(site):
    nonzero = helper.make_node("NonZero", ["x"], ["y"])
    weightless = model_of([nonzero], [tensor("x", [8])], [tensor("y", [1, "n"], INT64)])
    for name, (model, sidecar) in {
        "most": two_products("first"),
        "little": two_products("second"),
        "weightless": (weightless, CUT),
        "whole": (scale_model(), ""),
    }.items():
        site.drop(f"{name}.toml", sidecar)
        site.drop(f"{name}.onnx", model)
    log = site.trtd("run", "--once", expect=1).stderr

    rows = {row["model"]: row for row in site.status()["engines"]}
    shares = {name: row.get("engine_weight_share") for name, row in rows.items()}
    assert shares == {"most": 0.8, "little": 0.2, "weightless": None, "whole": None}
    warned = {name for name, row in rows.items() if "warning" in str(row["notes"])}
    assert (warned, log.count("on the CPU, in")) == ({"little"}, 1)
    shown = site.trtd("status", "--check", "--verbose", expect=1).stdout
    for words in ("80.0% of its weights", "warning: only 20.0%", "no piece of it gets an engine"):
        assert words in shown


def test_a_model_whose_only_piece_fails_to_build_is_not_published(site, valve):
    model, sidecar = two_products("first")
    site.drop("a.toml", sidecar)
    site.drop("a.onnx", model)
    valve.signal_all("SEGV")
    site.once(expect=1)

    error = site.row("a")["error"]
    assert ("no piece of it gets an engine: piece-1" in error, "crashed" in error) == (True, True)
    assert not site.link("a").exists()
