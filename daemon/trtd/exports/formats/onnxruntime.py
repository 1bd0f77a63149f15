"""ONNX Runtime's EPContext model: one node, which names a plan beside it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trtd.backends.readings import version_numbers
from trtd.backends.rtx import LIBRARY_DEFAULT, TensorRtRtx
from trtd.backends.tensorrt import TensorRt
from trtd.base import runtime_cache
from trtd.base.errors import TrtdError
from trtd.exports.formats.base import ExportFile, Format, Loader, plan_beside
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entry
from trtd.store.manifest import Binding, Manifest

if TYPE_CHECKING:
    from onnx import ValueInfoProto

_PROVIDERS = {
    TensorRt.name: "TensorrtExecutionProvider",
    TensorRtRtx.name: "NvTensorRTRTXExecutionProvider",
}
_LINKED_TENSORRT = 10
_DOMAIN = "com.microsoft"
# Old enough for every ONNX Runtime that has EPContext.
_IR_VERSION, _OPSET = 9, 19
# Those of TensorRT's types that the operator takes.
_TYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")


class EpContext(Format):
    consumer = "ONNX Runtime"
    suffix = "_ctx.onnx"
    loads_rtx = True

    def files(self, main: str, manifest: Manifest) -> list[ExportFile]:
        plan = plan_beside(main, manifest)
        return [plan, ExportFile(main, _wrapper(plan.name, manifest))]

    def caches(self, entry: Entry, gpu: str | None) -> list[ExportFile]:
        # NVIDIA's provider looks in nv_runtime_cache_path for the node's partition_name.
        cache = runtime_cache.found(entry.folder, gpu)
        return [ExportFile(_node_name(entry.manifest), cache=cache)] if cache else []

    def loader(self, recipe: Recipe) -> Loader:
        if recipe.backend != TensorRt.name:
            return Loader()
        return Loader(plugins="name them in the provider option trt_extra_plugin_lib_paths")

    def warnings(self, manifest: Manifest) -> Iterator[str]:
        yield from super().warnings(manifest)
        recipe = manifest.recipe
        major = version_numbers(recipe.library)[:1]
        if recipe.backend == TensorRt.name and major > (_LINKED_TENSORRT,):
            yield (
                f"TensorRT {recipe.library} built it, and onnxruntime-gpu 1.32 links TensorRT "
                f"{_LINKED_TENSORRT}, which cannot load it. Build with your ONNX Runtime's "
                f"TensorRT: pip install 'tensorrt=={_LINKED_TENSORRT}.*'."
            )


def _node_name(manifest: Manifest) -> str:
    return f"trtd_{manifest.key[:16]}"


def _wrapper(plan: str, manifest: Manifest) -> bytes:
    # Imported only here, so that a daemon with no such export does without it.
    from onnx import helper

    recipe, name = manifest.recipe, _node_name(manifest)
    node = helper.make_node(
        "EPContext",
        [binding.name for binding in manifest.inputs],
        [binding.name for binding in manifest.outputs],
        name,
        domain=_DOMAIN,
        embed_mode=0,
        ep_cache_context=plan,
        source=_PROVIDERS[recipe.backend],
        partition_name=name,
        ep_sdk_version=recipe.library,
        hardware_architecture=_architecture(recipe),
    )
    inputs, outputs = ([*map(_declared, each)] for each in (manifest.inputs, manifest.outputs))
    model = helper.make_model(
        helper.make_graph([node], name, inputs, outputs),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(_DOMAIN, 1)],
        producer_name="trtd",
    )
    helper.set_model_props(model, manifest.metadata)
    return model.SerializeToString()


def _architecture(recipe: Recipe) -> str | None:
    """None for a list of capabilities, which the attribute cannot hold."""
    built_for = str(recipe.host.get("capability") or recipe.host.get("capabilities", ""))
    if built_for.isdecimal():
        return built_for
    # A classic recipe names no capability only when it is for Ampere and later.
    return "80+" if built_for in (LIBRARY_DEFAULT, "") else None


def _declared(binding: Binding) -> "ValueInfoProto":
    from onnx import TensorProto, helper

    if binding.dtype not in _TYPES:
        raise TrtdError(
            f'"{binding.name}" is {binding.dtype}, which an EPContext node cannot take. '
            "Cast it in the model."
        )
    dtype = TensorProto.DataType.Value(binding.dtype.upper().replace("FLOAT32", "FLOAT"))
    shape = [None if size < 0 else size for size in binding.shape]
    return helper.make_tensor_value_info(binding.name, dtype, shape)
