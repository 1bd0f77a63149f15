"""Models dropped with no profile, through the real command and the real builder."""

import json
import textwrap

import numpy as np

from tests.harness import downloads
from tests.partition.graphs import piper
from tests.shapes import graphs


def longest(site, slot):
    return site.manifest(slot)["inputs"][0]["range"]["max"]


def cure_in(error):
    return textwrap.dedent(error.partition("\n")[2])


def test_minilm_takes_512_tokens_with_no_other_file_and_each_command_says_why(site):
    path = site.drop("minilm.onnx", downloads.minilm())
    site.once()

    site.trtd("path", "minilm", "--shape", "input_ids=4x512")
    site.trtd("path", "minilm", "--shape", "input_ids=4x513", expect=1)
    reason = "sequence_length = [1, 128, 512]: the position table has 512 rows"
    sidecar = site.trtd("inspect", path).stdout
    assert "1..512" in site.trtd("status").stdout
    for text in (
        site.trtd("status", "--verbose").stdout,
        site.trtd("explain", "minilm").stdout,
        sidecar,
    ):
        assert reason in " ".join(text.split())
    site.drop("minilm.toml", sidecar)
    assert site.once() == 0


def test_a_voice_gets_its_ranges_from_real_runs(site):
    text = site.trtd("inspect", piper()).stdout
    assert ("phonemes = [1, 128, 512]" in text, "not proved" in text) == (True, False)


def test_the_choice_changes_with_the_files_that_it_was_read_from_and_with_nothing_else(site):
    site.configure('[build]\non_interface_change = "publish"')
    site.drop("repo/onnx/model.onnx", graphs.tableless_encoder())
    site.drop("repo/config.json", json.dumps({"n_positions": 300}))
    site.start().until("repo/onnx/model", state="ready")
    assert longest(site, "repo/onnx/model") == [1024, 300]

    site.drop("repo/config.json", json.dumps({"n_positions": "200"}))
    site.eventually(lambda: longest(site, "repo/onnx/model") == [1024, 200])
    site.drop("repo/config.json", '{"n_positions": 200,')
    site.eventually(lambda: longest(site, "repo/onnx/model") == [1024, 8192])
    notes = site.until("repo/onnx/model", state="ready")["notes"]
    assert any(note.startswith("config.json was not used") for note in notes)


def test_a_stored_choice_outlives_the_rules_that_made_it_until_it_is_rebuilt(site):
    site.configure('[build]\non_interface_change = "publish"')
    site.drop("a.onnx", graphs.tableless_encoder())
    site.once()
    (record,) = (site.engines / ".store/records").glob("shapes.*")
    earlier = json.loads(record.read_text().replace("8192", "384"))
    del earlier["rules"]
    record.write_text(json.dumps(earlier))

    site.start().eventually(lambda: longest(site, "a") == [1024, 384])
    site.trtd("rebuild", "a")
    site.eventually(lambda: longest(site, "a") == [1024, 8192])


def test_an_engine_from_before_choices_were_stored_keeps_its_batch_until_the_model_changes(site):
    def model(weight):
        return graphs.graph("(float[n, 4] x) => (float[n, 4] y)", "y = MatMul(x, w)", w=weight)

    site.drop("a.onnx", model((4, 4)))
    site.drop("a.toml", "[profiles.default]\nbatch = [1, 1, 8]")  # The key that it then had.
    site.once()
    (site.models / "a.toml").unlink()
    assert (site.once(), longest(site, "a")) == (0, [8, 4])

    site.drop("a.onnx", model(np.eye(4, dtype=np.float32)))
    assert (site.once(), longest(site, "a")) == (1, [16_384, 4])


def test_samples_named_in_a_sidecar_are_evidence(site):
    np.savez(site.models / "samples.npz", ids=np.ones((2, 700), np.int64))
    site.drop("a.onnx", graphs.tableless_encoder())
    site.drop("a.toml", '[build]\nverify.data = "samples.npz"')
    site.once()
    assert site.manifest("a")["inputs"][0]["range"]["opt"] == [1, 700]


def test_auto_shapes_false_chooses_nothing_and_true_fills_what_is_left_out(site):
    sidecars = {
        "off": "[build]\nauto_shapes = false",
        "gap": "[profiles.default]\nbatch = 2",
        "filled": "[build]\nauto_shapes = true\n[profiles.default]\nbatch = 2",
        "false": "[profiles.default]\nbatch = 2\ndims.sequence = [1, 8, 65]",
    }
    for name, text in sidecars.items():
        site.drop(f"{name}.onnx", graphs.encoder(64))
        site.drop(f"{name}.toml", text)
    site.once(expect=1)

    errors = {row["model"]: row["error"] for row in site.status()["engines"]}
    assert (errors.pop("filled"), longest(site, "filled")) == (None, [2, 64])
    assert ["no profile covers it" in errors[name] for name in ("off", "gap")] == [True, True]
    assert ("may be at most 64" in errors["false"], site.link("false").exists()) == (True, False)
    for name, error in errors.items():
        site.drop(f"{name}.toml", cure_in(error))
    site.once()
    assert [longest(site, name) for name in errors] == [[2, 64], [2, 64], [8, 64]]


def test_axes_called_question_mark_or_minus_one_may_differ(site):
    for name, label in (("asked", "?"), ("negative", "-1")):
        model = graphs.renamed(graphs.encoder(64), batch=label, sequence=label)
        site.drop(f"{name}.onnx", model)
    site.drop("one.onnx", graphs.renamed(graphs.encoder(64), batch="?"))
    site.drop("sides.onnx", graphs.renamed(graphs.convolution(), height="?", width="?"))
    site.once()
    assert [longest(site, name) for name in ("asked", "negative")] == [[1024, 64], [1024, 64]]
    passes = [site.manifest(name)["recipe"]["passes"] for name in ("one", "sides")]
    assert passes == [[], [["axis_names", 1]]]


def test_a_fixed_value_that_the_model_cannot_take_is_named(site):
    wrong = {
        "use_cache = true": 'Did you mean "use_cache_branch"?',
        "use_cache_branch = 2": "cannot hold 2",
        "use_cache_branch = [true, false]": "is given 2 values",
        "x = 1": "Only an input whose shape is fixed",
    }
    for number, text in enumerate(wrong):
        site.drop(f"{number}.onnx", graphs.two_branches())
        site.drop(f"{number}.toml", f"[build]\nfixed = {{ {text} }}")
    assert site.once(expect=1) == 0
    for row, cause in zip(site.status()["engines"], wrong.values(), strict=True):
        assert cause in row["error"]


def test_a_cure_works_when_pasted_in_an_override_and_keeps_written_ranges(site):
    site.drop("long.onnx", graphs.encoder(64))
    site.drop("merged.onnx", graphs.two_branches())
    written = {"long": "batch = 2, dims.sequence = [1, 8, 65]", "merged": "batch = [1, 2, 3]"}
    override = '[[overrides]]\nmatch = "{}"\n{}\n'.format
    site.configure("".join(override(n, f"profiles.p = {{ {t} }}") for n, t in written.items()))
    site.once(expect=1)
    cures = {"long": cure_in(site.row("long")["error"]), "merged": "profiles.p.batch = [1, 2, 3]"}
    site.configure("".join(override(*each) for each in cures.items()))
    site.once()

    slots = ("long@p", *(f"merged@p+use_cache_branch={each}" for each in ("false", "true")))
    assert [longest(site, slot) for slot in slots] == [[2, 64], [3, 4], [3, 4]]
    assert len(site.status()["engines"]) == len(slots)


def test_each_fixed_branch_is_checked_for_overflow(site):
    """Optimum's branches use the same names, and not for tensors of the same type."""
    body = """y = If(use_cache_branch) <
        then_branch = a () => (float[batch, 4] o) { h = Tanh(x) t = MatMul(h, w) o = Sqrt(t) },
        else_branch = b () => (float[batch, 4] o) {
            h = Less(x, x) z = Tanh(x) k = Where(h, z, z) t = MatMul(k, w) o = Tanh(t) }>"""
    signature = "(float[batch, 4] x, bool[1] use_cache_branch) => (float[batch, 4] y)"
    site.drop("a.onnx", graphs.graph(signature, body, w=np.full((4, 4), 6e4, np.float32)))
    profiles = (f"[profiles.{v}]\nfixed.use_cache_branch = {v}\n" for v in ("true", "false"))
    site.drop("a.toml", '[build]\nprecision = "fp16"\n' + "".join(profiles))
    site.once()

    for slot in ("a@true", "a@false"):
        notes = " ".join(site.row(slot)["notes"])
        assert ("kept in fp32, since fp16 overflows" in notes, "not checked" in notes) == (
            True,
            False,
        )
