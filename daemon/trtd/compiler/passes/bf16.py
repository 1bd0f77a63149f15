"""Makes a graph compute in bf16, which has fp32's range and fewer digits than fp16."""

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.passes.base import GraphPass
from trtd.compiler.passes.halves import BF16
from trtd.compiler.passes.halving import to_half
from trtd.compiler.passes.opsets import raise_for_bf16


class Pass(GraphPass):
    def call(self, model: OnnxModel) -> None:
        raise_for_bf16(model)
        self.notes += to_half(model, self.settings["keep_fp32"], BF16)
