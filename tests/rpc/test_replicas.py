"""Replicas come and go under a plain stub, which never retries."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cnnreg.protos import classifier_pb2 as pb
from cnnreg.protos.classifier_pb2_grpc import ClassifierStub
from tests.serving import Server, eventually
from tests.support import encode, picture

REQUEST = pb.ClassifyRequest(model="tiny", images=[encode(picture())])
METRICS = "--metrics", "127.0.0.1:0"


@pytest.mark.slow
def test_a_rolling_restart_fails_no_call_and_the_new_replica_gets_its_clients_back(models):
    done = threading.Event()

    def keep_calling(stub):
        while not done.wait(0.005):
            stub.Classify(REQUEST)

    with (
        Server(models, *METRICS) as first,
        Server(models, *METRICS) as second,
        # It takes the first address that answers, whenever it connects.
        grpc.insecure_channel(
            f"ipv4:{first.address},{second.address}", [("grpc.max_reconnect_backoff_ms", 1000)]
        ) as channel,
        ThreadPoolExecutor(4) as threads,
    ):
        callers = [threads.submit(keep_calling, ClassifierStub(channel)) for _ in range(4)]
        try:
            eventually(lambda: first.metric("cnnreg_images_total") > 20)
            assert first.stop() == 0
            assert not [caller.exception() for caller in callers if caller.done()]
            eventually(lambda: second.metric("cnnreg_images_total"))
            with Server(models, *METRICS, listen=first.address) as new:
                eventually(lambda: new.metric("cnnreg_images_total"))
                done.set()
                assert not any(caller.exception() for caller in callers)
        finally:
            done.set()
