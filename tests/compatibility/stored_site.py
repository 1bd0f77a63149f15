"""A small used site, as one JSON file. Run this module once for each new stored format:

    .venv/bin/python -m tests.compatibility.stored_site tests/compatibility/formats/N.json

Never write an existing file again: it stands for what users have on disk. Engines are replaced by
a line of text, with their manifests to match, and the database is kept as SQL.
"""

import contextlib
import json
import os
import sqlite3
import sys
import tempfile
from pathlib import Path

from tests.harness.models import scale_model, shape_tensor_model, split_weights
from tests.harness.site import Site, sha256
from tests.standins.host import Host, compile_driver
from tests.standins.interpreter import Interpreter

PLACEHOLDER = b"This line stands in for an engine, which the repository does not hold.\n"
REMADE = ("lock", "alive", "report.json", "control.sock", "history.sqlite")


def prepare(folder):
    """A site with the host and the models of the stored one."""
    site, library = Site(folder / "site"), Interpreter(folder / "python", version="10.13.3.9")
    site.env |= Host(folder / "host", compile_driver(folder / "driver")).env
    site.configure(f'[targets.default]\npython = "{library.python}"', retire_after="36500d")
    graph, weights = split_weights(scale_model(2), "split.data")
    site.drop("vision/split.onnx", graph)
    site.drop("vision/split.data", weights)
    site.drop("vision/split.toml", '[build]\nworkspace = "1GiB"\n[profiles.small]\nbatch = 2')
    site.drop("pinned.onnx", scale_model(4))
    site.drop("refused.onnx", shape_tensor_model())
    site.drop("refused.toml", "[build]\nauto_shapes = false")  # It is in no key.
    return site, library


def use(site):
    site.drop("pinned.onnx", scale_model(3))
    site.drop("removed.onnx", scale_model(5))
    site.start().wait("pinned", "removed", "vision/*")
    site.drop("pinned.onnx", scale_model(4))
    (site.models / "removed.onnx").unlink()
    site.wait("pinned")
    site.until("refused", state="failed")
    site.trtd("rollback", "pinned")
    site.trtd("gc")
    site.stop()


def pack(site):
    for path in site.engines.glob(".store/entries/*/*/manifest.json"):
        manifest = json.loads(path.read_text())
        manifest["files"][manifest["main"]] = {
            "size": len(PLACEHOLDER),
            "sha256": sha256(PLACEHOLDER),
        }
        manifest["header"] = PLACEHOLDER[:40].hex()
        path.write_text(json.dumps(manifest))
        path.with_name(manifest["main"]).write_bytes(PLACEHOLDER)
    paths = sorted(path for folder in (site.engines, site.state) for path in folder.rglob("*"))
    kept = {
        str(path.relative_to(site.root)): path
        for path in paths
        if path.name not in REMADE and path.parent.name not in ("logs", "tuning")
    }
    with contextlib.closing(sqlite3.connect(site.state / "history.sqlite")) as db:
        db.execute("DELETE FROM source_files")  # Digests by inode mean nothing on another disk.
        sql = [
            *db.iterdump(),
            f"PRAGMA user_version = {db.execute('PRAGMA user_version').fetchone()[0]};",
        ]
    return {
        "links": {name: os.readlink(path) for name, path in kept.items() if path.is_symlink()},
        "files": {
            name: path.read_text().replace(str(site.root.parent), "/host")
            for name, path in kept.items()
            if path.is_file()
        },
        "history": sql,
    }


def unpack(stored, site):
    for name in (*stored["files"], *stored["links"], "state/history.sqlite"):
        (site.root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in stored["files"].items():
        (site.root / name).write_text(text)
    for name, target in stored["links"].items():
        (site.root / name).symlink_to(target)
    with contextlib.closing(sqlite3.connect(site.state / "history.sqlite")) as db:
        db.executescript("\n".join(stored["history"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open(sys.argv[1], "x") as file:
        site, _ = prepare(Path(folder))
        use(site)
        json.dump(pack(site), file, indent=1)
