"""Commands that are given the name of a source's model."""

import json
import textwrap

from tests.harness.models import sequence_model


def test_inspect_and_build_fetch_a_model_by_its_name_and_its_error_has_a_cure(site, hub):
    hub.push({"onnx/model.onnx": sequence_model()})
    site.configure(f"[build]\nauto_shapes = false\n{hub.table()}")
    plan = json.loads(site.trtd("run", "--once", "--dry-run", "--json").stdout)
    assert [source["name"] for source in plan["fetch"]] == ["acme"]

    assert "[batch, sequence, 64]" in site.trtd("inspect", "acme/onnx/model").stdout
    assert 'mean "acme/onnx/model"?' in site.trtd("build", "acme/model", expect=2).stderr
    fault, cure = site.trtd("build", "acme/onnx/model", expect=1).stderr.split("\n", 1)
    assert fault.endswith(f"Put in {site.config}:")
    site.config.write_text(site.config.read_text() + textwrap.dedent(cure))
    assert site.trtd("build", "acme/onnx/model").stdout == "model.engine\n"
    assert site.once() == 0
