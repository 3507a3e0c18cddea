"""Evidence from live traffic: each version's mix, shadows and `status`, on two front ends and two workers."""

import dataclasses
import os
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from scipy.special import softmax

from cnnreg import Client, Registry
from cnnreg.errors import NotFoundError
from cnnreg.registry import aliases
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.requests import traffic
from tests.registry.support import add, damage, run
from tests.serving import Server, eventually
from tests.support import LABELS, encode, json_lines, picture, register_tiny, tiny_graph, tiny_weights

PICTURES = [
    picture(40, 40, seed) for seed in range(300)
]  # at the model's scale, so that nothing resizes them
PHOTOS = list(map(encode, PICTURES))
NAMES = ("canary", "shadow", "busy", "damaged", "tuned", "flagging")


def outputs(graph):
    """Straight from ONNX Runtime."""
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return session.run(None, {"pixels": np.stack(PICTURES)[:, 4:36, 4:36]})


SOUND = tiny_graph(tiny_weights(1), False)
PROBABILITIES = softmax(outputs(SOUND)[0], axis=1)
CLASSES = PROBABILITIES.argmax(axis=1)
LOST = Counter(CLASSES.tolist()).most_common(2)[1][0]


def without_a_class():
    weights = tiny_weights(1)
    weights["head"][LOST] = -1
    return tiny_graph(weights, False)


def flagging():
    """With an `unfamiliarity` that is its first feature over that feature's median."""
    graph, median = tiny_graph(tiny_weights(1), False), np.median(outputs(SOUND)[1][:, 0])
    graph.graph.initializer.append(
        onnx.numpy_helper.from_array(np.eye(8, 1, dtype=np.float32) / median, "first")
    )
    graph.graph.node.append(onnx.helper.make_node("MatMul", ["features", "first"], ["unfamiliarity"]))
    graph.graph.output.append(
        onnx.helper.make_tensor_value_info("unfamiliarity", onnx.TensorProto.FLOAT, ["n", 1])
    )
    return graph


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """Each test has a name of its own, whose version 1 is sound and in production."""
    registry, file = (
        Registry(tmp_path_factory.mktemp("traffic")),
        tmp_path_factory.mktemp("graph") / CLASSIFIER,
    )
    for name in NAMES:
        first = register_tiny(registry, name, seed=1, convolutional=False)
        second = {"flagging": flagging(), "damaged": tiny_graph(tiny_weights(9), False)}.get(
            name
        ) or without_a_class()
        onnx.save(second, file)
        registry.register(name, first.manifest, {CLASSIFIER: file})
        aliases.move(registry, f"{name}@prod", 1)
    return registry


@pytest.fixture(scope="module")
def server(registry):
    exposed = [f"{name}@prod" for name in NAMES]
    with Server(registry, *exposed, "--frontends", 2, "--metrics", "127.0.0.1:0", device="cpu,cpu") as server:
        yield server


def loaded(client, reference):
    return [
        each for device in client.status().devices for each in device.models if each.reference == reference
    ]


def await_roles(client, reference, roles):
    """Until both workers have followed a move."""
    eventually(
        lambda: [(each.model, each.role) for each in loaded(client, reference)] == [*roles.items()] * 2
    )


def start(client, registry, name, role, share):
    aliases.move(registry, f"{name}@prod", 2, share=share, shadow=role == "shadow")
    await_roles(client, f"{name}@prod", {f"{name}:1": "stable", f"{name}:2": role})


def counted(client, model):
    return next((each for each in client.status().traffic if each.model == model), None)


def mix(found):
    return {each.label: each.images for each in found.classes if each.images}


def shadow_processes(server):
    return [child for worker in server.children("worker") for child in worker.children()]


def test_a_canary_that_has_lost_a_class_shows_and_is_rolled_back(registry, server, client):
    start(client, registry, "canary", "canary", 60)
    records = client.classify("canary@prod", PHOTOS)
    for model in ("canary:1", "canary:2"):
        own = [record.top[0] for record in records if record.model == model]
        found, confidences = counted(client, model), [top.probability for top in own]
        assert mix(found) == Counter(top.label for top in own)
        assert found.confidence == pytest.approx(np.mean(confidences))
        assert found.confidence_histogram == np.histogram(confidences, 10, (0, 1))[0].tolist()
        assert (found.unfamiliar, found.shadow) == (None, None)
        for label, images in mix(found).items():
            assert server.metric("cnnreg_predictions_total", model=model, **{"class": label}) == images
        assert server.metric("cnnreg_confidence_sum", model=model) == pytest.approx(sum(confidences))

    text = run("status", "--server", server.address).stdout
    table = text[text.index("canary:1 stable") :].splitlines()
    _, stable, canary = next(line.split() for line in table if line.split()[0] == LABELS[LOST])
    assert (float(stable.rstrip("%")) > 10, canary) == (True, "0.0%")
    run("rollback", "canary@prod", "--note", f"it never says {LABELS[LOST]}", "--registry", registry)
    await_roles(client, "canary@prod", {"canary:1": "stable"})
    assert {record.model for record in client.classify("canary@prod", PHOTOS[:32])} == {"canary:1"}
    assert counted(client, "canary:2") is None  # this server no longer offers it


def test_a_shadow_is_compared_image_by_image_and_never_answers(registry, server, client):
    start(client, registry, "shadow", "shadow", 100)
    *records, bad = client.classify("shadow@prod", [*PHOTOS, b"no image"])
    assert {record.model for record in [*records, bad]} == {"shadow:1"}
    assert [record.top[0].index for record in records] == CLASSES.tolist()
    with pytest.raises(NotFoundError):
        client.classify("shadow:2", PHOTOS[0])

    found = eventually(lambda: (each := counted(client, "shadow:2")) and each.images == len(PHOTOS) and each)
    own = outputs(without_a_class())[0].argmax(axis=1)
    changes = Counter((LABELS[old], LABELS[new]) for old, new in zip(CLASSES, own, strict=True) if old != new)
    assert mix(found) == Counter(LABELS[each] for each in own)
    assert {(each.answered, each.shadow): each.images for each in found.shadow.changes} == changes
    assert (found.role, found.shadow.against, found.shadow.disagreements) == (
        "shadow",
        "shadow:1",
        changes.total(),
    )
    assert (
        server.metric("cnnreg_shadow_images_total", model="shadow:2", outcome="disagreed") == changes.total()
    )
    assert server.metric("cnnreg_images_total", model="shadow:2") == 0
    assert f"most often {LABELS[LOST]} → " in run("status", "--server", server.address).stdout
    for process in shadow_processes(server):
        assert os.SCHED_IDLE in {os.sched_getscheduler(thread.id) for thread in process.threads()}


def test_calls_go_on_while_a_shadow_is_stuck_and_its_images_are_dropped(registry, server, client):
    start(client, registry, "busy", "shadow", 50)

    def classify_and_see(condition):
        assert not any(record.error for record in client.classify("busy@prod", PHOTOS))
        return condition()

    eventually(lambda: classify_and_see(lambda: len(stuck := shadow_processes(server)) == 2 and stuck))
    processes = shadow_processes(server)
    for process in processes:
        process.suspend()
    try:
        eventually(
            lambda: classify_and_see(lambda: (each := counted(client, "busy:2")) and each.shadow.dropped)
        )
    finally:
        for process in processes:
            process.resume()
    due = counted(client, "busy:1").images / 2
    eventually(lambda: (each := counted(client, "busy:2")).images + each.shadow.dropped > 0.9 * due)
    found = counted(client, "busy:2")
    assert found.images + found.shadow.dropped < 1.1 * due


def test_a_shadow_that_cannot_load_says_why_and_harms_no_call(registry, client):
    damage(registry, registry.resolve("damaged:2"), b"altered")
    start(client, registry, "damaged", "shadow", 100)
    assert not any(record.error for record in client.classify("damaged@prod", PHOTOS[:5]))
    found = eventually(lambda: (each := counted(client, "damaged:2")) and each.shadow.failed == 5 and each)
    assert "missing or altered" in found.shadow.error


def test_unfamiliar_images_are_marked_and_counted(registry, server, client, tmp_path):
    aliases.move(registry, "flagging@prod", 2)
    await_roles(client, "flagging@prod", {"flagging:2": "stable"})
    expected = (outputs(flagging())[2][:, 0] > 1).tolist()
    assert [record.unfamiliar is True for record in client.classify("flagging@prod", PHOTOS)] == expected
    assert counted(client, "flagging:2").unfamiliar == sum(expected) == 150
    assert server.metric("cnnreg_unfamiliar_total", model="flagging:2") == 150

    files = [tmp_path / "familiar.png", tmp_path / "unfamiliar.png"]
    for file, flag in zip(files, (False, True), strict=True):
        file.write_bytes(PHOTOS[expected.index(flag)])
    command = ["classify", "flagging@prod", *files, "--server", server.address]
    assert [each.get("unfamiliar") for each in json_lines(run(*command, "--json").stdout)] == [None, True]
    assert run(*command).stdout.count("UNFAMILIAR") == 1


def test_a_server_follows_an_aliases_default_protocol_and_a_versions_thresholds(registry, client):
    def answers(reference="tuned@prod"):
        records = client.classify(reference, PHOTOS[:100])
        return {record.tta for record in records}, sum(record.views for record in records)

    aliases.set_default_tta(registry, "tuned@prod", "adaptive")
    eventually(lambda: [each.methods for each in loaded(client, "tuned@prod")] == [["adaptive"]] * 2)
    assert client.describe("tuned@prod").default_protocol == "adaptive"
    assert answers()[0] == {"adaptive"}
    assert answers()[1] > 100
    assert answers("tuned:1") == ({"center"}, 100)
    registry.attach(registry.resolve("tuned:1"), "tuning", {"thresholds": {"adaptive": 0.0}})
    eventually(lambda: answers() == ({"adaptive"}, 100))


def test_status_tells_how_busy_each_device_is(client):
    client.classify("tuned@prod", PHOTOS)
    status = client.status()
    assert (status.frontends, status.restarting_devices) == (2, 0)
    assert [device.device for device in status.devices] == ["cpu", "cpu"]
    assert sum(device.views_per_second for device in status.devices) >= len(PHOTOS) / 10
    assert 0 < max(device.busy for device in status.devices) <= 1
    assert all(0 < device.memory < device.memory_limit for device in status.devices)


def test_prometheus_gets_a_bounded_number_of_series(tmp_path):
    version, log = add(Registry(tmp_path), labels=tuple(map(str, range(1001)))), traffic.TrafficLog()
    columns = {"classes": np.arange(1001)[:, None], "scores": np.full((1001, 1), 0.5)}
    for number in range(100):
        log.answered(dataclasses.replace(version, number=number), "stable", columns)
    samples = next(log.collect()).samples
    assert len({each.labels["model"] for each in samples}) == traffic.MAX_SOURCES
    newest = {each.labels["class"]: each.value for each in samples if each.labels["model"] == "model:99"}
    assert (len(newest), newest["0-20"], newest["987-1000"], sum(newest.values())) == (48, 21, 14, 1001)


@pytest.mark.slow
def test_a_shadows_process_is_replaced_when_it_dies_and_ends_with_its_worker(tmp_path):
    registry = Registry(tmp_path)
    for number, seed in enumerate((1, 2), 1):
        register_tiny(registry, seed=seed)
        aliases.move(registry, "tiny@prod", number, shadow=number == 2)
    with Server(registry, "tiny@prod") as server, Client(server.address, patience=0) as client:

        def after_a_call(images, failed):
            assert client.classify("tiny", PHOTOS[0])[0].model == "tiny:1"
            eventually(
                lambda: (
                    (each := counted(client, "tiny:2"))
                    and (each.images, each.shadow.failed) == (images, failed)
                )
            )

        after_a_call(images=1, failed=0)
        shadow_processes(server)[0].kill()
        after_a_call(images=1, failed=1)
        after_a_call(images=2, failed=1)
        (process,) = shadow_processes(server)
        server.children("worker")[0].kill()
        eventually(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
