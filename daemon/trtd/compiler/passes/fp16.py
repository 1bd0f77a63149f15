"""Makes a graph compute in fp16."""

from collections.abc import Sequence

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.passes.base import GraphPass
from trtd.compiler.passes.halves import FP16
from trtd.compiler.passes.halving import to_half

SUFFIX = FP16.suffix


class Pass(GraphPass):
    def call(self, model: OnnxModel) -> None:
        self.notes += to_fp16(model, self.settings["keep_fp32"])


def to_fp16(model: OnnxModel, keep_fp32: Sequence[str]) -> list[str]:
    return to_half(model, keep_fp32, FP16)
