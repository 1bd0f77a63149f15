"""A precision is one module and one row, added here to a copy of the source."""

import shutil
from pathlib import Path

import onnx

import trtd
from tests.precision.graphs import dense_model

MODULE = """
import onnx_ir as ir

from trtd.compiler.passes.base import quantising_pass
from trtd.compiler.precision.layers import Format

FORMAT = Format("int6", ir.DataType.INT8, 31, 19, ("Gemm", "MatMul"))
apply = quantising_pass(FORMAT)
"""
ROW = '"int6": PrecisionInfo(0.9, 0.9, "Use int8", is_quantised=True),'


def test_a_precision_is_one_module_and_one_row(site, tmp_path):
    source = shutil.copytree(Path(trtd.__file__).parent, tmp_path / "daemon/trtd")
    site.env["PYTHONPATH"] = str(source.parent)
    (source / "compiler/passes/int6.py").write_text(MODULE)
    table = source / "base/precisions.py"
    head, end, rest = table.read_text().rpartition("}\n")
    table.write_text(head + ROW + end + rest)
    site.drop("a.onnx", dense_model())
    site.drop("a.toml", '[build]\nprecision = "int6"')

    assert site.once() == 1
    assert "int6: quantised the weights of 1 of the graph's layers" in site.row("a")["notes"]
    (converted,) = site.engines.glob(".store/entries/*/*/model.onnx")
    weights = map(onnx.numpy_helper.to_array, onnx.load(converted).graph.initializer)
    assert max(each.max() for each in weights if each.dtype == "int8") == 31
