"""What TensorRT-RTX's own parser refuses."""

import json
import subprocess
import sys

from tests.partition.graphs import sandwich

ASK = """
import json, pathlib, sys, tensorrt_rtx
from trtd.runtime.plans import refused_nodes
print(json.dumps([refused_nodes(pathlib.Path(path)) for path in sys.argv[1:]]))
"""


def refused(*paths):
    """In a child, as in a build: the library keeps its first logger for good."""
    output = subprocess.check_output([sys.executable, "-c", ASK, *paths], text=True)
    return json.loads(output.splitlines()[-1])


def test_cutting_out_the_blamed_nodes_leaves_pieces_that_parse(cutter):
    model = sandwich(
        """a = com.microsoft.QuickGelu(h) square = Reshape(a, squares)
        b = Det(square) m = Mul(h, b)""",
        squares=[-1, 1, 8, 8],
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    (blamed,) = refused(cutter.cut(model).path(0))
    assert blamed == ["QuickGelu:a", "Det:b"]
    cut = cutter.cut(model, unparsable=blamed)
    assert cut.engines == [True, False, True]
    assert refused(cut.path(0), cut.path(2)) == [[], []]
