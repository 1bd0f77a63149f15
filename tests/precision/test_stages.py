"""The search and the gate repeat no work whose inputs are unchanged."""

import numpy as np
import pytest

from tests.precision.graphs import normal, text_model
from trtd.compiler.graph.normalisation import load_model
from trtd.compiler.graph.session import Session
from trtd.compiler.precision.layers import format_of
from trtd.compiler.precision.quantisation import Quantisation
from trtd.compiler.verify.emulation import make_runnable, with_layer_switches
from trtd.compiler.verify.stages import Stages, with_weights_ready

LAYERS = 10


@pytest.fixture
def runs(monkeypatch):
    made, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, case: made.append(self) or run(self, case))
    return made


def test_stages_give_what_the_whole_graph_does_and_run_once(conversion, runs):
    body = " ".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Add(m{n}, h{n})" for n in range(LAYERS))
    text = f"g (float[n, 192] h0) => (float[n, 192] h{LAYERS}) {{ {body} }}"
    weights = {f"w{n}": normal(192, 192, seed=n) / 32 for n in range(LAYERS)}
    data, case = conversion.data(h0=normal(4, 192)), {"h0": normal(2, 192)}
    conversion.put(text_model(text, **weights)).convert("int8", calibration=data)
    runs.clear()
    model = load_model(conversion.original)
    quantisation = Quantisation(model, format_of("int8"), conversion.settings, data)
    assert not runs, "it was calibrated already"

    switchable = with_layer_switches(model, quantisation)
    for kept in ({}, {7}, {2}):
        runs.clear()
        (found,) = switchable.run(case, kept).values()
        assert len(runs) <= (3 if kept == {7} else LAYERS)
        quantisation.apply(whole := model.clone(), [quantisation.layers[n].name for n in kept])
        np.testing.assert_array_equal(found, *Session(whole).run(case).values())

    make_runnable(whole.graph, model.graph)
    stages = with_weights_ready(whole)
    runs.clear()
    for _ in range(3):
        np.testing.assert_array_equal(found, *stages.run(case).values())
    assert len(runs) == 1 + 3


def test_a_small_late_result_is_kept_where_large_early_ones_have_no_room(conversion, runs):
    text = """g (float[n] x, float[1] late) => (float[1] y) {
        large = Exp(x) small = ReduceSum(large) y = Add(small, late) }"""
    model = load_model(conversion.put(text_model(text)).original)
    stages = Stages(model, [[node] for node in model.graph], room=1000)
    cases = [normal(1000, seed=seed) for seed in range(4)]
    for late in np.float32([[0], [1]]):
        for x in cases:
            found = stages.run({"x": x, "late": late})["y"]
            assert found == pytest.approx(np.exp(x).sum() + late, rel=1e-5)
    assert len(runs) == (3 + 1) * len(cases)
