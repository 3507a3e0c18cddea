"""A server that is short of memory, descriptors or a temporary folder."""

import asyncio
import os
import resource
import shutil
import socket
import time
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cnnreg import Client
from cnnreg.addresses import Address
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.rpc import receiving
from tests.serving import Server
from tests.support import encode, picture

PHOTO = encode(picture())
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


@pytest.mark.parametrize("method", ["Classify", "ClassifyStream"])
def test_many_large_requests_at_once_stay_near_the_memory_limit(models, method):
    request = pb.ClassifyRequest(model="tiny", images=[PHOTO + bytes(60_000_000)]).SerializeToString()
    with Server(models, "tiny", "--hang-timeout", 600) as server, ExitStack() as stack:
        (frontend,) = server.children("frontend")
        before = peak = frontend.memory_info().rss
        channels = [
            stack.enter_context(grpc.insecure_channel(server.address, OWN_CONNECTION)) for _ in range(24)
        ]
        frontend.suspend()  # so that they arrive together
        path = f"/cnnreg.v1.Classifier/{method}"
        calls = [channel.stream_unary(path).future(iter([request])) for channel in channels]
        frontend.resume()
        while not all(call.done() for call in calls):
            peak = max(peak, frontend.memory_info().rss)
            time.sleep(0.005)
        # The aim is 1 GiB, but a starved process refuses late. With no refusals, this takes over 4 GiB.
        assert peak - before < 1.5 * 2**30
        # On a slow machine, a handshake times out, or a connection grows old and closes under its upload.
        retried = {grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE}
        assert {call.code() for call in calls} - retried == {grpc.StatusCode.OK}
        assert server.children("frontend") == [frontend]
        assert "traceback" not in server.log.lower()


def test_a_full_front_end_takes_one_large_request_in_a_turn_of_its_loop_however_long(monkeypatch):
    async def takes():
        receiver = receiving.Receiver(None, Gateway(1))
        first = receiver._takes_large_request()
        time.sleep(1.05)
        second = receiver._takes_large_request()
        await asyncio.sleep(1.1)
        return first, second, receiver._takes_large_request()

    monkeypatch.setattr(receiving, "MAX_BYTES", -(2**40))
    assert asyncio.run(takes()) == (True, False, True)


def test_a_long_temporary_folder_that_a_cleaner_removes_does_no_harm(models, tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    options = {"env": os.environ | {"TMPDIR": str(folder)}}
    with Server(models, "--metrics", "127.0.0.1:0", **options) as server, Client(server.address) as client:
        for count, role in enumerate(["worker", "frontend"], 1):
            client.classify("tiny", PHOTO)
            shutil.rmtree(folder, ignore_errors=True)
            assert server.metric("cnnreg_images_total") == count
            server.children(role)[0].kill()
        client.classify("tiny", PHOTO)
        assert server.metric("cnnreg_images_total") == 3


def test_a_full_temporary_folder_cannot_matter_as_nothing_is_kept_there(models, tmp_path):
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}}
    with Server(models, "--metrics", "127.0.0.1:0", **options) as server, Client(server.address) as client:
        client.classify("tiny", PHOTO)
        assert server.metric("cnnreg_call_seconds_bucket", le="+Inf") == 1
        assert not list(tmp_path.iterdir())
        mapped = [each.path for child in server.children() for each in child.memory_maps()]
        assert not [path for path in mapped if path.startswith(str(tmp_path))]


@pytest.mark.parametrize("greeting", [b"", HTTP2_PREFACE], ids=["silent", "http2"])
def test_idle_connections_make_way_for_a_health_check(models, greeting):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with Server(models, preexec_fn=few_files) as server, ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(socket.create_connection(Address.parse(server.address))).sendall(greeting)
        health = health_pb2_grpc.HealthStub(stack.enter_context(grpc.insecure_channel(server.address)))
        assert health.Check(health_pb2.HealthCheckRequest(), timeout=30).status
