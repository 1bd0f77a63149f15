"""The sets of models, and what is recorded of each. The command is driven as a black box."""

import json
import re
import resource
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.zoo.inputs import EXPORTED
from benchmarks.zoo.site import Site

Records = Iterator[dict[str, object]]  # By model, as they are found.

_FP16, _PARTITION = '[build]\nprecision = "fp16"\n', "[build]\npartition = true\n"
_SIDECARS = {
    "unet/model": _FP16,
    "ast/model": _FP16,
    "bart/encoder_model": _FP16,
    "trocr/encoder_model": _FP16,
    "yolo_static/yolo11n": _FP16,
    "yolo_nms/yolo11n": _PARTITION,
    "piper/en_US-john-medium": _PARTITION,
}
# These differ between two runs of one checkout. A plan holds timings, so its size does too.
_UNSTEADY = {"path", "files", "header", "memory", "latency", "progress"}
_UNSTEADY |= {"built_at", "build_seconds", "search_seconds", "seconds"}
_DIGITS = 5


def _inspected(site: Site, checkout: Path, match: str) -> Records:
    for model in filter(re.compile(match).search, EXPORTED):
        yield {model: json.loads(site.trtd("inspect", f"models/{model}.onnx", "--json").stdout)}


def _built(sidecars: dict[str, str], site: Site, checkout: Path, match: str) -> Records:
    """The smallest first, so that a recording that is cut short has the most."""

    def size(model: str) -> int:
        return sum(file.stat().st_size for file in site.models.glob(f"{model}.onnx*"))

    for model in sorted(filter(re.compile(match).search, sidecars), key=size):
        if sidecars[model]:
            (site.models / f"{model}.toml").write_text(sidecars[model])
        code = site.trtd("run", "--once", model).returncode
        yield {model: {"exit": code, "slots": [_slot(row) for row in site.rows(model)]}}


def _slot(row: dict) -> dict:
    if not row["path"]:
        return row
    entry = Path(row["path"]).parent.resolve()
    verdicts = sorted(entry.parent.glob(f"{entry.name}.*"))
    return row | {
        "manifest": json.loads((entry / "manifest.json").read_text()),
        "verdicts": {v.name.removeprefix(entry.name): json.loads(v.read_text()) for v in verdicts},
    }


def _operators(site: Site, checkout: Path, match: str) -> Records:
    """Through the checkout's own conformance benchmark, since a command for each takes hours."""
    script, out = Path(__file__).with_name("operators.py"), site.root / "operators.json"
    command = [checkout / ".venv/bin/python", "-c", script.read_text(), site.root, match, out]
    subprocess.run(command, cwd=checkout, check=True)
    yield json.loads(out.read_text())


SETS: dict[str, Callable[[Site, Path, str], Records]] = {
    "shapes": _inspected,
    "settings": partial(_built, _SIDECARS),
    "operators": _operators,
    "exports": partial(_built, dict.fromkeys(EXPORTED, "")),
}


def record(name: str, checkout: Path, exports: Path, match: str, minutes: float, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    checkout, records, started = checkout.resolve(), {}, _cpu_seconds()
    with tempfile.TemporaryDirectory(prefix="trtd-replay-") as root:
        site = Site(Path(root), exports.resolve(), checkout / ".venv/bin/trtd")
        for found in SETS[name](site, checkout, match):
            records |= _steady(found, root)
            (out / f"{name}.json").write_text(json.dumps(records, indent=1))
            if _cpu_seconds() - started > 60 * minutes:
                break
    print(f"{name}: {len(records)} models in {_cpu_seconds() - started:.0f} CPU seconds")


def _steady(value: object, root: str) -> object:
    match value:
        case dict():
            return {k: _steady(each, root) for k, each in value.items() if k not in _UNSTEADY}
        case list():
            return [_steady(each, root) for each in value]
        case str():
            return value.replace(root, "SITE")
        case float():
            return round(value, _DIGITS)
    return value


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
