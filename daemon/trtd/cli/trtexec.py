"""The flags that people paste from trtexec: those that `build` takes, and cures for the others."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from trtd.base.precisions import PRECISIONS
from trtd.cli.options import Parsed
from trtd.config.units import parse_size

F = TypeVar("F", bound=Callable[..., Any])

_PRECISION_FLAGS = [name for name in PRECISIONS if name != "fp32"]
_CHOOSE = "Choose one precision, with --precision or its own flag"
_NO_TIMING = "trtd builds an engine and does not time it. Give that flag to trtexec --loadEngine"
# What to use instead, by flags that share it.
_INSTEAD = {
    "best fp4 nvfp4": _CHOOSE,
    "calib": "A calibration cache will not do. Pass sample inputs with --calibration FILE.npz",
    "minShapesCalib optShapesCalib maxShapesCalib": "The samples in --calibration give the shapes",
    "precisionConstraints layerPrecisions layerOutputTypes": "Use --set keep_fp32=NODE,NODE",
    "inputIOFormats outputIOFormats": "Use --set io_precision=fp16, or cast them in the model",
    "plugins staticPlugins dynamicPlugins setPluginsToSerialize": "Use --set plugins=FILE.so",
    "sparsity": "Use --set sparse_weights=true",
    "tacticSources": "Use --set tactic_sources=+cudnn,-cublas",
    "versionCompatible vc": "Use --set version_compatible=true",
    "hardwareCompatibilityLevel": "Use --set hardware_compatibility=ampere_plus",
    "computeCapabilities": "Use --set compute_capabilities=86,89",
    "timingCacheFile noBuilderCache": "trtd keeps its own timings. See `trtd tuning --help`",
    "maxBatch": "Use --batch MIN,OPT,MAX",
    "device": "Name the GPU in a target's gpus, and pass --config and --target",
    "useDLACore allowGPUFallback buildDLAStandalone": "trtd builds for GPUs only. Use trtexec",
    "refit stripWeights stripAllWeights": "trtd's plans cannot be refitted. Use trtexec",
    "verbose dumpLayerInfo exportLayerInfo profilingVerbosity": (
        "Leave it out. The builder's log is in logs/ under state_dir"
    ),
    "loadEngine loadInputs iterations warmUp duration avgRuns useCudaGraph useSpinWait streams "
    "infStreams noDataTransfers dumpProfile dumpOutput separateProfileRun exportProfile "
    "exportTimes exportOutput percentile": _NO_TIMING,
}


class TakesTrtexecFlags(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [word.removeprefix("--onnx=") for word in args if word != "--onnx"]
        try:
            return super().parse_args(ctx, words)
        except click.NoSuchOption as error:
            flag = error.option_name
            for flags, instead in _INSTEAD.items():
                if flag.removeprefix("--") in flags.split():
                    raise click.UsageError(
                        f"trtd cannot honour trtexec's {flag}. {instead}.", ctx
                    ) from None
            if re.search("[A-Z]", flag) and not error.possibilities:
                raise click.UsageError(
                    f"No such option: {flag}. Leave it out, or use --set with a [build] key.", ctx
                ) from None
            raise


def parse_pools(text: str) -> int:
    """As in trtexec, a number with no unit is in MiB."""
    for part in text.split(","):
        pool, colon, size = (word.strip() for word in part.partition(":"))
        if not colon:
            raise ValueError(f'"{part}" names no pool. Write it like workspace:4096')
        if pool != "workspace":
            raise ValueError(f'trtd cannot limit the pool "{pool}". Give only workspace:SIZE')
    return parse_size(f"{size}MiB" if re.fullmatch(r"[\d.]+", size) else size)


def trtexec_options(command: F) -> F:
    """Each precision's flag reaches the command under the precision's name."""
    declared = [
        click.option("--onnx", metavar="FILE", expose_value=False, help="As in trtexec: FILE."),
        *(
            click.option(f"--{name}", is_flag=True, help=f"As in trtexec: --precision {name}.")
            for name in _PRECISION_FLAGS
        ),
        click.option(
            "--memPoolSize",
            "pool_size",
            type=Parsed("pools", parse_pools),
            help="As in trtexec: workspace:4096.",
        ),
        click.option(
            "--builderOptimizationLevel", "level", type=click.IntRange(0, 5), help="As in trtexec."
        ),
        click.option("--noTF32", "no_tf32", is_flag=True, help="As in trtexec."),
        click.option(
            "--skipInference",
            "--buildOnly",
            "--explicitBatch",
            "--stronglyTyped",
            is_flag=True,
            expose_value=False,
            help="As in trtexec. trtd always builds this way.",
        ),
    ]
    for option in reversed(declared):
        command = option(command)
    return command


def flagged_precisions(flags: dict[str, Any]) -> list[str]:
    """Takes them out of `flags`. The lowest is last."""
    return [name for name in _PRECISION_FLAGS if flags.pop(name.replace("-", "_"))]
