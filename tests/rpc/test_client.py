"""How the clients cut images into requests and retry them, against a server that records what it gets."""

import asyncio
import sqlite3
from types import SimpleNamespace

import grpc
import pytest

from cnnreg import AsyncClient, Client
from cnnreg.client import requests
from cnnreg.errors import NotFoundError, OverloadedError
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.protos import classifier_pb2_grpc
from tests.serving import serving


class Echo(classifier_pb2_grpc.ClassifierServicer):
    """Answers each image with its own bytes as the model's name."""

    def __init__(self):
        self.sizes, self.failures = [], []

    def Classify(self, request, context):
        self.sizes.append(len(request.images))
        if self.failures:
            context.abort(self.failures.pop(0), "not now")
        return pb.ClassifyResponse(results=[pb.Result(model=image.decode()) for image in request.images])


@pytest.fixture
def echo():
    with serving(Echo(), threads=4) as echo:
        yield echo


def blocking(address, images, heard, **options):
    with Client(address, **options) as client:
        for record in client.stream("m", images):
            heard.append(int(record.model))


def asynchronous(address, images, heard, **options):
    async def listen():
        async with AsyncClient(address, **options) as client:
            async for record in client.stream("m", images):
                heard.append(int(record.model))

    asyncio.run(listen())


both = pytest.mark.parametrize("stream", [blocking, asynchronous])


@pytest.fixture
def film(echo, monkeypatch):
    """Streams frames that take the given seconds each, on a clock that nothing else moves.

    Gives the number of answers that had been heard when each frame was asked for.
    """
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(requests, "time", clock)

    def run(stream, intervals):
        heard, heard_before = [], []

        def camera():
            for number, interval in enumerate(intervals):
                heard_before.append(len(heard))
                clock.now += interval
                yield b"%d" % number

        stream(echo.address, camera(), heard)
        assert heard == list(range(len(intervals)))
        return heard_before

    return run


@both
def test_a_slow_sources_images_are_answered_before_the_next_is_asked_for(film, stream):
    assert film(stream, [0, 1, 1, 1]) == [0, 1, 2, 3]


@both
def test_a_quick_source_gets_full_requests_and_is_read_only_a_little_ahead(echo, film, stream):
    heard_before = film(stream, [0.001] * 321)
    assert echo.sizes == [1] + [32] * 10
    assert max(number - heard for number, heard in enumerate(heard_before)) <= 128


@both
def test_a_video_goes_in_requests_of_a_tenth_of_a_second(echo, film, stream):
    film(stream, [0.04] * 31)
    assert echo.sizes == [1] + [3] * 10


@both
def test_a_source_that_slows_down_has_all_its_answers(film, stream):
    assert film(stream, [0] * 70 + [1, 1])[-1] == 71


@both
def test_a_list_goes_in_full_requests_from_the_start(echo, stream):
    stream(echo.address, [b"%d" % number for number in range(70)], heard := [])
    assert (heard, sorted(echo.sizes)) == (list(range(70)), [6, 32, 32])


def test_a_source_that_is_bound_to_the_callers_thread_can_be_streamed(echo):
    cursor = sqlite3.connect(":memory:").execute("VALUES ('1'), ('2'), ('3')")
    blocking(echo.address, (text.encode() for (text,) in cursor), heard := [])
    assert heard == [1, 2, 3]


def test_one_image_is_classified_however_it_is_given(echo, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(b"7")
    forms = [b"7", [b"7"], (b"7",), bytearray(b"7"), path, [str(path)]]

    async def classify_each():
        async with AsyncClient(echo.address) as client:
            return [await client.classify("m", form) for form in forms]

    with Client(echo.address) as client:
        answers = [client.classify("m", form) for form in forms]
    assert answers == asyncio.run(classify_each())
    assert [(record.source, record.model) for (record,) in answers] == [("#0", "7")] * 4 + [
        (str(path), "7")
    ] * 2


@both
def test_only_a_full_or_restarting_server_is_tried_again_and_only_with_patience(echo, stream):
    codes = grpc.StatusCode
    echo.failures = [codes.RESOURCE_EXHAUSTED, codes.UNAVAILABLE, codes.CANCELLED]
    stream(echo.address, b"1", heard := [])
    assert (heard, len(echo.sizes)) == ([1], 4)

    echo.failures = [codes.NOT_FOUND, codes.RESOURCE_EXHAUSTED]
    with pytest.raises(NotFoundError):
        stream(echo.address, b"1", [])
    with pytest.raises(OverloadedError):
        stream(echo.address, b"1", [], patience=0)
