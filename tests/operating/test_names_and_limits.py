"""Names in either Unicode normal form, and sidecars that are costly to parse."""

import tomllib
import unicodedata

import pytest

from tests.harness.models import scale_model, split_weights
from trtd.base.errors import ConfigError
from trtd.client import Client
from trtd.config.syntax import MOST_KEYS, MOST_PARTS, parse_toml

DOTS = ".".join("a" * 100)


@pytest.mark.parametrize(("on_disk", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_model_and_its_files_are_found_in_either_normal_form(site, on_disk, typed):
    written, name = (unicodedata.normalize(form, "café") for form in (on_disk, typed))
    graph, weights = split_weights(scale_model(), f"{name}.data")
    override = f'[[overrides]]\nmatch = "{name}"\nbuild.tf32 = false'
    site.configure(override, ignore=[f"{name}-old*"])
    site.drop(f"{written}.onnx", graph)
    site.drop(f"{written}.data", weights)
    site.drop(f"{written}-old.onnx", "junk")
    site.drop(f"{name}.toml", "[profiles.two]\nbatch = 2")
    site.once()

    engine = site.engine(f"{written}@two")
    assert site.manifest(f"{written}@two")["recipe"]["settings"]["tf32"] is False
    assert site.trtd("path", f"{name}@two", "--shape", "x=2x64").stdout == f"{engine}\n"
    for selector in (f"{name}@two", f"*{name[1:]}"):
        assert site.trtd("path", selector).stdout == f"{engine}\n"
    assert Client(site.config).engine(name).path == engine.resolve()
    (site.engines / ".store/report.json").unlink()
    assert Client(site.config).engine(name).path == engine.resolve()


@pytest.mark.fresh
def test_a_sidecar_of_one_long_dotted_key_is_refused_at_once(site):
    site.drop("a.onnx", scale_model())
    site.drop("a.toml", ".".join("a" * 12_000) + " = 1")

    assert "more than 32 dotted parts" in site.start().until("a", state="failed")["error"]
    with open(f"/proc/{site.process.pid}/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak < 150 << 10


@pytest.mark.parametrize(
    "text",
    [
        f"[{DOTS}]",
        f"[[{DOTS.replace('.', ' . ')}]]",
        f"x = {{ {DOTS} = 1 }}",
        ".".join(['"a"', "'b'"] * MOST_PARTS) + " = 1",
        f'x = """\n"""" # "\n{DOTS} = 1',
        "".join(f"[t{n}]\n" for n in range(MOST_KEYS + 1)),
    ],
    ids=["table", "array of tables", "inline", "quoted", "after a string", "many tables"],
)
def test_a_key_is_limited_wherever_it_stands(text):
    with pytest.raises(ConfigError, match="has more than"):
        parse_toml(text.encode(), "a.toml")


@pytest.mark.parametrize(
    "text",
    [
        f'"{DOTS}" = "\\"{DOTS}" # {DOTS}',
        f"x = '''\n'{DOTS}'''\ny = \"\"\"\n\"{DOTS}\"\"\"",
        f"x = [{', '.join(['1.5'] * 100)}]",
        ".".join("a" * MOST_PARTS) + " = 1",
    ],
    ids=["quoted", "long strings", "numbers", "at the limit"],
)
def test_other_dots_do_not_count(text):
    assert parse_toml(text.encode(), "a.toml") == tomllib.loads(text)
