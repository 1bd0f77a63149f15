"""A checksum file holds a model back until every file that it lists is whole."""

import subprocess

import pytest

from tests.harness.models import scale_model, split_weights
from tests.harness.site import sha256
from trtd.config.loader import Origin, load
from trtd.models.discovery import ModelFile
from trtd.models.reader import read_model
from trtd.models.results import Incomplete, SourceModel

GRAPH, WEIGHTS = split_weights(scale_model(2), "m.onnx_data")
G, W, OTHER = sha256(GRAPH), sha256(WEIGHTS), sha256(b"other")


def read(site):
    return read_model(load(Origin(str(site.config))), ModelFile("m", "m.onnx"), {}).outcome


@pytest.mark.parametrize("files", [["m.onnx", "m.onnx_data"], ["m.onnx_data"]])
def test_preallocated_weights_are_not_built_until_they_match(site, files):
    site.drop("m.onnx", GRAPH)
    data = site.drop("m.onnx_data", WEIGHTS)
    site.drop(f"{files[0]}.sha256", subprocess.check_output(["sha256sum", *files], cwd=site.models))
    data.write_bytes(bytes(len(WEIGHTS)))

    row = site.start().until("m", state=lambda s: s in ("waiting", "ready"), reason=is_read)
    assert row["reason"] == f'waiting for "m.onnx_data" to match "{files[0]}.sha256"'
    assert not site.link("m").exists()

    with data.open("r+b") as file:
        file.write(WEIGHTS)
    site.until("m", state="ready")
    assert site.manifest("m")["recipe"]["external"] == {"m.onnx_data": W}
    assert site.builds_started == 1


def is_read(reason):
    return reason != "reading the model"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{G}  m.onnx\n{W}  m.onnx_data\n",
        f"{W.upper()} *m.onnx_data\r\n{G.upper()} *m.onnx",
        f"# Made by the exporter\n\n{G}  ./m.onnx\n{W}  ./m.onnx_data \n",
        f"{G}  /home/ada/out/m.onnx\n{W}  /home/ada/out/m.onnx_data\n",
        f"{G}  renamed.onnx\n{W}  renamed.onnx_data\n",
        f"{OTHER}  m.onnx\n{G}  m.onnx\n{W}  m.onnx_data\n{OTHER}  m.onnx.sha256\n",
        f"SHA256 (m.onnx) = {G}\nSHA256 (m.onnx_data) = {W}\n",
        f"SHA2-256(m.onnx)= {G}\nSHA2-256(m.onnx_data)= {W}\n",
        f"Algorithm Hash Path\r\nSHA256  {G}  C:\\out\\m.onnx\r\nSHA256  {W}  C:\\out\\m.onnx_data",
        f"SHA256  {G}  C:\\Users\\ada\\Doc...\r\nSHA256  {W}  C:\\Users\\ada\\Doc...\r\n",
        f"\\{G}  a\\\\b/m.onnx\n\\{W}  a\\\\b/m.onnx_data\n",
        f"{G}\n{W}\n",
        f"{G}  m.onnx\0{W}  m.onnx_data\0",
    ],
    ids=lambda text: text.replace(G, "G").replace(W, "W")[:24],
)
def test_each_tools_format_tells_whole_weights_from_zeros(site, text, encoding):
    site.drop("m.onnx", GRAPH)
    site.drop("m.onnx.sha256", text.encode(encoding))
    site.drop("m.onnx_data", bytes(len(WEIGHTS)))
    assert ".onnx_data" in read(site).reason

    site.drop("m.onnx_data", WEIGHTS)
    assert isinstance(read(site), SourceModel)


def test_a_listed_file_that_the_graph_does_not_need_is_waited_for_too(site):
    site.drop("m.onnx", GRAPH)
    site.drop("m.onnx_data", WEIGHTS)
    site.drop("m.onnx.sha256", f"{G}  m.onnx\n{OTHER}  extra/vocab.txt\n")
    assert read(site) == Incomplete('waiting for "extra/vocab.txt", which "m.onnx.sha256" lists')

    site.drop("extra/vocab.txt", "oth")
    assert read(site) == Incomplete('waiting for "extra/vocab.txt" to match "m.onnx.sha256"')
    site.drop("extra/vocab.txt", "other")
    assert isinstance(read(site), SourceModel)


def test_a_checksum_file_counts_in_either_unicode_form(site):
    graph, weights = split_weights(scale_model(2), "caf\u00e9.data")
    site.drop("m.onnx", graph)
    site.drop("caf\u00e9.data", bytes(len(weights)))
    site.drop("cafe\u0301.data.sha256", W)
    assert "to match" in read(site).reason

    site.drop("caf\u00e9.data", weights)
    assert isinstance(read(site), SourceModel)


def test_a_listed_file_outside_the_models_folder_is_never_read(site):
    site.drop("m.onnx", GRAPH)
    site.drop("m.onnx_data", WEIGHTS)
    (site.root / "outside").write_text("other")
    site.drop("m.onnx.sha256", f"{G}  m.onnx\n{OTHER}  ../outside\n")

    assert read(site) == Incomplete('waiting for "../outside", which "m.onnx.sha256" lists')
