"""Recognises a framework's own files, and words the command that exports them to ONNX."""

import contextlib
import json
import shlex
import zipfile
from collections.abc import Iterable
from pathlib import Path

from trtd.base.names import is_model_file

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", "pytorch_model.bin")
_ENOUGH = 1 << 20  # Bytes, of a file that is only looked into.
_OPTIMUM = 'pip install "optimum[onnx]"'
# Optimum works out the task of a repository on the hub, but not that of a folder.
_TASKS = {
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "Model": "feature-extraction",
}


def is_checkpoint(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def starts_as_checkpoint(start: bytes) -> bool:
    """PyTorch writes a zip archive, and safetensors a length and then JSON."""
    return start.startswith(b"PK\x03\x04") or start[4:10] == b'\0\0\0\0{"'


def why_not_a_model(path: Path) -> str | None:
    """For a checkpoint, or a folder, that was named where an ONNX file is wanted."""
    if not path.is_dir():
        return f"{path} is not ONNX. {export_cure(path)}" if is_checkpoint(path.name) else None
    files = sorted(each for pattern in ("*", "*/*") for each in path.glob(pattern))
    if model := next((each for each in files if is_model_file(each.name)), None):
        return f"{path} is a folder. Pass one of its ONNX files, such as {model}."
    if weights := next((each for each in files if is_checkpoint(each.name)), None):
        return f"{path} has no ONNX file. {export_cure(weights)}"
    return f"{path} is a folder with no ONNX file. Pass an ONNX file."


def export_cure(file: Path) -> str:
    """Ends with lines to paste. Nothing in the file is unpickled or run."""
    if b"ultralytics" in _pickle_in(file):
        command = f"yolo export model={shlex.quote(str(file))} format=onnx"
        return _cure("pip install ultralytics", command)
    if task := _task_of(file.parent):
        return _with_optimum(str(file.parent), "--task", task, str(file.parent / "onnx"))
    return (
        "Export it to ONNX in Python, with the code that loads it and an example of its input:\n"
        f"    torch.onnx.export(model.eval(), (example,), {json.dumps(f'{file.stem}.onnx')})"
    )


def repository_cure(repository: str | None, names: Iterable[str]) -> str | None:
    """For a source, of whose files only the names are known. None if none is a checkpoint."""
    if not (found := sorted(filter(is_checkpoint, listed := set(names)))):
        return None
    if listed.isdisjoint(("config.json", "model_index.json")):
        return (
            f"Export {found[0][:200]!a} to ONNX: with `yolo export model=FILE format=onnx` "
            "if Ultralytics made it, or else with torch.onnx.export."
        )
    return _with_optimum(repository or "FOLDER", "onnx/")


def _with_optimum(*arguments: str) -> str:
    return _cure(_OPTIMUM, f"optimum-cli export onnx --model {shlex.join(arguments)}")


def _cure(*commands: str) -> str:
    return "\n    ".join(("Export it to ONNX, and give trtd that:", *commands))


def _pickle_in(file: Path) -> bytes:
    if not file.is_file():  # A pipe would never end.
        return b""
    with contextlib.suppress(Exception), zipfile.ZipFile(file) as archive:  # It raises many kinds.
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return archive.open(name).read(_ENOUGH)
    return b""


def _task_of(folder: Path) -> str | None:
    """None unless the folder is one that Transformers saved."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if (config := folder / "config.json").is_file():
            with config.open("rb") as opened:
                name = str(json.loads(opened.read(_ENOUGH))["architectures"][0])
            return next((task for end, task in _TASKS.items() if name.endswith(end)), "TASK")
    return None
