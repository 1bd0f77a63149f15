"""What S3 answers and SeaweedFS does not, from a stand-in on loopback."""

import http.server
import stat
import threading

import pytest

from tests.fleet.servers import with_dummy_credentials

LISTING = (
    "<ListBucketResult><Contents><Key>{}</Key><Size>1</Size><ETag>1</ETag>"
    "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"
)


@pytest.fixture
def fetch_from(fetch, monkeypatch):
    for name, value in with_dummy_credentials({}).items():
        monkeypatch.setenv(name, value)

    def fetch_from(status, listing):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = listing.encode() if "list-type" in self.path else b"x"
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Last-Modified", self.date_time_string())
                self.send_header("ETag", "1")
                self.end_headers()
                self.wfile.write(body)

        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                return fetch("s3://b/m", endpoint=f"http://127.0.0.1:{server.server_port}")
            finally:
                server.shutdown()

    return fetch_from


@pytest.mark.parametrize(
    ("status", "body", "named"),
    [
        (301, "<Error><Code>PermanentRedirect</Code></Error>", "AWS_REGION"),
        (400, "<Error><Code>AuthorizationHeaderMalformed</Code></Error>", "AWS_REGION"),
        (200, LISTING.format("m/logs//run.txt"), '"m/logs//run.txt"'),
        (200, LISTING.format("m/../run.txt"), '"m/../run.txt"'),
    ],
    ids=["redirected", "signed-for-another", "empty-part", "dots"],
)
def test_a_bucket_that_cannot_be_listed_names_what_to_change(fetch_from, status, body, named):
    assert named in fetch_from(status, body).problem


@pytest.mark.parametrize(("is_public", "mode"), [("false", 0o640), ("true", 0o644)])
def test_only_a_public_buckets_files_are_for_all(fetch_from, copy, monkeypatch, is_public, mode):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", is_public)
    assert fetch_from(200, LISTING.format("m/a.onnx")).problem is None
    assert stat.S_IMODE((copy.files / "a.onnx").stat().st_mode) == mode
