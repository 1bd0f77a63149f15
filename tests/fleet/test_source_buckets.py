"""A source in a bucket, on a real S3 server."""

import obstore

from tests.fleet.servers import with_dummy_credentials
from tests.harness.models import scale_model, split_weights
from trtd.config.sources import Source
from trtd.models.copies import Copy
from trtd.sources.child import poll
from trtd.sources.messages import Request


def downloads(site):
    return [event["file"] for event in site.events("downloading")]


def test_an_object_that_changes_during_a_download_is_not_mixed_in(seaweed, tmp_path, monkeypatch):
    for name, value in with_dummy_credentials({}).items():
        monkeypatch.setenv(name, value)
    store = seaweed.ready().store("racing")
    old, new = (scale_model(factor).SerializeToString() for factor in (2, 3))
    for name in ("a.onnx", "b.onnx"):
        obstore.put(store, name, old)
    uploads = {"a.onnx": ["b.onnx"], "b.onnx": ["a.onnx"]}

    def upload_the_other(working):
        for name in uploads.pop(working.file, ()):
            obstore.put(store, name, new)

    source = Source("racing", "s3://engines/racing", endpoint=seaweed.endpoint)
    assert poll(Request(source, str(tmp_path)), upload_the_other).problem is None
    assert [path.read_bytes() for path in Copy(tmp_path).files.iterdir()] == [new, new]


def test_a_change_rebuilds_what_is_unchanged_stays_and_an_outage_loses_nothing(fleet, seaweed):
    store = seaweed.ready().store("models")
    graph, weights = split_weights(scale_model(2), "weights")
    objects = {"vision/a.onnx": graph, "vision/weights": weights}
    for name, content in objects.items():
        obstore.put(store, name, content)
    table = (
        f'[[sources]]\nname = "s3"\nurl = "s3://engines/models"\nendpoint = "{seaweed.endpoint}"'
    )
    host = fleet.host(f'{table}\ninterval = "1s"', retire_after="0s", graph_wait="0.1s").start()
    first = host.until("s3/vision/a", state="ready")["key"]
    revision = host.status()["sources"][0]["revision"]

    obstore.put(store, "vision/weights", split_weights(scale_model(3), "weights")[1])
    host.until("s3/vision/a", state="ready", key=lambda key: key != first)
    host.trtd("audit")  # It polls.
    assert downloads(host) == ["vision/a.onnx", "vision/weights", "vision/weights"]
    assert host.status()["sources"][0]["revision"] != revision

    entry = host.entry("s3/vision/a")
    obstore.delete(store, list(objects))
    host.eventually(lambda: "lists no .onnx" in str(host.status()["problems"]))
    seaweed.stop()
    assert host.stop() == 0
    assert host.once(expect=1) == 0
    (row,), (problem,) = (host.stored_report()[part] for part in ("engines", "problems"))
    assert (row["state"], row["serving"], host.entry("s3/vision/a")) == ("ready", "current", entry)
    assert 'The source "s3" (s3://engines/models): its bucket cannot be read' in problem
