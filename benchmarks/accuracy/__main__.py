"""What the accuracy gate says of real models, beside each task's own measure on unseen inputs.

Run from the checkout: make accuracy [ARGS="minilm detr int4"]

Each row is a real `trtd build`. The graph that TensorRT was given is then run on a CPU, with every
16-bit result rounded. A graph that the gate refuses is built again with the gate off, to show what
it would have done. Exits 1 if a row is published and bad.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.accuracy.tasks import TASKS, ZOO
from trtd.compiler.graph.normalisation import load_model
from trtd.compiler.graph.session import Session
from trtd.compiler.verify.emulation import make_runnable

TRTD = Path(sys.executable).with_name("trtd")
CALIBRATED = 'calibration.data = "{samples}"'
SETTINGS = {
    "fp16": 'precision = "fp16"',
    "bf16": 'precision = "bf16"',
    "int8": f'precision = "int8"\n{CALIBRATED}',
    "fp8": f'precision = "fp8"\n{CALIBRATED}',
    "int8-weights": 'precision = "int8"\nweights_only = true',
    "int4": 'precision = "int4"',
    "int4-calibrated": f'precision = "int4"\n{CALIBRATED}',
}
COLUMNS = ("Model", "Precision", "Gate", "Cosine", "Agreement", "Size", "Seconds", "Task", "")


def build(folder, sidecar):
    (folder / "model.toml").write_text(sidecar)
    command = [TRTD, "--config", "trtd.toml", "build", "model.onnx", "--save-onnx", "saved/g.onnx"]
    done = subprocess.run([*command, "--json"], cwd=folder, capture_output=True)
    return json.loads(done.stdout)


def outputs(model, feeds):
    session = Session(model, [model.graph.outputs[n].name for n in (0, -1)])
    return [session.run(feed) for feed in feeds]


def link_model(model, folder):
    source = model.resolve()
    (folder / "saved").mkdir(parents=True)
    for file in (source, *source.parent.glob("*config.json")):
        (folder / file.name).symlink_to(file)
    roots = f"[watch]\nallowed_roots = {json.dumps([str(source.parent)])}"
    (folder / "trtd.toml").write_text(f'models_dir = "."\nengines_dir = "../engines"\n{roots}')


def rows(task, names, folder):
    link_model(source := (ZOO / task.export / "model.onnx").resolve(), folder)
    samples, feeds, original = task.write_samples(folder), task.feeds(), load_model(source)
    expected = outputs(original, feeds)
    for name in names:
        sidecar = f"{task.profile}\n[build]\n{SETTINGS[name].format(samples=samples)}\n"
        began, answer = time.monotonic(), build(folder, sidecar)
        seconds, error = time.monotonic() - began, answer["error"]
        if error and (answer := build(folder, f"{sidecar}verify.min_cosine = -1"))["error"]:
            yield (task.export, name, "not built", "", "", "", f"{seconds:.0f}", "", ""), error
            continue
        converted = load_model(folder / "saved/g.onnx")
        make_runnable(converted.graph, original.graph)
        score = task.score(feeds, expected, outputs(converted, feeds))
        (engine,) = answer["engines"]
        found, manifest = engine["accuracy"], engine["manifest"]
        size = sum(each["size"] for each in manifest["files"].values()) / source.stat().st_size
        gate = "passed after a search" if manifest["search_seconds"] else "passed"
        figures = f"{found['cosine']:.5f}", f"{found['agreement']:.4f}", f"{size:.2f}"
        verdict = f"{score:.3f}", "good" if task.is_good(score) else "bad"
        gate = "refused" if error else gate
        yield (task.export, name, gate, *figures, f"{seconds:.0f}", *verdict), error


def main(words):
    tasks = [task for task in TASKS if task.export in words] or TASKS
    names = [name for name in SETTINGS if name in words] or SETTINGS
    print(*(f"{task.export}: {task.measure}" for task in tasks), sep="\n", end="\n\n")
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    wrong = 0
    for task in tasks:
        with tempfile.TemporaryDirectory() as temporary:
            for cells, error in rows(task, names, Path(temporary, "models")):
                print("|", " | ".join(cells), "|", flush=True)
                if error:
                    print(f"{cells[0]} {cells[1]}: {error}", file=sys.stderr, flush=True)
                wrong += not error and cells[-1] == "bad"
    print(f"\n{wrong} published and bad")
    return wrong


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
