"""Conversion, the accuracy gate and the ONNX Runtime backend, through the command."""

import io

import numpy as np
import onnx
import onnxruntime as ort

from tests.harness import downloads
from tests.harness.models import scale_model
from tests.precision import graphs

# The gate runs the model dozens of times at opt, so that is kept short.
SENTENCES = "[profiles.default]\nbatch = [1, 1, 8]\ndims = { sequence_length = [1, 16, 256] }\n"


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def dense_samples(seed):
    (tensor,) = graphs.dense_model().graph.input
    width = tensor.type.tensor_type.shape.dim[1].dim_value
    return npz(**{tensor.name: np.random.default_rng(seed).normal(size=(32, width))})


def figure(site, slot):
    return float(site.trtd("explain", slot).stdout.partition("cosine ")[2].split()[0])


def test_each_setting_rebuilds_alone_and_explain_names_it(site):
    int8 = 'workspace = "1GiB"\nprecision = "int8"\ncalibration = { data = "samples.npz", method = '
    site.drop("samples.npz", dense_samples(1))
    site.drop("a.onnx", graphs.dense_model())
    site.start().wait()

    for file, content, named in [
        ("a.toml", '[build]\nworkspace = "1GiB"', "workspace none -> 1 GiB"),
        ("a.toml", '[build]\nworkspace = "1GiB"\nprecision = "fp16"', "precision fp32 -> fp16"),
        ("a.toml", f'[build]\n{int8}"minmax" }}', "precision fp16 -> int8"),
        ("a.toml", f'[build]\n{int8}"entropy" }}', "calibration_method minmax -> entropy"),
        ("samples.npz", dense_samples(2), "calibration_data "),
    ]:
        before = site.builds_started
        site.trtd("pause")
        site.drop(file, content)
        site.until("a", state="queued")
        assert f"* {named.split()[0]} " in site.trtd("explain", "a").stdout
        site.trtd("resume")
        site.wait()
        assert site.builds_started == before + 1
        assert named in site.trtd("explain", "a").stdout.partition("HISTORY\n")[2].splitlines()[0]


def test_minilm_at_fp16_is_small_and_faithful(site):
    for name, build in (("full", ""), ("half", '[build]\nprecision = "FP16"')):
        site.drop(f"{name}.onnx", downloads.minilm())
        site.drop(f"{name}.toml", SENTENCES + build)
    site.once()

    assert site.engine("half").stat().st_size < 0.6 * site.engine("full").stat().st_size
    (graph,) = site.engines.glob(".store/entries/*/*/model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert graph.stat().st_size < 0.52 * downloads.minilm().stat().st_size
    assert figure(site, "half") > 0.999
    assert site.manifest("half")["outputs"] == site.manifest("full")["outputs"]
    assert any("seeded" in note for note in site.row("half")["notes"])


def test_a_real_convolutional_model_at_int8_is_under_45_percent(site, tmp_path):
    model = graphs.trained_convnet(tmp_path / "resnet18.onnx")
    site.drop("images.npz", npz(**graphs.image_samples(8)))
    site.drop("small.toml", '[build]\nprecision = "int8"\ncalibration.data = "images.npz"')
    for name in ("full", "small"):
        site.drop(f"{name}.onnx", model)
    site.once()

    assert site.engine("small").stat().st_size < 0.45 * site.engine("full").stat().st_size
    assert figure(site, "small") > 0.99


def test_an_overflow_is_cured_unasked_with_a_note(site):
    site.drop("a.onnx", graphs.overflowing_model())
    site.drop("a.toml", '[build]\nprecision = "fp16"')
    assert site.once() == 1

    note = 'kept in fp32, since fp16 overflows at node "product"'
    assert note in " ".join(site.row("a")["notes"])
    assert {"product", "mean", "root"} <= set(site.manifest("a")["kept_fp32"])
    assert "KEPT IN FP32" in site.trtd("explain", "a").stdout
    site.drop("a.toml", '[build]\nprecision = "fp16"\nverify.min_cosine = 0.995')
    assert site.once() == 0


def test_samples_that_overflow_a_published_engine_get_another(site):
    text = "g (float[batch, 2, 32] hidden) => (float[batch, 2, 32] y) { y = MatMul(hidden, w) }"
    site.drop("a.onnx", graphs.text_model(text, w=graphs.normal(32, 32)))
    site.drop("a.toml", '[build]\nprecision = "fp16"')
    site.start().wait()
    first = site.entry("a")

    np.savez(site.models / "large.npz", hidden=1e6 * graphs.normal(2, 2, 32))
    site.drop("a.toml", '[build]\nprecision = "fp16"\nverify.data = "large.npz"')
    site.eventually(lambda: site.entry("a") != first)
    site.restart().wait()
    assert (site.manifest("a")["kept_fp32"], site.builds_started) == (["y"], 0)


def test_changing_the_gate_checks_again_and_builds_nothing(site):
    sidecar = '[build]\nprecision = "int8"\ncalibration.data = "samples.npz"\n'
    site.drop("samples.npz", dense_samples(1))
    site.drop("other.npz", dense_samples(2))
    site.drop("a.toml", sidecar + "verify.min_cosine = 0.9999999")
    site.drop("a.onnx", graphs.dense_model())
    site.start()
    assert "0.9999999" in site.until("a", state="failed", serving="none")["error"]

    site.drop("a.toml", sidecar + 'verify = { data = "other.npz", min_cosine = 0.9 }')
    site.wait()
    site.drop("a.toml", sidecar + 'verify = { data = "other.npz", min_cosine = 0.9999999 }')
    site.until("a", state="failed", serving="stale")
    assert site.builds_started == 1
    assert site.trtd("logs", "a").stdout.count("check accuracy") == 3


def test_a_graph_is_converted_once_for_all_profiles_and_targets(site):
    site.configure("""
        [targets.default]
        [targets.cpu]
        backend = "onnxruntime"
        [build]
        precision = "fp16"
        [profiles.one]
        batch = 1
        [profiles.many]
        batch = [1, 4, 16]
    """)
    site.drop("a.onnx", graphs.dense_model())

    assert site.once() == 4
    assert site.trtd("logs", "a").stdout.count("convert to fp16") == 1


def test_a_graph_that_is_already_in_the_precision_is_built_as_it_is(site):
    models = {
        "fp16": graphs.text_model(
            "half (float16[n, 8] x) => (float16[n, 8] y) { y = MatMul(x, w) }",
            w=graphs.normal(8, 8).astype(np.float16),
        ),
        "int8": graphs.text_model(
            """quantised (float[n, 8] x) => (float[n, 8] y) {
                q = QuantizeLinear(x, scale, zero)
                y = DequantizeLinear(q, scale, zero)
            }""",
            scale=np.array(0.1, np.float32),
            zero=np.array(0, np.int8),
        ),
    }
    for precision, model in models.items():
        site.drop(f"{precision}.toml", f'[build]\nprecision = "{precision}"')
        for name in (precision, f"{precision}-plain"):
            site.drop(f"{name}.onnx", model)

    assert site.once() == 2
    for precision in models:
        assert site.entry(precision) == site.entry(f"{precision}-plain")
        assert any("already" in note for note in site.row(precision)["notes"])


def test_settings_are_honoured_refused_by_name_or_noted(site):
    cases = {
        "no_data": ('precision = "int8"', "failed", "calibration = { data"),
        "no_match": ('precision = "fp16"\nkeep_fp32 = ["Sofmax"]', "failed", '"Sofmax" matches no'),
        "no_source": ('tactic_sources = ["+cudnn"]', "failed", 'has no "cudnn"'),
        "classic_only": ("version_compatible = true", "failed", '"version_compatible"'),
        "plugin": ('plugins = ["evil.so"]', "failed", "cannot name plugins"),
        "outside": ('verify.data = "../trtd.toml"', "failed", "outside the allowed folders"),
        "pickled": ('precision = "int8"\ncalibration.data = "p.npz"', "failed", "calibration data"),
        "ignored": ('tune = "fastest"', "ready", "optimization_level has no effect"),
        "pointless": ('keep_fp32 = ["Mul"]', "ready", "keep_fp32 has no effect"),
    }
    site.drop("p.npz", npz(x=np.array([{"a": 1}], dtype=object)))
    for name, (setting, _, _) in cases.items():
        site.drop(f"{name}.onnx", graphs.dense_model() if name == "pickled" else scale_model())
        site.drop(f"{name}.toml", f"[build]\n{setting}")
    site.once(expect=1)

    rows = {row["model"]: row for row in site.status()["engines"]}
    for name, (_, state, words) in cases.items():
        assert rows[name]["state"] == state, rows[name]
        assert words in (rows[name]["error"] or " ".join(rows[name]["notes"]))
    assert "optimization_level has no effect" in site.manifest("ignored")["notes"][0]
    assert "optimization_level has no effect" in site.trtd("explain", "ignored").stdout


def test_minilm_from_onnx_runtime_gives_the_originals_outputs_without_its_source(site):
    site.configure('[targets.default]\nbackend = "onnxruntime"')
    source = site.drop("minilm.onnx", downloads.minilm())
    site.drop("minilm.toml", SENTENCES)
    site.once()
    source.unlink()

    manifest = site.manifest("minilm")
    assert [manifest[k] for k in ("kind", "main", "verified")] == ["onnx", "model.onnx", "outputs"]
    assert manifest["recipe"]["library"] == ort.__version__
    assert manifest["recipe"]["host"]["instruction_sets"]
    ids = np.random.default_rng(0).integers(1000, 2000, (2, 19))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (saved,) = ort.InferenceSession(site.engine("minilm"), options).run(None, inputs)
    (original,) = ort.InferenceSession(downloads.minilm()).run(None, inputs)
    np.testing.assert_allclose(saved, original, atol=1e-5)
