import asyncio
import subprocess
import sys
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from torch.nn.functional import conv2d
from torchvision.transforms.functional import to_tensor

from cnnreg import AsyncClient, Classifier, Client
from cnnreg.errors import InputError, NotFoundError, UnavailableError, UsageError
from cnnreg.protos import classifier_pb2 as pb
from tests.servers import free_ports
from tests.support import LABELS, ROOT, cnnreg, encode, json_lines, picture, tiny_weights

PHOTOS = [encode(picture(seed=seed)) for seed in range(150)]


def gist(records):
    return [
        (
            r.source,
            r.model,
            r.tta,
            r.views,
            r.error,
            [(p.label, pytest.approx(p.probability, abs=1e-5)) for p in r.top],
        )
        for r in records
    ]


@pytest.mark.parametrize("tta", ["center", "ten-crop", "adaptive", "dense", "multi-scale"])
@pytest.mark.parametrize("model", ["tiny", "tiny:1+tiny:2"])
def test_the_server_answers_as_the_library_does(client, models, model, tta):
    images = [
        *PHOTOS[:3],
        b"",
        PHOTOS[0][:300],
        b"text",
        "no-such-file.jpg",
        picture(),
        np.asarray(picture()),
    ]
    with Classifier(model, registry=models, tta=tta, device="cpu") as local:
        expected = list(local.classify(images, top=3))
    assert gist(client.classify(model, images, tta=tta, top=3)) == gist(expected)
    assert [record.error is not None for record in expected] == [False] * 3 + [True] * 4 + [False] * 2


def test_both_clients_split_many_images_and_keep_their_order(server, client):
    async def classify():
        async with AsyncClient(server.address) as client:
            assert await client.models()
            assert (await client.describe("tiny")).model == (await client.score_map("tiny", PHOTOS[0])).model
            return await client.classify("tiny", PHOTOS * 8), await client.classify("tiny", PHOTOS[0])

    one_by_one = [client.classify("tiny", photo)[0].top[0].index for photo in PHOTOS]
    many, single = asyncio.run(classify())
    for records in many, client.classify("tiny", iter(PHOTOS * 8)):
        assert [record.top[0].index for record in records] == one_by_one * 8
    assert single[0].top[0].index == one_by_one[0]
    assert client.classify("tiny", []) == []


def test_a_stream_answers_each_request_in_order_and_before_the_next_is_sent(stub):
    requests = [
        pb.ClassifyRequest(model="tiny", images=PHOTOS[: 1 + n % 7], tta="ten-crop") for n in range(30)
    ]
    assert [len(each.results) for each in stub.ClassifyStream(iter(requests))] == [
        1 + n % 7 for n in range(30)
    ]

    outbox = SimpleQueue()
    responses = stub.ClassifyStream(iter(outbox.get, None), timeout=60)
    for request in requests[:2]:
        outbox.put(request)
        assert len(next(responses).results) == len(request.images)
    outbox.put(pb.ClassifyRequest(model="nope", images=PHOTOS[:1]))
    with pytest.raises(grpc.RpcError) as refusal:
        next(responses)
    outbox.put(None)
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_score_map_is_the_convolution_at_the_exact_size(client):
    image, weights = picture(71, 45), {name: torch.tensor(each) for name, each in tiny_weights(2).items()}
    expected = conv2d(conv2d(to_tensor(image) * 2 - 1, weights["filters"], stride=4).relu(), weights["head"])
    whole, best = client.score_map("tiny", image), client.score_map("tiny", image, top=2)
    assert (whole.model, whole.image_height, whole.image_width, whole.stride) == ("tiny:2", 45, 71, 4)
    assert whole.logits == pytest.approx(expected.numpy(), abs=1e-4)
    assert best.classes == expected.mean((1, 2)).topk(2).indices.tolist()
    assert best.logits == pytest.approx(expected[best.classes].numpy(), abs=1e-4)
    assert client.score_map("tiny", image, scale=90).logits.shape == (7, 15, 28)


def test_models_are_listed_and_described_and_untrained_ones_are_marked(client):
    listed = [(each.model, each.untrained) for each in client.models()]
    assert listed == [("fixed:1", False), ("tiny:1", False), ("tiny:2", False), ("tiny:3", True)]
    fixed = client.describe("fixed")
    assert (fixed.labels, fixed.protocols) == (list(LABELS), ["center", "ten-crop", "adaptive"])
    assert client.classify("tiny:3", PHOTOS[0])[0].untrained
    assert not client.classify("tiny", PHOTOS[0])[0].untrained


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("resnet18", {}, NotFoundError, "fixed, tiny"),
        ("tiny:9", {}, NotFoundError, "3, 2, 1"),
        ("../../etc/passwd", {}, UsageError, "does not name one model"),
        ("tiny", {"tta": "x" * 100_000}, UsageError, "there is no protocol"),
        ("tiny", {"tta": "crop"}, UsageError, "center, ten-crop"),
        ("tiny", {"tta": "dense", "scales": [10**9]}, UsageError, "32 to 1024"),
        ("tiny", {"top": -1}, UsageError, "out of range for top"),
        ("+".join(["tiny"] * 9), {}, UsageError, "the limit is 8"),
    ],
    ids=range(8),
)
def test_a_bad_request_names_the_cause(client, model, options, error, message):
    with pytest.raises(error, match=message):
        client.classify(model, PHOTOS[0], **options)


@pytest.mark.parametrize("count", [0, 1025])
def test_the_number_of_images_is_limited(stub, count):
    with pytest.raises(grpc.RpcError, match="1 to 1024 images"):
        stub.Classify(pb.ClassifyRequest(model="tiny", images=[b"x"] * count))


def test_an_image_past_the_limit_is_refused_alone_and_a_request_past_it_whole(stub):
    huge = PHOTOS[0] + bytes(65 * 2**20)
    too_large, fine = stub.Classify(pb.ClassifyRequest(model="tiny", images=[huge, PHOTOS[0]])).results
    assert "64 MiB" in too_large.error
    assert len(fine.top) == 5
    with pytest.raises(grpc.RpcError, match="larger than max"):
        stub.Classify(pb.ClassifyRequest(model="tiny", images=[huge, huge]))


def test_health_and_reflection(channel):
    for service in ("", "cnnreg.v1.Classifier"):
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == answer.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert "cnnreg.v1.Classifier" in reflected.get_services()
    assert reflected.FindFileContainingSymbol("cnnreg.v1.Classifier").package == "cnnreg.v1"


def test_metrics_count_by_version(server, client):
    names = ["cnnreg_images_total", "cnnreg_views_total", "cnnreg_image_errors_total"]
    client.classify("tiny:1", PHOTOS[0], tta="ten-crop")  # loading it runs a view too
    before = np.array([server.metric(name, model="tiny:1") for name in names])
    client.classify("tiny:1", [*PHOTOS[:3], b""], tta="ten-crop")
    assert list([server.metric(name, model="tiny:1") for name in names] - before) == [3, 30, 1]
    for name in ("cnnreg_batch_size_count", "cnnreg_queue_seconds_count", "cnnreg_stage_seconds_sum"):
        assert server.metric(name, model="tiny:1", stage="decode") > 0
        assert server.metric(name, model="tiny:1", stage="network") > 0


def test_a_failed_call_is_logged_with_its_request_id(server, stub):
    with pytest.raises(grpc.RpcError) as refusal:
        stub.Classify(
            pb.ClassifyRequest(model="nope", images=[b"secret"]), metadata=[("x-request-id", 'a"1')]
        )
    assert ("x-request-id", 'a"1') in refusal.value.trailing_metadata()
    assert [line["status"] for line in server.events("call") if line["request_id"] == 'a"1'] == ["NOT_FOUND"]
    assert "secret" not in server.log


def test_the_command_prints_the_same_here_and_through_a_server(server, models, tmp_path):
    (tmp_path / "a\x1b.png").write_bytes(PHOTOS[0])
    arguments = [
        "classify",
        "tiny",
        "a\x1b.png",
        "gone.png",
        "--tta",
        "multi-scale",
        "--scales",
        "32, 64",
        "--top",
        2,
    ]
    here = cnnreg(*arguments, "--registry", models, "--device", "cpu", cwd=tmp_path, expect=3)
    there = cnnreg(*arguments, "--server", server.address, cwd=tmp_path, expect=3)
    assert here.stdout == there.stdout
    assert here.stdout.startswith("a\\x1b.png  (tiny:2, multi-scale, 4 views)\n")
    assert "Device: cpu" in here.stderr
    good, bad = json_lines(
        cnnreg(*arguments, "--server", server.address, "--json", cwd=tmp_path, expect=3).stdout
    )
    assert list(good) == list(bad) == ["source", "model", "tta", "views", "top", "error"]
    assert list(good["top"][0]) == ["index", "label", "probability"]


def test_a_server_that_is_not_there_is_named():
    (port,) = free_ports(1)
    with Client(f"127.0.0.1:{port}") as client, pytest.raises(UnavailableError, match=str(port)):
        client.models()


def test_the_stubs_are_current(tmp_path):
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("cnnreg/protos/*.proto"))
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *protos], cwd=ROOT, check=True
    )
    generated = {path.name: path.read_text() for path in tmp_path.rglob("*.py")}
    assert generated == {path.name: path.read_text() for path in ROOT.glob("protos/*_pb2*.py")}


def test_an_unusable_image_reaches_the_client_as_an_input_error(client):
    with pytest.raises(InputError):
        client.score_map("tiny", encode(picture())[:200])
