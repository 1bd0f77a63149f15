"""A site whose models are links to the exports, driven through the command."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.zoo.inputs import ACCEPTS, VALUES

TRTD = Path(sys.executable).with_name("trtd")


class Site:
    def __init__(self, root, exports, command=TRTD):
        self.root, self.models, self.command = root, root / "models", command
        for path in exports.glob("[!.]*/*"):
            link = self.models / path.relative_to(exports)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        roots = json.dumps([str(exports)])
        (root / "trtd.toml").write_text(
            f'models_dir = "models"\nengines_dir = "engines"\n[watch]\nallowed_roots = {roots}\n'
        )

    def trtd(self, *arguments):
        return subprocess.run(
            [self.command, *arguments], cwd=self.root, capture_output=True, text=True
        )

    def rows(self, model):
        rows = json.loads(self.trtd("status", model, "--json").stdout)["engines"]
        return [row for row in rows if not row["retiring"]]

    def accepts(self, model):
        shapes = (word for shape in ACCEPTS[model].split() for word in ("--shape", shape))
        value = ("--value", VALUES[model]) if model in VALUES else ()
        return self.trtd("path", model, *shapes, *value).returncode == 0
