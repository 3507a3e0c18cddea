"""Features, through the Python API and both clients."""

import asyncio

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import replace

from cnnreg import AsyncClient, Client, Embedder, Registry
from cnnreg.errors import UsageError
from cnnreg.registry.manifest import CLASSIFIER
from tests.registry.support import run
from tests.serving import Server
from tests.support import encode, picture, register_tiny, tiny_graph, tiny_weights

PICTURES = [picture(40, 40, seed) for seed in range(40)]  # at the model's scale, so that nothing resizes them


def test_every_interface_gives_the_graphs_own_features(models, server, client):
    session = onnxruntime.InferenceSession(tiny_graph(tiny_weights(2), False).SerializeToString())
    (expected,) = session.run(["features"], {"pixels": np.stack(PICTURES)[:, 4:36, 4:36]})
    images = [*map(encode, PICTURES), b"no image"]

    async def embed_asynchronously():
        async with AsyncClient(server.address) as client:
            return await client.embed("tiny", images)

    with Embedder("tiny", registry=models, device="cpu") as embedder:
        local = list(embedder.embed(images))
    for *records, bad in (local, client.embed("tiny", images), asyncio.run(embed_asynchronously())):
        assert {(each.model, each.tta, each.views, each.error) for each in records} == {
            ("tiny:2", "center", 1, None)
        }
        np.testing.assert_allclose([each.features for each in records], expected, atol=1e-5)
        assert records[0].features.dtype == np.float32
        assert bad.features is None
        assert bad.error


def test_a_protocol_averages_the_views_features(client):
    (centre,), (averaged,) = (client.embed("tiny", PICTURES[0], tta=tta) for tta in (None, "ten-crop"))
    assert averaged.views == 10
    assert 0 < np.abs(averaged.features - centre.features).max() < 0.5 * centre.features.max()


def test_an_ensemble_has_no_features(models, client):
    with pytest.raises(UsageError, match="name one model"):
        client.embed("tiny:1+tiny:2", PICTURES[0])
    with pytest.raises(UsageError, match="name one model"):
        Embedder("tiny:1+tiny:2", registry=models, device="cpu")


def test_a_backbone_is_served_for_its_features_alone(tmp_path):
    registry, graph = Registry(tmp_path), tiny_graph(tiny_weights(), False)
    del graph.graph.output[0]
    onnx.save(graph, file := tmp_path / CLASSIFIER)
    manifest = replace(register_tiny(registry, convolutional=False).manifest, labels=())
    registry.register("backbone", manifest, {CLASSIFIER: file})
    assert "a backbone" in run("show", "backbone", "--registry", registry).stdout
    with Server(registry, "backbone", "tiny") as server, Client(server.address) as client:
        (alone,), (with_head,) = (client.embed(name, PICTURES[0]) for name in ("backbone", "tiny"))
        np.testing.assert_allclose(alone.features, with_head.features, atol=1e-6)
        with pytest.raises(UsageError, match="backbone without classes"):
            client.classify("backbone", PICTURES[0])
        assert client.describe("backbone").labels == client.status().traffic == []
