"""A model in memory, whose large weights stay on disk until they are asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from trtd.compiler.graph.normal_form import normalise
from trtd.compiler.graph.operators import STANDARD_DOMAINS
from trtd.compiler.graph.reading import read_model
from trtd.compiler.graph.traversal import stored_tensors
from trtd.compiler.graph.writing import write_model
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

# Protobuf stops at 2 GiB; the rest is room for the graph, and for the probes that the gate adds.
ONE_FILE_BYTES = 1900 * 2**20
# Smaller tensors may be shapes or axes, which shape inference reads only from inside the graph.
_INLINE_ELEMENTS = 1024


@dataclass(frozen=True)
class OnnxModel:
    proto: ModelProto
    folder: Path

    @classmethod
    def read(cls, path: Path) -> "OnnxModel":
        try:
            return cls(read_model(path), path.parent)
        except DecodeError as error:
            raise Refused("the file is not a whole ONNX model. Export or copy it again.") from error

    @classmethod
    def load(cls, path: Path, keep_fp32: Sequence[str] = ()) -> "OnnxModel":
        return cls.read(path).in_normal_form(keep_fp32)

    def in_normal_form(self, keep_fp32: Sequence[str]) -> "OnnxModel":
        """Mutates the model; do not reuse it."""
        for tensor in stored_tensors(self.graph):
            if math.prod(tensor.dims) <= _INLINE_ELEMENTS:
                tensor.CopyFrom(self._with_data(tensor))
        return OnnxModel(normalise(self.proto, keep_fp32), self.folder)

    @property
    def graph(self) -> GraphProto:
        return self.proto.graph

    @property
    def opset(self) -> int:
        imports = self.proto.opset_import
        return max((each.version for each in imports if each.domain in STANDARD_DOMAINS), default=0)

    def copy(self) -> "OnnxModel":
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return OnnxModel(proto, self.folder)

    def array(self, tensor: TensorProto) -> Array:
        try:
            return numpy_helper.to_array(self._with_data(tensor))
        except ValueError as error:
            raise _damaged(tensor) from error

    def save(self, folder: Path, name: str = "model.onnx", data: str = "model.onnx.data") -> None:
        """Write `name`, and `data` if one file cannot hold it. Do not reuse the model."""
        folder.mkdir(parents=True, exist_ok=True)
        tensors = list(stored_tensors(self.graph))
        if sum(map(byte_size, tensors)) > ONE_FILE_BYTES:
            self._move_out(tensors, folder / data)
        else:
            for tensor in tensors:
                tensor.CopyFrom(self._with_data(tensor))
        write_model(self.proto, folder / name)

    def _move_out(self, tensors: list[TensorProto], path: Path) -> None:
        """One tensor at a time, where `onnx.save` would want them all in memory."""
        with path.open("wb") as file:
            for tensor in tensors:
                if math.prod(tensor.dims) <= _INLINE_ELEMENTS:
                    continue
                if data := self._with_data(tensor).raw_data:
                    where = {"location": path.name, "offset": file.tell(), "length": len(data)}
                    file.write(data)
                    tensor.ClearField("raw_data")
                    tensor.ClearField("external_data")
                    tensor.data_location = TensorProto.EXTERNAL
                    for key, value in where.items():
                        tensor.external_data.add(key=key, value=str(value))

    def _with_data(self, tensor: TensorProto) -> TensorProto:
        if not uses_external_data(tensor):
            return tensor
        # Protobuf frees memory only with a whole message, so load into one that is short-lived.
        loaded = TensorProto()
        loaded.CopyFrom(tensor)
        try:
            load_external_data_for_tensor(loaded, str(self.folder))
        except (ValidationError, ValueError) as error:
            raise _damaged(tensor) from error
        loaded.ClearField("data_location")
        loaded.ClearField("external_data")
        return loaded


def byte_size(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * int(helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _damaged(tensor: TensorProto) -> Refused:
    return Refused(
        f'the data of weight "{tensor.name}" is missing or cut short. Export or copy it again.'
    )
