"""One worker answers for all of a model's profiles, from one reading of its file."""

import onnx

from tests.shapes import graphs
from trtd.compiler.shapes.analysis import choose_shapes


def test_a_model_is_read_once_and_each_profile_gets_its_own_answer(tmp_path):
    onnx.save(graphs.encoder(rows=64), path := tmp_path / "model.onnx")

    def ask(batch, sequence):
        axes = [
            {"input": "ids", "position": position, "name": name, "span": span, "sum": None}
            for position, (name, span) in enumerate({"batch": batch, "sequence": sequence}.items())
        ]
        rest = {"values": {}, "fixed": {}, "facts": {}, "data": None, "encoder": None}
        return choose_shapes({"model": str(path), "axes": axes, **rest})

    chosen = ask(None, None)
    path.unlink()
    assert "may be at most 64" in ask([1, 1, 2], [1, 8, 65])["error"]
    assert ask([1, 1, 2], [1, 8, 64])["error"] is None
    assert ask(None, None) == chosen
