"""Steps that several of these tests share."""

import contextlib
import glob
import signal
import subprocess

from tests.harness import site as harness
from tests.harness.models import scale_model
from tests.harness.site import sha256


def serves(site, slot, model):
    with contextlib.suppress(FileNotFoundError):
        return site.manifest(slot)["recipe"]["model"] == sha256(model)
    return False


def publish(site, *models, name="a"):
    """One after another, through a running daemon. A number stands for a small model."""
    for model in models:
        model = scale_model(model) if isinstance(model, int) else model
        site.drop(f"{name}.onnx", model)
        site.eventually(lambda model=model: serves(site, name, model))
        site.until(name, state="ready")


def stored(site):
    """`Path.glob` would raise on a folder that is evicted meanwhile."""
    found = glob.glob(".store/entries/*/*/manifest.json", root_dir=site.engines)
    return {(site.engines / name).parent for name in found}


def spawn(site, *arguments, prefix=(), **streams):
    options = {"cwd": site.root, "env": site.env, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*prefix, harness.TRTD, *arguments], **options | streams)


@contextlib.contextmanager
def ended(process):
    """Kills it at the end of the block, if it is still there."""
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def on_small_disk(site, namespace, folder, size="16m"):
    inside = namespace(f"mkdir {folder}; mount -t tmpfs -o size={size} tmpfs {folder}")
    site.engines, site.state = inside.see(site.engines), inside.see(site.state)
    return inside
