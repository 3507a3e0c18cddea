"""A running server follows its registry."""

import os
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sqlalchemy import text

from cnnreg import Classifier, Client, Registry
from cnnreg.errors import NotFoundError, UsageError
from cnnreg.registry import aliases, upkeep
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.operations import Classify
from cnnreg.service.requests.pool import ModelPool
from tests.serving import Server, eventually
from tests.support import encode, picture, register_broken, register_tiny

PHOTOS = [encode(picture(seed=seed)) for seed in range(200)]


@pytest.fixture
def registry(tmp_path):
    registry = Registry(tmp_path)
    for seed in (1, 2, 3):
        register_tiny(registry, seed=seed)
    aliases.move(registry, "tiny@prod", 1)
    return registry


@pytest.fixture
def server(registry):
    with Server(registry, "--metrics", "127.0.0.1:0") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address, patience=0) as client:
        yield client


def answering(client, model="tiny@prod", **options):
    return client.classify(model, PHOTOS[0], **options)[0].model


@pytest.mark.slow
def test_fifty_moves_under_load_fail_no_call_and_mislabel_no_answer(registry, client):
    truth = {}
    for version in ("tiny:1", "tiny:2", "tiny:3"):
        with Classifier(version, registry=registry, device="cpu") as classifier:
            truth[version] = [record.top[0].probability for record in classifier.classify(PHOTOS[:4])]
    done = threading.Event()

    def load():
        seen = Counter()
        while not done.is_set():
            records = client.classify("tiny@prod", PHOTOS[:4])
            for place, record in enumerate(records):
                assert record.top[0].probability == pytest.approx(truth[record.model][place], abs=1e-5)
                seen[record.model] += 1
        return seen

    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(load) for _ in range(4)]
        try:
            for move in range(1, 51):
                aliases.move(registry, "tiny@prod", 1 + move % 3)
                eventually(lambda move=move: answering(client) == f"tiny:{1 + move % 3}")
        finally:
            done.set()
    assert sum((caller.result() for caller in callers), Counter()).keys() == truth.keys()


def test_a_canary_takes_its_share_and_sticks_to_images(registry, server, client):
    aliases.move(registry, "tiny@prod", 2, share=10)
    first, again = (
        [record.model for record in client.classify("tiny", each)] for each in (PHOTOS, PHOTOS[::-1])
    )
    assert first == again[::-1]
    assert 8 <= first.count("tiny:2") <= 35
    assert server.metric("cnnreg_images_total", model="tiny:2") == 2 * first.count("tiny:2")


def test_the_list_and_the_log_show_a_canary_as_one(registry, server, client):
    assert answering(client) == "tiny:1"
    aliases.move(registry, "tiny@prod", 2, share=10)
    assert [each.aliases for each in client.models()] == [["prod"], ["prod (10% canary)"], []]
    (line,) = eventually(lambda: server.events("swapped"))
    assert line["model"] == "tiny:1, and tiny:2 for 10%"


@pytest.mark.parametrize("trouble", ["damaged manifest", "slow download"])
def test_one_references_trouble_holds_up_no_other(registry, server, client, trouble):
    others = [f"tiny@{name}" for name in "abcdefg"]
    for reference in others:
        aliases.move(registry, reference, 1)
    assert {answering(client, each) for each in ["tiny@prod", *others]} == {"tiny:1"}
    with ExitStack() as stack:
        if trouble == "slow download":
            blob = registry.file(registry.resolve("tiny:3"), "classifier.onnx")
            blob.unlink()
            os.mkfifo(blob)
            aliases.move(registry, "tiny@prod", 3)
            stack.enter_context(blob.open("wb"))  # returns once the server reads, and sends it nothing
        else:
            with registry.database.writing() as connection:
                connection.execute(text("UPDATE cnnreg_versions SET manifest = '{}' WHERE number = 3"))
                connection.execute(text("UPDATE cnnreg_aliases SET number = 3 WHERE alias = 'prod'"))
            registry.annotate(registry.resolve("tiny:1"), "an event, so that the server looks at once")
            eventually(lambda: server.events("can't follow the registry; still serving"))
        for reference in others:
            aliases.move(registry, reference, 2)
        eventually(lambda: {answering(client, each) for each in others} == {"tiny:2"})
        assert answering(client) == "tiny:1"


def test_a_named_model_is_never_unloaded(registry):
    register_tiny(registry, "other", seed=5)
    with Server(registry, "tiny@prod", "other") as server, Client(server.address) as client:
        registry.file(registry.resolve("tiny:1"), "classifier.onnx").unlink()  # so that it can't load again
        for scale in range(40, 110):
            answering(client, "other", tta="dense", scales=[scale])
        assert {line["reference"] for line in server.events("unloaded")} == {"other"}
        assert answering(client) == "tiny:1"


def test_a_version_that_fails_to_load_leaves_the_old_one_serving(registry, server, client):
    assert answering(client) == "tiny:1"
    registry.file(registry.resolve("tiny:2"), "classifier.onnx").unlink()
    aliases.move(registry, "tiny@prod", 2)
    (line, *_) = eventually(lambda: server.events("can't load; the old version stays"))
    assert (line["model"], "missing or altered" in line["error"]) == ("tiny:2", True)
    assert server.metric("cnnreg_load_failures_total", model="tiny:2", reason="IntegrityError") >= 1
    assert answering(client) == answering(client, tta="dense") == "tiny:1"


def test_a_version_whose_scores_are_not_finite_is_not_swapped_in(registry, server, client):
    assert answering(client) == "tiny:1"
    aliases.move(registry, "tiny@prod", register_broken(registry, "tiny").number)
    (line, *_) = eventually(lambda: server.events("can't load; the old version stays"))
    assert "not finite" in line["error"]
    assert answering(client) == "tiny:1"


def test_a_protocol_that_the_new_version_lacks_does_not_block_the_swap(registry, client):
    assert answering(client) == answering(client, tta="dense") == "tiny:1"
    aliases.move(registry, "tiny@prod", register_tiny(registry, seed=4, convolutional=False).number)
    eventually(lambda: answering(client) == "tiny:4")
    with pytest.raises(UsageError, match="fully-convolutional"):
        answering(client, tta="dense")


@pytest.mark.parametrize("flaw", ["crops only", "missing file"])
def test_a_flawed_canary_does_not_fail_the_stable_versions_callers(registry, client, flaw):
    canary = register_tiny(registry, seed=4, convolutional=flaw != "crops only")
    if flaw == "missing file":
        registry.file(canary, "convolutional.onnx").unlink()
    aliases.move(registry, "tiny@prod", canary.number, share=50)
    assert {record.model for record in client.classify("tiny", PHOTOS[:20], tta="dense")} == {"tiny:1"}


def test_a_replacement_worker_serves_what_is_left(registry):
    with Server(registry, "tiny:1", "tiny:3") as server, Client(server.address) as client:
        assert answering(client, "tiny:3") == "tiny:3"
        upkeep.delete(registry, "tiny:3")
        server.children("worker")[0].kill()
        assert answering(client, "tiny:1") == "tiny:1"
        assert [each.model for each in client.models()] == ["tiny:1"]


def test_new_names_appear_and_deleted_versions_go(registry, client):
    register_tiny(registry, "later")
    assert answering(client, "later") == "later:1"
    register_tiny(registry, "later", seed=1)
    eventually(lambda: answering(client, "later") == "later:2")
    assert answering(client, "later:2") == "later:2"
    upkeep.delete(registry, "later:2")

    def gone():
        try:
            answering(client, "later:2")
        except NotFoundError:
            return answering(client, "later") == "later:1"

    assert eventually(gone)


def test_only_the_named_models_are_exposed(registry):
    register_tiny(registry, "whole")
    register_tiny(registry, "hidden")
    with Server(registry, "tiny@prod", "whole") as server, Client(server.address) as client:
        assert [each.model for each in client.models()] == ["tiny:1", "whole:1"]
        assert {answering(client, model) for model in ("tiny", "tiny@prod", "tiny:1")} == {"tiny:1"}
        assert answering(client, "whole:1") == "whole:1"
        for model in ("tiny:2", "hidden", "hidden:1"):
            with pytest.raises(NotFoundError, match=r"this server has tiny@prod, whole$"):
                client.describe(model)
        with pytest.raises(NotFoundError):
            answering(client, "whole+hidden")


def test_the_least_recently_used_version_unloads(registry):
    size, use = registry.resolve("tiny:1").manifest.files["classifier.onnx"].size, Classify()
    with Engine(CpuBackend(1)) as engine:
        pool = ModelPool(registry, engine, budget=2 * size)
        graphs = [weakref.ref(pool.get(f"tiny:{n}", use).models[n].networks[0]) for n in (1, 2, 1, 3)]
        eventually(lambda: graphs[1]() is None)
        assert [pool.cached(f"tiny:{n}", use) is not None for n in (1, 2, 3)] == [True, False, True]


@pytest.mark.integration
def test_it_keeps_serving_while_the_database_is_down(postgres_server, s3_server):
    location = postgres_server.new_database()
    registry = Registry(location, blobs=s3_server.new_bucket())
    register_tiny(registry)
    with Server(location, "tiny") as server, Client(server.address, patience=0) as client:
        with postgres_server.stopped():
            eventually(lambda: server.events("can't follow the registry; still serving"))
            assert answering(client, "tiny") == answering(client, "tiny", tta="dense") == "tiny:1"
            assert answering(client, "tiny:1") == "tiny:1"
        register_tiny(registry, seed=1)
        eventually(lambda: answering(client, "tiny") == "tiny:2")
        assert postgres_server.password not in server.log
