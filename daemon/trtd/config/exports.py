"""The `[hooks]` and `[[exports]]` tables."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast
from urllib.parse import urlsplit

from msgspec import Struct

from trtd.base.errors import did_you_mean, quoted
from trtd.base.modes import whole_profile
from trtd.base.names import composed
from trtd.base.patterns import matches
from trtd.config import text_format
from trtd.config.decoder import Parse
from trtd.config.units import parse_period

_LONGEST_NAME = 255
TRITON_FIELDS = re.findall(
    r"\w+",
    """name platform backend runtime version_policy max_batch_size input output batch_input
    batch_output optimization dynamic_batching sequence_batching ensemble_scheduling instance_group
    default_model_filename cc_model_filenames metric_tags parameters model_warmup model_operations
    model_transaction_policy model_repository_agents response_cache model_metrics""",
)


def parse_command(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(word, str) for word in value):
        raise ValueError(
            "it must be a list of arguments in quotes, since no shell is used. "
            'Write one like ["./notify.py", "--channel", "models"]'
        )
    if value[:1] == [""] or any("\0" in word for word in value):
        raise ValueError("its program is empty, or an argument has a NUL. Correct it")
    return tuple(value)


def is_file_name(name: str) -> bool:
    fits = len(os.fsencode(name)) <= _LONGEST_NAME
    return fits and name.strip() not in ("", ".", "..") and not {"/", "\0"} & set(name)


def parse_file_name(value: object) -> str:
    if not isinstance(value, str) or not is_file_name(value):
        raise ValueError(f'"{value}" cannot name a folder or a file. Write one like "resnet50"')
    return value


def parse_url(value: object) -> str:
    text = str(value).rstrip("/")
    if re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", text, re.ASCII):
        parts = urlsplit(text)
        if parts.hostname and parts.port != 0:
            return text
    # Not quoted, since it may hold a password.
    raise ValueError('write Triton\'s HTTP address alone, like "http://127.0.0.1:8000"')


def parse_keep(value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f'"{value}" is not a number of 1 or more, without quotes')
    return value


def parse_gpus(value: object) -> tuple[int, ...]:
    listed = value if isinstance(value, list) else [value]
    if not listed or not all(re.fullmatch(r"[0-9]{1,4}", str(each).strip()) for each in listed):
        raise ValueError(
            "write the numbers that Triton has for the GPUs, like [0, 2], since it takes no UUIDs. "
            "Leave it out to use them all"
        )
    return tuple(sorted({int(str(each)) for each in listed}))


def parse_pbtxt(value: object) -> text_format.Message:
    if not isinstance(value, str):
        raise ValueError(
            "it must be pbtxt in quotes, under a model's name. Quote a name that has a dot, "
            'as in config."v1.5/bert" = "dynamic_batching {}"'
        )
    message = text_format.parse(value)
    text_format.numbers(message, "max_batch_size")
    for field in message:
        if field not in TRITON_FIELDS:
            hint = did_you_mean(field, TRITON_FIELDS)
            raise ValueError(f'Triton\'s configuration has no field "{field}".{hint}')
    return message


class Hooks(Struct, frozen=True):
    before_publish: Annotated[tuple[str, ...], Parse(parse_command)] = ()
    """Tests a new version, which is held if it fails."""
    on_publish: Annotated[tuple[str, ...], Parse(parse_command)] = ()
    """Runs after an engine is published, even by a rollback."""
    on_failure: Annotated[tuple[str, ...], Parse(parse_command)] = ()
    """Runs when a slot fails, but not for an error that trtd retries."""
    timeout: Annotated[float, Parse(parse_period)] = 60.0
    """The time limit for one call."""
    directory: Path | None = None  # Loading fills in the configuration file's folder.
    """The working directory. Default: the file's folder."""


class Export(Struct, frozen=True, kw_only=True):
    folder_key: ClassVar[str] = "directory"  # The key that names the folder it writes.
    target: str | None = None
    """Whose engines are exported. Default: the only target, or the one named `default`."""
    include: tuple[str, ...] = ("**",)
    """Globs of the models to export, with or without `@PROFILE`."""
    exclude: tuple[str, ...] = ()
    """Globs of those to skip."""
    take_over: str | None = None
    """The name of another trtd, to take its folder."""

    @property
    def folder(self) -> Path:
        return cast(Path, getattr(self, self.folder_key))

    def takes(self, model: str, profile: str) -> bool:
        def any_of(patterns: tuple[str, ...]) -> bool:
            return any(matches_slot(model, profile, pattern) for pattern in patterns)

        return any_of(self.include) and not any_of(self.exclude)


def matches_slot(model: str, profile: str, pattern: str) -> bool:
    """By the model's name, its file's, or either with `@PROFILE`."""
    names, pattern = (composed(model), composed(f"{model}.onnx")), composed(pattern)
    start, at, end = pattern.rpartition("@")
    has_profile = bool(at) and any(matches(each, end) for each in (profile, whole_profile(profile)))
    return any(matches(name, pattern) or (has_profile and matches(name, start)) for name in names)


class TritonExport(Export, frozen=True):
    folder_key = "repository"
    kind: Literal["triton"]
    """The consumer."""
    repository: Path
    """The model repository."""
    names: dict[str, Annotated[str, Parse(parse_file_name)]] = {}
    """Names to export under, by `MODEL` or `MODEL@PROFILE`."""
    keep: Annotated[int, Parse(parse_keep)] = 3
    """How many versions of each model stay."""
    url: Annotated[str, Parse(parse_url)] | None = None
    """Triton's HTTP address, where trtd asks it to load each version."""
    timeout: Annotated[float, Parse(parse_period)] = 300.0
    """How long a load may take."""
    allow_rtx: bool = False
    """Export TensorRT-RTX plans, even if the consumer cannot load them."""
    gpus: Annotated[tuple[int, ...], Parse(parse_gpus)] | None = None
    """The GPUs to load on, as Triton numbers them. Default: all."""
    config: dict[str, Annotated[dict[str, Any], Parse(parse_pbtxt)]] = {}
    """More text for `config.pbtxt`, by model or glob."""


class FileExport(Export, frozen=True):
    kind: str
    directory: Path
    """The folder. It must not overlap another of trtd's."""
    names: dict[str, Annotated[str, Parse(parse_file_name)]] = {}
    allow_rtx: bool = False


class UltralyticsExport(FileExport, frozen=True):
    kind: Literal["ultralytics"]


class OnnxRuntimeExport(FileExport, frozen=True):
    kind: Literal["onnxruntime"]


class DeepStreamExport(FileExport, frozen=True):
    kind: Literal["deepstream"]


# A union of tables is told apart by `kind`.
AnyExport = TritonExport | UltralyticsExport | OnnxRuntimeExport | DeepStreamExport


def check_exports(exports: tuple[Export, ...], targets: Collection[str]) -> None:
    for export in exports:
        if export.target is None and len(targets) > 1 and "default" not in targets:
            raise ValueError(
                f"the export to {export.folder} names no target. "
                f"Set its target to one of {quoted(targets)}"
            )
        if export.target is not None and export.target not in targets:
            raise ValueError(
                f'the export to {export.folder} names the target "{export.target}", '
                f"which has no [targets.{export.target}].{did_you_mean(export.target, targets)}"
            )
