"""How long `trtd.client` takes to import, and to pick an engine by shape once warm.

Builds real engines in a temporary folder with the `onnxruntime` backend, so it needs no GPU:

    .venv/bin/python benchmarks/client.py
"""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from trtd.client import Client

PROFILES = 16
CALLS = 20_000
IMPORTS = 9
TIME_IMPORT = (
    "import time; t = time.perf_counter(); import trtd.client; print(time.perf_counter() - t)"
)
MODEL = """
<ir_version: 9, opset_import: ["": 17]>
pair (float[batch, 3, 8, 8] x, float[batch, 3, 8, 8] y) => (float[batch, 3, 8, 8] z) {
    z = Add(x, y)
}"""


def publish(root: Path) -> Path:
    (root / "models").mkdir()
    onnx.save(onnx.parser.parse_model(MODEL), root / "models/pair.onnx")
    lines = ['models_dir = "models"', 'engines_dir = "engines"']
    lines += ['targets.default.backend = "onnxruntime"']
    lines += [f"profiles.p{n}.batch = [1, {n}, {n}]" for n in range(1, PROFILES + 1)]
    (root / "trtd.toml").write_text("\n".join(lines))
    command = [sys.executable, "-m", "trtd", "run", "--once", "--config", root / "trtd.toml"]
    subprocess.run(command, check=True, capture_output=True)
    return root / "trtd.toml"


def microseconds(client: Client, batch: int) -> list[float]:
    shapes = dict.fromkeys("xy", (batch, 3, 8, 8))
    times = []
    for _ in range(2 * CALLS):
        began = time.perf_counter_ns()
        engine = client.engine("pair", shapes=shapes)
        times.append((time.perf_counter_ns() - began) / 1000)
    assert engine.profile == f"p{batch}"
    return times[CALLS:]


def main() -> None:
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    print(
        f"A model of two inputs with {PROFILES} profiles; {CALLS} calls after as many to warm up."
    )
    with tempfile.TemporaryDirectory() as root:
        client = Client(publish(Path(root)))
        for label, batch in (("first", 1), ("last", PROFILES)):
            cuts = statistics.quantiles(microseconds(client, batch), n=100)
            print(f"  the {label} profile tried: median {cuts[49]:.1f} us, p99 {cuts[98]:.1f} us")
    runs = (subprocess.check_output([sys.executable, "-c", TIME_IMPORT]) for _ in range(IMPORTS))
    median = 1000 * statistics.median(map(float, runs))
    print(f"Import: median {median:.0f} ms, in {IMPORTS} fresh interpreters.")


if __name__ == "__main__":
    main()
