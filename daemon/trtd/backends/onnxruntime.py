"""ONNX Runtime on the CPU: the engine is the graph, saved after optimisation."""

from msgspec import structs

from trtd.backends.base import Backend
from trtd.backends.readings import GpuKind, Library
from trtd.base.precisions import Precision
from trtd.config.build import BuildConfig
from trtd.recipes.settings import Settings


class OnnxRuntime(Backend):
    name = "onnxruntime"
    kind = "onnx"
    main = "model.onnx"
    uses_gpu = False
    loads_plugins = False
    parses_everything = True
    ignores = frozenset(
        {"workspace", "optimization_level", "tf32", "sparse_weights", "tactic_sources"}
    )

    def adapted(self, settings: Settings, build: BuildConfig) -> tuple[Settings, list[str]]:
        """A CPU is slower in fp16, so it is no default where fp32 will do."""
        if build.fallback_precision or not settings.may_drop_fallback:
            return settings, []
        kept = () if settings.precision == "fp32" else settings.keep_fp32
        return structs.replace(settings, fallback_precision=None, keep_fp32=kept), []

    def why_lacking(
        self, precision: Precision, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> str | None:
        if precision == "bf16":
            return 'has no kernels in ONNX Runtime on a CPU. Use "fp16" for this target.'
        if precision == "fp8" and not settings.weights_only and not settings.fallback_precision:
            return (
                'with fallback_precision "fp32" gives wrong outputs in ONNX Runtime. '
                "Remove that setting, or set weights_only = true."
            )
        return None

    def host_facts(
        self, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> dict[str, str | int]:
        # The saved graph has weights laid out for the widest vectors that this CPU has.
        instructions = " ".join(library.features["instruction_sets"])
        return {"cpu": library.machine, "instruction_sets": instructions}
