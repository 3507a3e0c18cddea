"""Answers that Amazon's S3 or a bad network can give, and SeaweedFS can't be made to."""

import hashlib
import random
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cnnreg.errors import AccessError, UnavailableError
from cnnreg.registry.manifest import Blob
from cnnreg.registry.s3 import S3Store
from cnnreg.storage.bucket import Bucket, _client

CONTENT = random.Random(0).randbytes(17 * 2**20)  # more than one block
BLOB = Blob(hashlib.sha256(CONTENT).hexdigest(), len(CONTENT))
ONE_OBJECT = (
    "<ListBucketResult><IsTruncated>false</IsTruncated>"
    "<Contents><Key>folder/a.png</Key><Size>1</Size><ETag>1</ETag></Contents></ListBucketResult>"
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.answer(self)

    do_HEAD = do_POST = do_GET

    def reply(self, body, status=200, cut_at=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write((body.encode() if isinstance(body, str) else body)[:cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """On loopback. A test sets its `answer(request)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for variable, value in {
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "XDG_CACHE_HOME": str(tmp_path),
        }.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr("cnnreg.storage.store.RETRY_PAUSES", (0.01,) * 10)
        _client.cache_clear()
        yield server
        _client.cache_clear()
        server.shutdown()


def cutting_after(length):
    def answer(request):
        first, _, last = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        part = CONTENT[int(first) : int(last) + 1 if last else None]
        request.reply(part, 206 if "Range" in request.headers else 200, cut_at=length)

    return answer


def refusing(status, code):
    return lambda request: request.reply(f"<Error><Code>{code}</Code><Message>No</Message></Error>", status)


def test_a_cut_download_of_a_large_file_is_resumed(server):
    server.answer = cutting_after(10 * 2**20)
    assert S3Store("s3://bucket/id").fetch(BLOB).read_bytes() == CONTENT


def test_a_download_that_is_always_cut_is_an_outage(server):
    server.answer = cutting_after(1000)
    with pytest.raises(UnavailableError, match="s3://bucket/id"):
        S3Store("s3://bucket/id").fetch(BLOB)


def test_a_missing_bucket_is_not_a_missing_file(server):
    store, server.answer = S3Store("s3://bucket/id"), refusing(404, "NoSuchBucket")
    for attempt in (lambda: store.fetch(BLOB), lambda: store.measure(BLOB), store.entries):
        with pytest.raises(UnavailableError, match="there is no bucket"):
            attempt()
    server.answer = refusing(404, "NoSuchKey")
    assert store.fetch(BLOB) is None


def test_the_registry_reports_refused_keys_as_an_outage_and_not_as_a_callers_fault(server):
    server.answer = refusing(403, "InvalidAccessKeyId")
    store = S3Store("s3://bucket/id")
    for attempt in (partial(store.fetch, BLOB), partial(store.holds, BLOB), store.entries):
        with pytest.raises(UnavailableError, match="check your AWS credentials"):
            attempt()


def test_keys_may_come_from_a_profile_in_a_credentials_file(server, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = filed\naws_secret_access_key = secret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    server.answer = lambda request: request.reply(request.headers["Authorization"])
    assert b"Credential=filed/" in Bucket().read("s3://bucket/echo")


def test_a_listing_may_start_with_an_empty_page(server):
    empty = (
        "<ListBucketResult><IsTruncated>true</IsTruncated>"
        "<NextContinuationToken>next</NextContinuationToken></ListBucketResult>"
    )
    server.answer = lambda request: request.reply(ONE_OBJECT if "token=next" in request.path else empty)
    assert Bucket().is_folder("s3://bucket/folder")
    assert [name for name, _ in Bucket().walk("s3://bucket/folder")] == ["a.png"]


@pytest.mark.parametrize(("code", "error"), [("AccessDenied", AccessError), ("SlowDown", UnavailableError)])
def test_objects_that_were_not_deleted_are_reported(server, code, error):
    result = f"<DeleteResult><Error><Key>folder/a.png</Key><Code>{code}</Code></Error></DeleteResult>"
    server.answer = lambda request: request.reply(result if request.command == "POST" else ONE_OBJECT)
    with pytest.raises(error, match=r"folder/a\.png"):
        Bucket().remove_folder("s3://bucket/folder")


def test_a_refused_read_names_the_permission_that_a_missing_object_needs(server):
    server.answer = refusing(403, "AccessDenied")
    for attempt in (partial(Bucket().read_within, longest=1), Bucket().stat):
        with pytest.raises(AccessError, match="s3:ListBucket"):
            attempt("s3://bucket/gone.png")
