"""Exports when their own files, or trtd's folders, go missing."""

import os
import shutil

from tests.exports.consumers import yolo_model
from tests.exports.test_file_exports import table


def test_exports_that_outlive_the_store_pass_the_guards_of_retirement(site):
    def exported():
        return sorted(path.stem for path in (site.root / "ultralytics").glob("*.engine"))

    site.configure(table("ultralytics"), retire_after="0s")
    for name in ("a", "b", "c"):
        site.drop(f"{name}.onnx", yolo_model())
    site.once()
    for folder in (site.models, site.engines):
        shutil.rmtree(folder)
        folder.mkdir()

    site.once(expect=1)
    assert exported() == ["a", "b", "c"]
    site.start().until("b", reason=lambda text: "models_dir is empty, so it is kept" in str(text))

    site.configure(table("ultralytics"), retire_after="1h")
    site.trtd("reload")
    site.drop("a.onnx", yolo_model())
    site.until("b", reason=lambda text: "retires after 1h" in str(text))
    site.wait("--exported")
    assert exported() == ["a", "b", "c"]

    site.stop()
    site.trtd("gc", "--retire")
    assert exported() == ["a"]
    assert [row["model"] for row in site.status()["engines"]] == ["a"]


def test_waiting_looks_at_the_exported_files_and_has_them_written_again(site, repository):
    site.configure(table("ultralytics") + repository.table(), rescan="1h")
    site.drop("a.onnx", yolo_model())
    site.start().wait("--exported")
    engine = site.root / "ultralytics/a.engine"

    for folder in (engine.parent, repository.path.parent):
        shutil.rmtree(folder)
    site.wait("--exported")
    assert (engine.exists(), repository.versions("a")) == (True, [2])

    site.stop()
    command = ["wait", "--exported", "--engines", site.engines, "--timeout", "0s"]
    os.truncate(repository.path / "a/2/model.plan", 1)
    assert "model.plan is gone or damaged" in site.trtd(*command, expect=1).stderr
    shutil.rmtree(engine.parent)
    assert "a.engine is gone or damaged" in site.trtd(*command, expect=1).stderr
