"""Large and slow requests, overload, cancellation and draining."""

import asyncio
import gzip
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest

from cnnreg.errors import OverloadedError
from cnnreg.service.http import bodies
from cnnreg.service.http.errors import StalledError
from tests.http.support import CLASSIFY, PHOTO, SLOW, answer, begin, connect, form
from tests.serving import Server, eventually


def send_slow_call(server, images):
    request = httpx.Request("POST", server.url + CLASSIFY, params=SLOW, files=form(*[PHOTO] * images))
    headers = f"Content-Type: {request.headers['content-type']}\r\n"
    connection = begin(server, len(body := request.read()), request.url.raw_path.decode(), headers)
    connection.sendall(body)
    return connection


def test_too_large_a_body_is_refused_before_it_is_sent_or_inflated(http, server):
    with begin(server, 200 * 2**20) as connection:
        status, failure = answer(connection)
    assert (status, "128 MiB" in failure["error"]) == (413, True)
    body = gzip.compress(bytes(140 * 2**20), 1)
    assert http.post(CLASSIFY, content=body, headers={"content-encoding": "gzip"}).status_code == 413


def test_endless_headers_are_refused(server):
    with connect(server) as connection, pytest.raises(ConnectionError):  # noqa: PT012
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nLong: ")
        for _ in range(100):
            connection.sendall(b"a" * 2**20)


def test_pipelined_requests_are_answered_in_order(server):
    def request(top, last=""):
        head = f"POST {CLASSIFY}?top={top} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(PHOTO)}\r\n"
        return f"{head}{last}\r\n".encode() + PHOTO

    with connect(server) as connection:
        connection.sendall(request(3) + request(1) + request(2, "Connection: close\r\n"))
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 200")[1:]
    assert [each.count(b'"label"') for each in answers] == [3, 1, 2]


def test_stalled_uploads_stay_within_the_memory_limit_and_keep_nobody_out(http, server):
    (frontend,), part = server.children("frontend"), bytes(100 * 2**20)
    before, refused = (
        frontend.memory_info().rss,
        server.metric("cnnreg_calls_total", status="RESOURCE_EXHAUSTED"),
    )
    with ExitStack() as stack:
        connections = [stack.enter_context(begin(server, len(part) + 1)) for _ in range(7)]
        for connection in connections:
            with suppress(ConnectionError):
                connection.sendall(part)
        assert http.post(CLASSIFY, content=PHOTO).status_code == 200
        assert frontend.memory_info().rss - before < 600 * 2**20
        eventually(lambda: server.metric("cnnreg_calls_total", status="RESOURCE_EXHAUSTED") == refused + 4)


def test_a_body_that_stalls_or_finds_no_room_is_refused(monkeypatch):
    async def receive_once(queued):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b"a", "more_body": True})
        await bodies.BodyReader(SimpleNamespace(bytes=queued)).read({}, messages.get)

    monkeypatch.setattr(bodies, "STALL_SECONDS", 0.01)
    with pytest.raises(StalledError):
        asyncio.run(receive_once(0))
    with pytest.raises(OverloadedError):
        asyncio.run(receive_once(bodies.MAX_HELD_BYTES))


def test_overload_asks_for_a_retry_and_abandoned_calls_are_cancelled(http, server):
    def ended():
        statuses = ("CANCELLED", "RESOURCE_EXHAUSTED")
        return sum(server.metric("cnnreg_calls_total", method="Classify", status=each) for each in statuses)

    assert http.post(CLASSIFY, params=SLOW, content=PHOTO).status_code == 200
    before = ended()
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(send_slow_call(server, 300))
        eventually(lambda: ended() > before)
        response = http.post(CLASSIFY, params=SLOW | {"timeout": 30}, files=form(*[PHOTO] * 300))
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    eventually(lambda: ended() == before + 21)
    late = http.post(CLASSIFY, params=SLOW | {"timeout": 0.1}, files=form(*[PHOTO] * 300))
    assert (late.status_code, late.json()["kind"]) == (504, "DeadlineError")
    assert "Traceback" not in server.log


def test_a_stopping_server_finishes_its_calls_and_fails_none(models):
    def call_until_refused():
        statuses = []
        with httpx.Client(verify=False, timeout=120) as client, suppress(httpx.ConnectError):
            while True:
                statuses.append(client.post(server.url + CLASSIFY, content=PHOTO).status_code)
        return set(statuses)

    options = ["--http", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    with ThreadPoolExecutor() as pool, Server(models, *options) as server:
        caller = pool.submit(call_until_refused)
        with connect(server), begin(server, len(PHOTO)) as uploading:  # an idle one must not hold it up
            eventually(lambda: server.metric("cnnreg_images_total") > 3)
            server.process.terminate()
            assert caller.result() == {200}
            time.sleep(0.5)
            uploading.sendall(PHOTO)
            assert answer(uploading)[1]["results"][0]["top"]
            assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_connection_that_never_finishes_its_headers_is_closed(server):
    with connect(server) as connection, suppress(ConnectionResetError):
        connection.sendall(b"GET / HT")
        assert connection.recv(1) == b""
