"""Builds a TensorRT plan from an ONNX file, the same way for classic TensorRT and for RTX."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from trtd.runtime import parent_link, protocol
from trtd.runtime.batching import Shapes, are_batchable
from trtd.runtime.bindings import IS_RTX, dtype_name, trt
from trtd.runtime.builder import Monitor, Timings, apply_settings, limit_memory, new_builder
from trtd.runtime.checks import Engine
from trtd.runtime.failures import GraphRefused, Refused, Unavailable
from trtd.runtime.kernels import KernelCount, read_kernels
from trtd.runtime.messages import LOGGER, parser_failure
from trtd.runtime.plugins import load_plugins
from trtd.runtime.protocol import profiles_of

# Streaming saves a large model's build a seventh of its memory. The bindings copy each 64 MB on
# the way, so it costs a smaller one both time and memory.
STREAM_ABOVE = 250_000_000


def load(request: protocol.RunRequest) -> Engine:
    from trtd.runtime.loaded_plan import LoadedPlan

    return LoadedPlan(request)


def parsed(
    request: protocol.BuildRequest,
) -> tuple[trt.Builder, trt.INetworkDefinition, trt.OnnxParser]:
    """Keep the parser until the build ends, since it owns the weights."""
    LOGGER.reset()
    load_plugins(request["plugins"])
    capabilities = request["recipe"]["host"].get("capabilities")
    builder = new_builder(for_this_gpu=capabilities == protocol.CURRENT_CAPABILITY)
    # Later versions have no other mode, so precision means the same on all of them.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    parent_link.report("parsing")
    with _marked_as_parsing():
        if not parser.parse_from_file(request["model"]):
            raise parser_failure(parser)
    if LOGGER.took_uint8_for_int8:  # It only warns.
        cause = "TensorRT cannot quantise to uint8, and as int8 its values would be cut at 127"
        raise GraphRefused(cause, "Quantise the model to symmetric int8.")
    return builder, network, parser


def build(request: protocol.BuildRequest) -> protocol.BuildResult:
    builder, network, _parser = parsed(request)
    inputs = [_binding(network.get_input(index)) for index in range(network.num_inputs)]
    outputs = [_binding(network.get_output(index)) for index in range(network.num_outputs)]

    LOGGER.errors.clear()
    config = builder.create_builder_config()
    apply_settings(config, request["recipe"])
    if memory := request.get("gpu_memory"):
        limit_memory(config, memory)
    profiles = profiles_of(request["recipe"])
    for profile in profiles:
        _add_profile(builder, config, profile, inputs)
    timings = Timings(config) if Path(protocol.TIMINGS_IN).exists() else None
    monitor = Monitor()
    config.progress_monitor = monitor
    with (plan := Path(protocol.OUT, "model.engine")).open("wb") as file:
        write = _stream if _should_stream(builder, Path(request["model"])) else _write
        if not write(builder, network, config, file):
            raise LOGGER.failure("TensorRT could not build it", protocol.SEE_LOGS, of_graph=True)
    if timings:
        timings.save()
    starved, false_range = LOGGER.shortages.starved, LOGGER.false_range
    weights = max(LOGGER.memory["Weights"], default=None)
    found = read_kernels(plan, network, len(profiles), weights or 0) if IS_RTX else KernelCount()
    return {
        "inputs": inputs,
        "outputs": outputs,
        "starved": starved,
        "timings_refused": bool(timings and timings.refused),
        "false_range": false_range,
        "weights": weights,
        "activations": list(LOGGER.memory["Activation"]),
        "kernels": found.kernels,
        "fused_attention": found.fused_attention,
        "batchable": _is_batchable(network, profiles, [*inputs, *outputs]),
    }


def _is_batchable(
    network: trt.INetworkDefinition,
    profiles: list[protocol.ProfileRanges],
    bindings: list[protocol.Binding],
) -> bool | None:
    """Asks TensorRT's own shape inference. Mutates the network, so call it after the build."""
    if any(each["shape"][:1] != [-1] or each["is_shape_tensor"] for each in bindings):
        return False
    # Its complaints about these shapes would read as faults of the build.
    LOGGER.prints_down_to = trt.ILogger.Severity.INTERNAL_ERROR

    def infer(shapes: Shapes) -> list[list[int]]:
        for index in range(network.num_inputs):
            tensor: Any = network.get_input(index)
            tensor.shape = shapes[tensor.name]
        return [_binding(network.get_output(i))["shape"] for i in range(network.num_outputs)]

    try:
        return are_batchable([profile["shapes"] for profile in profiles], infer)
    except Exception:  # The engine is good, and too costly to lose over this.
        return None


@contextmanager
def _marked_as_parsing() -> Iterator[None]:
    """Progress is reported only now and then, and a crash would lose the last of it."""
    Path(protocol.PARSING).touch()
    try:
        yield
    finally:
        Path(protocol.PARSING).unlink()


def _binding(tensor: trt.ITensor) -> protocol.Binding:
    shape: Any = tensor.shape
    # An unknown rank has a negative length, which `len` would raise on.
    axes = [int(shape[axis]) for axis in range(max(shape.__len__(), 0))]
    return {
        "name": tensor.name,
        "dtype": dtype_name(tensor.dtype),
        "shape": axes,
        "is_shape_tensor": tensor.is_shape_tensor,
    }


def _add_profile(
    builder: trt.Builder,
    config: trt.IBuilderConfig,
    ranges: protocol.ProfileRanges,
    inputs: list[protocol.Binding],
) -> None:
    # Which inputs are shape tensors is known only now, and a repair may have changed that.
    sizing = [binding for binding in inputs if binding["is_shape_tensor"]]
    for binding in sizing:
        if binding["name"] not in ranges["values"]:
            raise _lack_of_values(binding)
    if not ranges["shapes"] and not sizing:
        return
    profile: Any = builder.create_optimization_profile()
    try:
        for name, shape in ranges["shapes"].items():
            profile.set_shape(name, shape["min"], shape["opt"], shape["max"])
        for name in (binding["name"] for binding in sizing):
            values = ranges["values"][name]
            profile.set_shape_input(name, values["min"], values["opt"], values["max"])
    except (RuntimeError, TypeError, ValueError) as error:
        raise Refused(f"TensorRT refused the profile: {error}. Correct its shapes.") from None
    if config.add_optimization_profile(profile) < 0:
        raise LOGGER.failure("TensorRT refused the profile", "Correct its shapes.")


def _lack_of_values(binding: protocol.Binding) -> Refused:
    name, ones = binding["name"], [1] * (binding["shape"] or [1])[0]
    return Refused(
        f'input "{name}" is a shape tensor: its values decide shapes, so they need a range. '
        "Add to the profile in its sidecar, with your own numbers:\n"
        f'    inputs."{name}".values = {{ min = {ones}, opt = {ones}, max = {ones} }}',
        "repair",
    )


def _should_stream(builder: trt.Builder, model: Path) -> bool:
    size = sum(path.stat().st_size for path in model.parent.rglob("*"))
    can_stream = hasattr(builder, "build_serialized_network_to_stream")  # From 10.13.
    return can_stream and size > STREAM_ABOVE


def _write(
    builder: trt.Builder,
    network: trt.INetworkDefinition,
    config: trt.IBuilderConfig,
    file: BinaryIO,
) -> bool:
    plan = builder.build_serialized_network(network, config)
    return plan is not None and file.write(plan) > 0


def _stream(
    builder: trt.Builder,
    network: trt.INetworkDefinition,
    config: trt.IBuilderConfig,
    file: BinaryIO,
) -> bool:
    failures: list[OSError] = []

    class Writer(trt.IStreamWriter):
        def write(self, data: Any) -> int:  # type: ignore[override, unused-ignore]
            try:
                return file.write(data)
            except OSError as error:  # An exception must not cross the library's frames.
                failures.append(error)
                return -1

    built = builder.build_serialized_network_to_stream(network, config, Writer())
    if failures:
        raise failures[0]
    return bool(built)


def refused_nodes(model: Path) -> list[str]:
    """The names of the nodes that it blames. A fault that is no node's is left for the build.

    It lists every operator that it does not know, but stops at the first node that it cannot
    import, so ask again once these are cut out.
    """
    LOGGER.errors.clear()
    builder = new_builder()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    if parser.parse_from_file(str(model)):
        return []
    if isinstance(failure := parser_failure(parser), Unavailable):
        raise failure
    names = (parser.get_error(index).node_name() for index in range(parser.num_errors))
    return list(dict.fromkeys(filter(None, names)))
