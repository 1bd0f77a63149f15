"""Listens to TensorRT, which reports failures to its logger, and works out who is at fault."""

from __future__ import annotations

import re
import sys

from trtd.runtime import shortages
from trtd.runtime.bindings import IS_RTX, trt
from trtd.runtime.failures import GraphRefused, Refused, Unavailable
from trtd.runtime.protocol import UNSUPPORTED, Fault

CRASH_HINT = "Check the profile's shapes. If the GPU was at fault, run `trtd rebuild`."

_VERBOSE = int(trt.ILogger.Severity.VERBOSE)
_CUDA_FAULT = re.compile(
    r"CUDA initialization|cudaError|Cuda (Runtime|Driver)|driver version is insufficient"
    r"|no CUDA-capable",
    re.I,
)
_KERNEL_FAULT = re.compile(
    r"illegal (memory|instruction)|misaligned address|device-side assert|hardware stack error"
    r"|global/shared address space|invalid program counter|unspecified launch failure"
    r"|invalid configuration argument|too many (resources requested|blocks)"
)
_NO_TACTIC = "Could not find any implementation"
_UNSUPPORTED = re.compile(r"Plugin (was )?not found|plugin creator|No importer|^false$", re.I)
_LOGGED = re.compile(r"(\S+: |\[\S+\] )?Error Code \d+: ")
_FALSE_RANGE = re.compile(r"Profile k\w+ values are not self-consistent")
_MEMORY = re.compile(r"Total (Weights|Activation) Memory: (\d+)")
_AS_SIGNED = "UINT8 zero_point only on DLA"
_NOISE = re.compile(
    r"^\S+::\S+: Error Code \d+: |^Assertion failed: | In \S+ at /\S+( Instruction: .*)?"
)
_HINTS = (
    ("libnvinfer_lean", "Install TensorRT's lean runtime, or remove `version_compatible`."),
    ("workspace", "Raise or remove `workspace`."),
    ("Turing", 'Set precision = "fp16", or leave 75 out of compute_capabilities.'),
)
_ASSERTION = re.compile(r"Myelin|\bAssertion\b.* failed")
_AROUND_IT = (
    "Upgrade it, as with `pip install -U "
    f"{'tensorrt-rtx' if IS_RTX else 'tensorrt'}`. If it is the latest, try another precision."
)
_SHAPES = re.compile("profile|dimension|shape|volume", re.I)


class Logger(trt.ILogger):
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []
        self.reset()

    def reset(self) -> None:
        """Before each build, since a worker may do several."""
        self.errors.clear()
        self.shortages = shortages.Shortages()
        self.false_range: str | None = None
        self.took_uint8_for_int8 = False
        self.memory: dict[str, list[int]] = {"Weights": [], "Activation": []}
        self.prints_down_to = trt.ILogger.Severity.INFO

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        self.shortages.note_if_over_cap(msg)
        if (level := int(severity)) == _VERBOSE:  # Ten thousand of these in a small build.
            return
        if level <= int(self.prints_down_to):
            print(f"[{severity.name.lower()}] {msg}", file=sys.stderr, flush=True)
        self.took_uint8_for_int8 |= _AS_SIGNED in msg
        if total := _MEMORY.match(msg):
            self.memory[total[1]].append(int(total[2]))
        if _FALSE_RANGE.search(msg):
            self.false_range = self.false_range or _tidy(msg)
        if level <= int(trt.ILogger.Severity.WARNING) and shortages.lacks_memory(msg):
            self.shortages.note(msg)
            self.errors.append(msg)
            if shortages.is_survived(msg):  # So were the allocations that failed for this tactic.
                self.errors[:] = [each for each in self.errors if not shortages.lacks_memory(each)]
        elif level <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(msg)

    def forget(self) -> None:
        self.errors.clear()
        self.shortages = shortages.Shortages()

    def run_failure(self, what: str, hint: str) -> Refused | Unavailable:
        """Of an engine that has loaded. Only lack of memory says nothing against it."""
        cause = self._cause()
        if self._is_short(cause):
            return lack_of_memory(what, cause)
        cause, hint = _plainly(cause, CRASH_HINT if _CUDA_FAULT.search(cause) else hint)
        return Refused(f"{what}: {cause}. {hint}")

    def failure(self, what: str, hint: str, *, of_graph: bool = False) -> Refused | Unavailable:
        """`of_graph` says that the graph is at fault, unless the error names a setting."""
        cause, short = self._cause(), self.shortages
        if self._is_short(cause):
            if short.starved or not short.most:
                return Unavailable(f"{what} for lack of GPU memory: {cause}")
            return Refused(
                f"{what}: it asks for {min(short.requests) >> 20} MiB at once, and this GPU can "
                f"spare {short.most >> 20} MiB at most: {cause}. Lower the profile's max shapes."
            )
        if short.is_capped and "insufficient workspace" in cause:
            return Unavailable(f"{what} for lack of GPU memory: {cause}")
        if _is_host_fault(cause):
            return Unavailable(f"{what}: {cause}")
        if of_setting := next((text for sign, text in _HINTS if re.search(sign, cause, re.I)), ""):
            cause, hint = _plainly(cause, of_setting)
            return Refused(f"{what}: {cause}. {hint}")
        if _ASSERTION.search(cause):
            cause, hint = _plainly(cause, _AROUND_IT)
        elif _SHAPES.search(cause):
            hint = "Check that the profile's shapes suit the model."
        return (
            GraphRefused(f"{what}: {cause}", hint)
            if of_graph
            else Refused(f"{what}: {cause}. {hint}")
        )

    def _is_short(self, cause: str) -> bool:
        # Large models skip tactics even on an idle GPU, so that alone explains no other error.
        is_unexplained = not self.errors or _NO_TACTIC in cause
        return shortages.lacks_memory(cause) or bool(self.shortages.last and is_unexplained)

    def _cause(self) -> str:
        """The first error that is fatal. An irrelevant one about the driver often follows it."""
        skipped = [error for error in self.errors if "Skipping tactic" in error]
        fatal = [error for error in self.errors if error not in skipped]
        skipped += filter(None, [self.shortages.last])
        cause = _tidy(next(iter(fatal + skipped), "it gave no reason"))
        return f"{cause}, after: {_tidy(skipped[-1])}" if skipped and _NO_TACTIC in cause else cause


# TensorRT keeps the first logger it is given for the life of the process.
LOGGER = Logger()


def lack_of_memory(what: str, cause: str) -> Unavailable:
    return Unavailable(
        f"{what} for lack of GPU memory: {cause}. Free some, or lower the profile's max shapes"
    )


def parser_failure(parser: trt.OnnxParser) -> Refused | Unavailable:
    if not parser.num_errors:
        return LOGGER.failure("TensorRT cannot read the model", "Export it again.")
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    # With no GPU, TensorRT-RTX adds a driver error to the text of a model's own. Go by the first.
    first = _tidy(_first_error(errors[0].desc()))
    if _is_host_fault(f"{errors[0].code()} {first}"):
        return Unavailable(f"TensorRT could not read the model: {first}")
    faults: dict[tuple[str, str], Fault] = {}
    for error in errors:
        node, operator, why = error.node_name(), error.node_operator(), _first_error(error.desc())
        if operator:
            why = UNSUPPORTED if _UNSUPPORTED.search(why) else _tidy(why)
            faults.setdefault((node, operator), Fault(node=node, operator=operator, why=why))
    return GraphRefused(
        f"TensorRT cannot read the model: {first}",
        "Export the model again, with a recent opset.",
        list(faults.values()),
    )


def _plainly(cause: str, hint: str) -> tuple[str, str]:
    """An assertion inside the library tells a user nothing, so it goes on a line of its own."""
    if not _ASSERTION.search(cause):
        return cause, hint
    return "a check failed inside its own compiler", f"{hint}\nTensorRT said: {cause}."


def _first_error(description: str) -> str:
    """A parser's error quotes all that was logged for its node."""
    starts = [found.start() for found in _LOGGED.finditer(description)]
    return description[: starts[1]] if len(starts) > 1 else description


def _is_host_fault(message: str) -> bool:
    """CUDA reports a kernel's fault as it does a broken host, but the engine's code caused it."""
    is_named = shortages.lacks_memory(message) or _CUDA_FAULT.search(message)
    return bool(is_named) and not _KERNEL_FAULT.search(message)


def _tidy(message: str) -> str:
    return _NOISE.sub("", " ".join(message.split()))[:600].rstrip(".")
