"""A framework's own files get the command that exports them."""

import json
import zipfile

import pytest

from trtd.config.sources import Source
from trtd.sources.origin import SourceError
from trtd.sources.selection import Choice

WEIGHTS = (9).to_bytes(8, "little") + b'{"w": {}}'


def test_each_command_says_how_to_export_a_checkpoint(site):
    site.drop("my bert/config.json", json.dumps({"architectures": ["BertForMaskedLM"]}))
    weights = site.drop("my bert/model.safetensors", WEIGHTS)
    optimum = f"optimum-cli export onnx --model '{weights.parent}' --task fill-mask "
    with zipfile.ZipFile(site.root / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"cultralytics.nn.tasks\nDetectionModel")
    (site.root / "own.pth").write_bytes(b"\x80\x02")

    for arguments, code, cure in [
        (("build", weights), 2, optimum),
        (("inspect", weights.parent), 2, optimum),
        (("run", "--once"), 1, optimum),
        (("build", "best.pt"), 2, "yolo export model=best.pt format=onnx"),
        (("build", "own.pth"), 2, 'torch.onnx.export(model.eval(), (example,), "own.onnx")'),
    ]:
        assert cure in site.trtd(*arguments, expect=code).stderr
    renamed = site.drop("renamed.onnx", WEIGHTS)
    assert "this is a checkpoint" in site.trtd("inspect", renamed, expect=1).stderr


@pytest.mark.parametrize(
    ("names", "cure"),
    [
        (["config.json", "model.safetensors"], "optimum-cli export onnx --model acme/bert onnx/"),
        (["yolo11n.pt"], "yolo export model="),
        (["README.md"], "Check that its url"),
    ],
)
def test_a_repository_with_no_onnx_file_says_how_to_export_it(names, cure):
    with pytest.raises(SourceError, match=cure):
        Choice(Source("bert", "hf://acme/bert@main"), names)
