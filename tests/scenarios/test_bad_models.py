import textwrap

from tests.harness import downloads
from tests.harness.models import scale_model, sequence_model, unsupported_model
from tests.operating.steps import stopped
from tests.repair.graphs import graph

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9\n"
WHOLE = scale_model().SerializeToString()
WITHOUT_OPSET = WHOLE[: WHOLE.rindex(b"B\x04")]

# The model, its sidecar, the cause, the cure.
BAD = {
    "empty": (b"", None, "the file is empty", "Copy or export the model again"),
    "cut": (WHOLE[:-100], None, "cut short", "Copy or export it again"),
    "cut_between_fields": (WITHOUT_OPSET, None, "no opset import", "Copy or export it again"),
    "lfs": (LFS_POINTER, None, "Git LFS pointer", "git lfs pull"),
    "operator": (unsupported_model(), None, 'operator "Det", in node "determinant"', "plugins"),
    "axis": (sequence_model(), "batch = 2", 'axis "sequence" of input "x" is dynamic', "dims = {"),
    "order": (WHOLE, "batch = [8, 4, 1]", "min above max", "min <= opt <= max"),
    "rank": (WHOLE, 'inputs.x = "1x2x64"', "has rank 2", "Give it 2 numbers"),
    "spelling": (WHOLE, 'inputs.X1 = "1x64"', 'no input "X1"', 'Its inputs: "x"'),
    "sidecar": (WHOLE, "bacth = 4", 'unknown key "profiles.default.bacth"', 'mean "batch"'),
}


def test_each_bad_model_fails_alone_with_cause_and_cure_and_keeps_its_last_engine(site):
    site.configure(rescan="100ms")
    for name in (*BAD, "good"):
        site.drop(f"{name}.onnx", scale_model(7))
    site.start().wait()
    last_good = site.entry("good")

    with stopped(site.process):  # Or it may try a new sidecar on the old model.
        for name, (model, sidecar, _, _) in BAD.items():
            if sidecar:
                site.drop(f"{name}.toml", f"[profiles.default]\n{sidecar}")
            site.drop(f"{name}.onnx", model)
    for name, (_, _, cause, cure) in BAD.items():
        row = site.until(name, state="failed")
        assert row["error"].startswith(name), row
        assert cause in row["error"]
        assert cure in row["error"]
        assert (row["serving"], row["loadable"], site.entry(name)) == ("stale", True, last_good)
    site.wait("good")
    site.wait(expect=1)
    site.wait("--usable")
    site.trtd("path", "operator", expect=1)
    site.trtd("path", "operator", "--usable")

    # Only the unsupported operator took a builder to find.
    site.trtd("audit", expect=1)
    assert (site.builds_started, len(site.events("failed"))) == (2, len(BAD))
    site.restart().until("operator", state="failed")
    assert site.builds_started == 0
    assert site.trtd("explain", "operator").stdout.partition("HISTORY")[2].count("  failed: ") == 1


def test_a_model_quantised_for_onnx_runtime_is_refused_and_then_repaired(site):
    source = site.drop("minilm.onnx", downloads.minilm("model_quantized"))
    site.drop("minilm.toml", downloads.MINILM_SIDECAR)

    assert site.once() == 1
    assert "Non-zero zero point" in site.trtd("logs", "minilm").stdout
    assert any("not exact" in note for note in site.row("minilm")["notes"])
    assert site.engine("minilm").stat().st_size < 1.3 * source.stat().st_size


def test_the_sidecar_in_the_message_cures_an_uncovered_axis_within_the_models_limits(site):
    site.configure("[build]\nauto_shapes = false")
    site.drop("bert/config.json", '{"max_position_embeddings": 77}')
    site.drop("bert/onnx/model.onnx", sequence_model())
    site.once(expect=1)
    first, suggestion = site.row("bert/onnx/model")["error"].split("\n", 1)

    assert first.endswith("Put in bert/onnx/model.toml:")
    site.drop("bert/onnx/model.toml", textwrap.dedent(suggestion))
    site.once()
    assert site.manifest("bert/onnx/model")["recipe"]["shapes"]["x"]["max"] == [8, 77, 64]


def test_an_error_about_a_profile_begins_with_the_file_to_edit(site):
    wrong = "inputs.x = { min = [1, 9], opt = [1, 9], max = [1, 9] }\n"
    override = f'[[overrides]]\nmatch = "c"\n[overrides.profiles.own]\n{wrong}'
    site.configure(f"[profiles.all]\n{wrong}{override}")
    for name in "abcde":
        site.drop(f"{name}.onnx", scale_model())
    site.drop("a.toml", f"[profiles.small]\n{wrong}")
    site.drop("d.toml", "[profiles.typo]\ndims.btach = [1, 2, 3]")
    site.drop("e.toml", '[build]\nkeep_fp32 = ["Conv"]')
    ends = "(float[1,T] x) => (float[1,T] y)"
    site.drop("f.onnx", graph(ends + "{ k = Shape<start=1>(x)  y, i = TopK(x,k) }").model)
    site.drop("f.toml", "[profiles.long]\ndims.T = [1, 8, 50000]")  # Only the builder objects.
    site.once(expect=1)

    beginnings = {
        "a": 'a.toml: profiles.small: axis 1 of input "x" is fixed at 64',
        "b": f"{site.config}: profiles.all, for b: axis 1",
        "c": f"{site.config}: overrides.profiles.own, for c: axis 1",
        "d": 'd.toml: profiles.typo: the model has no dynamic axis "btach"',
        "e": "e.toml: keep_fp32: ",
        "f": "f.toml: profiles.long: TensorRT cannot run it at every shape",
    }
    errors = {row["model"]: row["error"] for row in site.stored_report()["engines"]}
    assert {name: errors[name][: len(text)] for name, text in beginnings.items()} == beginnings


def test_one_bad_profile_leaves_the_models_others_alone(site):
    site.drop("a.onnx", scale_model())
    site.drop("a.toml", "[profiles.good]\nbatch = 2\n[profiles.bad]\nbatch = [4, 2, 1]")
    site.once(expect=1)

    assert [site.row(f"a@{name}")["state"] for name in ("good", "bad")] == ["ready", "failed"]


def test_a_new_model_with_a_broken_sidecar_has_a_row_and_no_engine(site):
    site.drop("a.onnx", scale_model())
    site.drop("a.toml", "[build]\nworkspace = 4GiB\n")

    assert site.once(expect=1) == 0
    row = site.row("a")
    assert (row["profile"], row["state"], row["path"]) == (None, "failed", None)
    assert "line 2" in row["error"]
    assert "line 2" in site.trtd("path", "a@default", expect=1).stderr
