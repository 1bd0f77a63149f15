import codecs
import datetime
import re
from pathlib import Path

import pytest

from trtd.base.errors import ConfigError
from trtd.config import units
from trtd.config.decoder import decode
from trtd.config.loader import Origin, load
from trtd.config.schema import Sidecar
from trtd.config.syntax import parse_toml

ROOT = Path(__file__).parents[2]
CLEAN = """\
[build]
precision = "fp16"
workspace = "4GiB"
[profiles.default]
inputs.x = "1x3x224x224"
"""


def sidecar(content):
    content = content.encode() if isinstance(content, str) else content
    return decode(parse_toml(content, "a.toml"), Sidecar, "a.toml", Path("/models"))


def config(tmp_path, text):
    (tmp_path / "trtd.toml").write_text(text)
    return load(Origin(str(tmp_path / "trtd.toml")))


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.replace("fp16", "FP16"),
        CLEAN.replace("4GiB", "4 GB"),
        CLEAN.replace("4GiB", "4096M"),
        CLEAN.replace('"4GiB"', str(4 << 30)),
        CLEAN.replace("1x3x224x224", "1X3X224X224"),
        CLEAN.replace("1x3x224x224", "1,3,224,224"),
        CLEAN.replace('"1x3x224x224"', "[1, 3, 224, 224]"),
    ],
)
def test_other_spellings_mean_the_same(variant):
    assert sidecar(variant) == sidecar(CLEAN)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[build]\nprecison = "fp16"', 'unknown key "build.precison". Did you mean "precision"?'),
        ('precision = "fp16"', 'unknown key "precision". It belongs under [build].'),
        ("[build]\nbatch = 1", "It belongs under [profiles.NAME]."),
        ("[build]\ntf32 = true\ntf32 = false", 'Remove that, or the line that sets "tf32"'),
        ('[build]\nprecision = "half"', 'build.precision: "half" is not one of "fp32", "fp16"'),
        ("[build]\nworkspace = 4096", 'build.workspace: 4096 has no unit. Write "4096MiB"'),
        ("[build]\nprecision = fp16", "double quotes"),
        ("[build]\nprecision = \u201cfp16\u201d", "U+201C"),
        ("[build]\noptimization_level = 9", "build.optimization_level: Expected `int` <= 5"),
        ('[build]\ntf32 = "false"', "build.tf32: it must be true or false, without quotes"),
        ('[build]\nverify.min_cosine = "0,9"', "it must be a number, without quotes"),
        ('[build]\nkeep_fp32 = "Softmax"', "build.keep_fp32: it must be a list"),
        ("[build]\nverify.max_drift = 5", "build.verify.max_drift"),
        ('[profiles.p]\ninputs.x = "x:1x3,y:1x4"', "trtexec's form"),
        ("[profiles.p]\nbatch = [1, 8]", "profiles.p.batch: [1, 8] is neither one number nor"),
        ("[profiles.p]\nbatch = 1.5", "whole numbers"),
        ('[profiles.p]\ndims.sequence = "1:8:16"', "whole numbers"),
        ('[profiles.p]\ninputs.x = { min = "1x3", max = "2x3" }', '"opt" is missing'),
        ('[profiles.p]\ninputs.past.0.key = "1x3"', "Quote a name that has dots"),
        ("[profiles.auto-1]", "keeps for itself"),
        ('[profiles."a/b"]', "not a valid name"),
        ("".join(f"[profiles.p{n}]\n" for n in range(257)), "more than 256 profiles"),
        ("a = " + "[" * 5000, "nested too deeply"),
        (b"# caf\xe9", "not UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_file_and_cure(text, words):
    with pytest.raises(ConfigError, match=r"^a\.toml: ") as caught:
        sidecar(text)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", 'the key "models_dir" is required'),
        ('models_dir = "m"\nengines_dir = "m/engines"', "trtd never writes there"),
        ('models_dir = "/m"\nremote.url = "file:///m/cache"', "trtd never writes there"),
        ('models_dir = "m"\n[watch]\nrescan = "0s"', "watch.rescan: it must be longer than zero"),
        ('models_dir = "m"\n[watch]\nsettle = "9999999d"', 'The most is "100000d"'),
        ('models_dir = "m"\n[watch]\nstate_dir = "s"', "It belongs at the top"),
        ('models_dir = "m"\n[targets.a]\nprecision = "fp16"', "under [targets.a.build]"),
        ('models_dir = "m"\naudit.schedule = "0 1-sun * * *"', "not a crontab hour"),
        ('models_dir = "m"\n[targets.a]\nexpect_version = 10.10', "as text"),
        ('models_dir = "m"\n[[overrides]]\nmatch = "a"\ntargets = ["defualt"]', 'mean "default"'),
        ('models_dir = "m"\n[[overrides]]\nmatch = ""', "overrides[0].match: write one model's"),
        ('models_dir = "m"\n[[overrides]]\nmatch = "a"\nname = "../b"', "not a model name"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused(tmp_path, text, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        config(tmp_path, text)


def test_paths_start_at_the_files_folder_and_state_sits_beside_engines(tmp_path):
    found = config(tmp_path, 'models_dir = "m"\nengines_dir = "v/e"\ntargets.a.python = "env/py"')

    assert (found.models_dir, found.state_dir) == (tmp_path / "m", tmp_path / "v/state")
    assert found.targets["a"].python == str(tmp_path / "env/py")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_folders_are_found_past_a_fault_in_the_rest(tmp_path, encoding):
    (tmp_path / "trtd.toml").write_text('models_dir = "m"\n"engines_dir" = "e"\n[bro', encoding)
    found = load(Origin(str(tmp_path / "trtd.toml")), folders_only=True)

    assert (found.models_dir, found.engines_dir) == (tmp_path / "m", tmp_path / "e")


def test_one_target_can_be_chosen_although_the_file_names_others_elsewhere(tmp_path):
    found = config(
        tmp_path,
        """
        models_dir = "m"
        targets = { a = {}, b = {} }
        overrides = [{ match = "*", targets = ["b"] }]
        exports = [{ kind = "triton", repository = "r", target = "b" }]
        """,
    )

    assert list(found.with_one_target("a").with_one_target(None).targets) == ["a"]
    with pytest.raises(ConfigError, match='"a", "b" with --target'):
        found.with_one_target(None)


@pytest.mark.parametrize(
    ("text", "seconds"), [("500ms", 0.5), ("1h30m", 5400), ("2 s", 2), (3, 3), ("1D", 86400)]
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("span", "open_at"),
    [("01:00-05:00", [1, 4]), ("22:00-02:00", [0, 1, 23]), ("05:00-24:00", [5, 23])],
)
def test_a_window_may_cross_midnight(span, open_at):
    window = units.parse_window(span)
    assert [hour for hour in (0, 1, 4, 5, 23) if window.is_open(datetime.time(hour))] == open_at


def test_the_example_works_as_it_is_and_with_every_line_uncommented(tmp_path):
    text = (ROOT / "config.example.toml").read_text()
    everything = re.sub(r"(?m)^# (\[|[\w.]+ = )", r"\1", text)

    assert config(tmp_path, text) == config(tmp_path, 'models_dir = "/srv/models"')
    assert config(tmp_path, everything).overrides
