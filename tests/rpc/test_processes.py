"""Overload, cancellation, crashes and shutdown."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from cnnreg import Client, Registry
from cnnreg.addresses import Address
from cnnreg.errors import OverloadedError
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.protos.classifier_pb2_grpc import ClassifierStub
from cnnreg.service.requests import admission
from tests.serving import Server, eventually
from tests.support import cnnreg, encode, picture, register_tiny

PHOTO = encode(picture())
QUICK = pb.ClassifyRequest(model="tiny", images=[PHOTO])


def slow(images):
    return pb.ClassifyRequest(model="tiny", images=[PHOTO] * images, tta="dense", scales=[1000, 1024])


def begun(server, stub, request, **options):
    before = server.metric("cnnreg_views_total")
    call = stub.Classify.future(request, **options)
    eventually(lambda: server.metric("cnnreg_views_total") > before + 2)
    return call


def health(channel):
    return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(Address.parse(server.address)) != 0


@pytest.fixture
def server(models, tmp_path_factory):
    """A server for one test, with its own temporary folder."""
    folder = tmp_path_factory.mktemp("t")
    with Server(models, "--metrics", "127.0.0.1:0", env=os.environ | {"TMPDIR": str(folder)}) as server:
        server.folder = folder
        yield server


def test_a_large_call_neither_starves_others_nor_costs_anything_once_abandoned(server, stub):
    def settle(abandoned):
        eventually(lambda: server.metric("cnnreg_calls_total", status="CANCELLED") == abandoned)
        stub.Classify(QUICK)  # it reaches the worker after the cancellation

    call = begun(server, stub, slow(1000))
    assert stub.Classify(QUICK).results[0].top
    assert not call.done()
    call.cancel()
    settle(1)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        stub.Classify(slow(1000), timeout=2)
    settle(2)
    # Turns are fair, so an abandoned call that still ran would do as many views as this one.
    before = server.metric("cnnreg_views_total")
    stub.Classify(slow(10))
    assert server.metric("cnnreg_views_total") - before < 40 + 10


@pytest.mark.parametrize("flood", ["views", "pixels"])
def test_overload_is_refused_at_once_and_passes(server, stub, flood):
    giant = encode(Image.new("1", (12000, 12000)))
    request = slow(500) if flood == "views" else pb.ClassifyRequest(model="tiny", images=[giant] * 64)
    calls = [stub.Classify.future(request) for _ in range(20)]
    refused = eventually(lambda: [call for call in calls if call.done()])
    assert {call.code() for call in refused} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    for call in calls:
        call.cancel()
    with Client(server.address) as client:
        assert client.classify("tiny", PHOTO)[0].top


def test_admission_refuses_a_call_that_would_miss_its_deadline(monkeypatch):
    clock = iter([0.0, 1.0])
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    gate = admission.Admission(views=1600, pixels=1600)
    gate.admit(50, 1, None)
    gate.finished(10)  # a tenth of a second a view
    gate.admit(1, 1, seconds_left=1)
    with pytest.raises(OverloadedError, match="deadline"):
        gate.admit(10, 1, seconds_left=1)


def test_the_first_answer_of_a_burst_does_not_set_the_pace_alone(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(admission, "time", clock)
    gate = admission.Admission(views=1600, pixels=1600)
    for _ in range(64):
        gate.admit(1, 1, None)
    clock.monotonic = lambda: 0.4
    gate.finished(1)
    gate.admit(1, 1, None)
    clock.monotonic = lambda: 4.0
    gate.finished(1)
    with pytest.raises(OverloadedError, match="too many calls"):
        gate.admit(1, 1, None)


def test_the_pace_follows_a_slowdown_within_seconds_however_few_the_replies(monkeypatch):
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: now))
    gate, now = admission.Admission(views=1600, pixels=1600), 0.0
    gate.admit(1, 1, None)
    for seconds in [0.5] * 100 + [1.0] * 8:
        now += seconds
        gate.finished(8)
    assert gate.pace == pytest.approx(1 / 8, rel=0.1)


def test_a_small_image_is_admitted_where_a_giant_one_is_not():
    gate = admission.Admission(views=1600, pixels=1600)
    for _ in range(16):
        gate.admit(1, 99, None)
    with pytest.raises(OverloadedError, match="pixels"):
        gate.admit(1, 99, None)
    assert gate.admit(1, 1, None) == (1, 1)


@pytest.mark.parametrize("role", ["worker", "frontend"])
def test_a_killed_process_fails_its_calls_and_is_replaced(server, stub, role):
    with Client(server.address) as client:
        expected = client.classify("tiny", PHOTO)
        call = begun(server, stub, slow(1000))
        server.children(role)[0].kill()
        assert call.code() == grpc.StatusCode.UNAVAILABLE
        assert client.classify("tiny", PHOTO) == expected
    assert server.metric("cnnreg_restarts_total") == 1


def test_health_is_off_while_there_is_no_worker(server, channel):
    states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
    assert next(states).status == health_pb2.HealthCheckResponse.SERVING
    server.children("worker")[0].kill()
    assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert next(states).status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_turns_health_off_drains_and_leaves_nothing(server, channel, stub, stop):
    children, (worker,) = server.children(), server.children("worker")
    states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=120)
    assert next(states).status == health_pb2.HealthCheckResponse.SERVING
    worker.suspend()  # so that the call is still under way, however slow or quick the machine
    call = stub.Classify.future(slow(2))
    assert health(channel) == health_pb2.HealthCheckResponse.SERVING  # it follows the call on one connection
    for process in (*children, server.process) if stop == signal.SIGTERM else [server.process]:
        process.send_signal(stop)  # SIGTERM as systemd sends it
    assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
    eventually(lambda: refuses_connections(server))
    worker.resume()
    assert [result.views for result in call.result().results] == [4] * 2
    assert server.process.wait(60) == 0
    assert not any(child.is_running() for child in children)
    assert not list(server.folder.glob("cnnreg-*"))


def test_children_do_not_outlive_a_killed_supervisor(server):
    children = server.children()
    server.process.kill()
    assert eventually(lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children))


@pytest.mark.slow
def test_the_client_waits_out_a_restart(server, models):
    with Client(server.address) as client, ThreadPoolExecutor() as thread:
        expected = client.classify("tiny", PHOTO)
        server.stop()
        again = thread.submit(client.classify, "tiny", PHOTO)
        with Server(models, listen=server.address):
            assert again.result() == expected


def test_several_front_ends_share_a_port_but_a_second_server_cannot(models):
    with Server(models, "--frontends", 2, "--log-level", "debug") as server:
        for _ in range(30):
            with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                ClassifierStub(channel).Classify(QUICK)
        assert len({line["pid"] for line in server.events("call")}) == 2
        second = cnnreg("serve", "--listen", server.address, "--frontends", 2, expect=1, timeout=60)
        assert "already in use" in second.stderr


def test_a_second_worker_carries_on_while_the_first_is_down(models):
    with Server(models, device="cpu,cpu") as server, Client(server.address, patience=0) as client:
        first, _ = server.children("worker")
        server.process.send_signal(signal.SIGSTOP)  # so that it isn't replaced
        try:
            first.kill()
            with Client(server.address) as patient:
                expected = patient.classify("tiny", PHOTO)
            assert [client.classify("tiny", PHOTO) for _ in range(10)] == [expected] * 10
        finally:
            server.process.send_signal(signal.SIGCONT)


def test_a_model_that_cannot_load_stops_the_start(tmp_path):
    registry = Registry(tmp_path)
    registry.file(register_tiny(registry), "classifier.onnx").unlink()
    failed = cnnreg("serve", "tiny", "--registry", tmp_path, "--listen", "127.0.0.1:0", expect=1, timeout=60)
    assert "missing or altered" in failed.stderr
