"""Calls of one image, which a front end sends to a worker together."""

import grpc
import pytest

from cnnreg import Classifier
from cnnreg.protos import classifier_pb2 as pb
from tests.serving import Server, eventually
from tests.support import encode, picture

PHOTOS = [encode(picture(seed=seed), "JPEG") for seed in range(120)]


@pytest.fixture
def server(models):
    with Server(models, "--metrics", "127.0.0.1:0") as server:
        yield server


def test_each_gets_its_own_answer_error_or_cancellation(server, stub, models):
    with Classifier("tiny", registry=models, tta="center", device="cpu") as classifier:
        expected = [record.top[0].probability for record in classifier.classify(PHOTOS)]
    files = [photo[:-150] + b"\xff\xd9" if place % 10 == 3 else photo for place, photo in enumerate(PHOTOS)]
    requests = [pb.ClassifyRequest(model="tiny", tta="center", images=[file]) for file in files]
    stub.Classify(requests[0])
    (worker,) = server.children("worker")
    worker.suspend()  # so that they gather, and are still under way when some are cancelled
    calls = list(map(stub.Classify.future, requests))
    stub.ListModels.future(pb.ListModelsRequest(), timeout=0.5).exception()
    for call in calls[5::10]:
        call.cancel()
    eventually(lambda: server.metric("cnnreg_calls_total", method="Classify", status="CANCELLED") == 12)
    worker.resume()

    for place, call in enumerate(calls):
        if place % 10 == 5:
            assert call.code() == grpc.StatusCode.CANCELLED
        elif place % 10 == 3:
            assert "truncated" in call.result().results[0].error
        else:
            assert call.result().results[0].top[0].probability == pytest.approx(expected[place], abs=1e-5)
