"""The ONNX Runtime export carries TensorRT-RTX's runtime cache. Only the stand-in can fill one."""

import os

from tests.exports.consumers import read_wrapper
from tests.exports.test_file_exports import table
from tests.harness.models import scale_model
from tests.standins.host import Host, compile_driver
from tests.standins.interpreter import RTX, Interpreter
from trtd.client import Client


def cache_beside(wrapper):
    return wrapper.with_name(read_wrapper(wrapper)[0]["partition_name"].decode())


def test_the_provider_finds_the_cache_and_may_rewrite_it(site, tmp_path):
    site.env |= Host(tmp_path / "host", compile_driver(tmp_path)).env
    target = Interpreter(tmp_path / "env", RTX).target()
    site.configure(target + table("onnxruntime"), rescan="0.3s", retire_after="0s")
    for name in ("a", "twin"):
        site.drop(f"{name}.onnx", scale_model(2, (1, 4)))
    site.start().wait("--exported")
    folder, stored = site.root / "onnxruntime", Client(engines_dir=site.engines).engine("a")
    copy, original = cache_beside(folder / "a_ctx.onnx"), stored.runtime_cache
    assert copy.read_bytes() == original.read_bytes() != b""

    out = site.root / "out/a_ctx.onnx"
    site.trtd("build", "models/a.onnx", "--format=onnxruntime", "-o", out, "--config", site.config)
    assert cache_beside(out).read_bytes() == original.read_bytes()

    copy.write_bytes(b"the provider's")
    (site.models / "twin.onnx").unlink()
    site.eventually(lambda: site.events("withdrew an export"))
    assert (copy.read_bytes(), site.status()["problems"]) == (b"the provider's", [])

    (newer := site.root / "newer").write_bytes(b"after a new driver")
    newer.replace(original)
    site.eventually(lambda: copy.read_bytes() == b"after a new driver")
    site.configure(target + table("onnxruntime", 'exclude = ["a"]'))
    site.trtd("reload")
    site.eventually(lambda: not os.listdir(folder))
