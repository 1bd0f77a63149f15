"""Runs a model on the CPU with ONNX Runtime, exactly as it is written, but for a seed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx.parser
import onnx_ir as ir
from onnx import ModelProto, ValueInfoProto

from trtd.compiler.graph.constants import check_constant_sizes
from trtd.compiler.graph.operators import RANDOM
from trtd.compiler.graph.storage import read_model, stored_tensors, to_proto, write_model
from trtd.compiler.graph.structure import element_type, walk
from trtd.compiler.graph.unsigned import with_unsigned_products
from trtd.runtime import parent_link
from trtd.runtime.arrays import Array

_FATAL_ONLY = 4
# Exporters stamp the newest IR version they know, and ONNX Runtime refuses one it does not.
_IR_VERSION = 10
_EMPTY = '<ir_version: {}, opset_import: ["": 17]> g (float x) => (float y) {{ y = Relu(x) }}'


class CannotRunGraph(Exception):
    """ONNX Runtime cannot load the model, or cannot run it on these inputs."""


class CannotLoadGraph(CannotRunGraph):
    """No other inputs would help."""


class Session:
    def __init__(self, model: ir.Model, outputs: Sequence[str] | None = None) -> None:
        """`outputs` may name any tensor outside a body; the default is the model's outputs."""
        check_constant_sizes(model)
        self._types = {each.name: element_type(each) for each in model.graph.inputs}
        self._has_loop = any(node.op_type == "Loop" for node in walk(model.graph))
        if is_random := any(map(_draws, walk(model.graph))):
            model = _seeded(model)
        model = with_unsigned_products(model)
        on_disk = (each for each in stored_tensors(model) if isinstance(each, ir.ExternalTensor))
        folder, proto = next((str(each.base_dir) for each in on_disk), "."), to_proto(model)
        declared = [output.name for output in proto.graph.output]
        self._outputs = list(dict.fromkeys(declared if outputs is None else outputs))
        amendments = ModelProto(ir_version=min(proto.ir_version, _IR_VERSION))
        amendments.graph.output.extend(
            ValueInfoProto(name=name) for name in self._outputs if name not in declared
        )
        # Concatenated messages merge when parsed, which saves copying the model to amend it.
        serialised = proto.SerializeToString() + amendments.SerializeToString()
        del proto  # It has a copy of each weight that is not on disk.
        import onnxruntime  # Slow to import, and a trace of shapes seldom needs it.

        cpu = ["CPUExecutionProvider"]
        start = partial(onnxruntime.InferenceSession, serialised, _options(folder), providers=cpu)
        with _translated_errors(CannotLoadGraph):
            self._session = start()
        # Only a new session draws the same numbers again.
        self._restart = start if is_random else None

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        size = sum(array.nbytes for array in inputs.values())
        with parent_link.limited_run(size, self._has_loop), _translated_errors():
            session = self._restart() if self._restart else self._session
            results = session.run(self._outputs, {n: self._typed(n, x) for n, x in inputs.items()})
        return dict(zip(self._outputs, results, strict=True))

    def _typed(self, name: str, array: Array) -> Array:
        """With `integer_inputs`, a graph and its original take equal sizes in different types."""
        if (dtype := self._types.get(name)) and dtype.is_integer() != (array.dtype.kind in "iu"):
            return array.astype(dtype.numpy())
        return array


def _draws(node: ir.Node) -> bool:
    """Dropout draws only in training, which its third input switches on."""
    return node.op_type in RANDOM or (node.op_type == "Dropout" and any(node.inputs[2:]))


def _seeded(model: ir.Model) -> ir.Model:
    """With one seed, two graphs draw the same numbers."""
    model = model.clone()
    for node in filter(_draws, walk(model.graph)):
        is_whole = node.op_type == "Dropout"
        node.attributes.add(ir.AttrInt64("seed", 1) if is_whole else ir.AttrFloat32("seed", 1.0))
    return model


def _options(folder: str) -> object:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Fused int8 kernels saturate on some CPUs, which would make a verdict depend on the host.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Runs nodes in the graph's order, so that a probe does not keep its tensor alive to the end.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Free each tensor once it is read, and never trust a recorded shape to reuse its buffer.
    options.enable_mem_reuse = False
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    for key, value in {
        "session.model_external_initializers_file_folder_path": folder,
        "session.disable_prepacking": "1",  # it holds a second copy of the weights
        "session.intra_op.allow_spinning": "0",  # builds share these cores
    }.items():
        options.add_session_config_entry(key, value)
    return options


@contextmanager
def _translated_errors(kind: type[CannotRunGraph] = CannotRunGraph) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no other common base
        text = " ".join(str(error).split())
        if "bad_alloc" in text or "Failed to allocate memory" in text:
            raise MemoryError(text) from error
        without_code = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
        without_source = re.sub(r"\S+\.(?:cc|h):\d+ (?:[^()]*\([^()]*\) )?", "", without_code)
        raise kind(without_source[:400].rstrip(". ")) from error


def save(source: Path, out: Path, name: str) -> None:
    """Write a graph with its weights, under a new name, in a form that ONNX Runtime loads."""
    model = read_model(source)
    while model.ir_version > _IR_VERSION and not _is_known(model.ir_version):
        model.ir_version = min(model.ir_version - 1, onnx.IR_VERSION)
    write_model(model, out, name, f"{name}.data")


def _is_known(ir_version: int) -> bool:
    import onnxruntime

    probe = onnx.parser.parse_model(_EMPTY.format(ir_version)).SerializeToString()
    try:
        onnxruntime.InferenceSession(probe, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors have no other common base.
        return False
    return True
