"""Run by `test_null_cuda`, in a process that has the empty CUDA."""

import gc
import logging
import os
import subprocess
import sys
import threading
from dataclasses import replace

import cupy  # noqa: F401  # loads the stand-in
import numpy as np
import onnx
import pytest

from cnnreg import Classifier, Client, Registry
from cnnreg.converters.catalogue import CATALOGUE
from cnnreg.errors import OverloadedError, UnavailableError
from cnnreg.registry.blobs import measure_file
from cnnreg.service.inference.backend import GraphFile
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.protocols import PROTOCOLS
from cnnreg.service.inference.views import Size
from cnnreg.service.requests.local import Loaded
from cnnreg.service.requests.operations import Classify, MapScores
from cnnreg.service.requests.pool import ModelPool
from tests.fake_gpu.null import counter
from tests.serving import Server, eventually
from tests.support import encode, picture, register_tiny, tiny_graph, tiny_weights

PHOTOS = [encode(picture(300 + 17 * step, 500), "JPEG") for step in range(60)]
GIB = 2**30
LIMIT = 6 * GIB
WHOLE = ["resnet50", "alexnet-2012", "lenet5", "maxout-mnist", "nin-cifar", "googlenet-2014", "bn-inception"]
NARROWED = ["overfeat-fast", "zfnet", "vgg11-lrn"]  # the same operators, with a sixty-fourth of the weights
REGISTER = f"""
import sys
from cnnreg import Registry
from tests.converters.untrained import register_graphs
for network in sys.argv[2:]:
    register_graphs(Registry(sys.argv[1]), network, narrow=network in {NARROWED})
"""


def registry_of(folder, *networks):
    """Made in one other process: torch must not meet the empty CUDA, and takes seconds to import."""
    subprocess.run([sys.executable, "-c", REGISTER, folder, *networks], check=True)
    return Registry(folder)


@pytest.fixture(scope="module")
def engine():
    with Engine(open_backend("cuda:0")) as engine:
        engine.backend.limit_memory(LIMIT, lambda: False)
        yield engine


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    return registry_of(tmp_path_factory.mktemp("registry"), *WHOLE, *NARROWED)


def run_all(classifier, count):
    assert not any(each.error for each in classifier.classify((PHOTOS * 20)[:count]))


def planning_has_ended():
    return not any(thread.name == "planning" for thread in threading.enumerate())


def test_traffic_plans_nothing_after_warming_up_and_memory_stays_small(engine, registry):
    models = [
        Classifier("resnet50:1", registry=registry, engine=engine, tta=tta)
        for tta in ("ten-crop", "multi-scale")
    ]
    run_all(models[0], 200)
    eventually(planning_has_ended)
    plans = counter("plans").value
    for model in models:
        for count in (1, 2, 7, 60, 600):
            run_all(model, count)
    assert counter("plans").value == plans > 0
    assert counter("bytes").value < 3.5 * GIB
    # Sessions share their working memory, which is safe only while all their work is on one stream.
    assert counter("default_stream_launches").value == 0


def test_vgg16s_crops_and_multi_scale_fit_in_7_gb(tmp_path):
    with Engine(open_backend("cuda:0")) as engine:
        engine.backend.limit_memory(12 * GIB, lambda: False)  # the default on a card of 16
        options = {"registry": registry_of(tmp_path, "vgg16"), "engine": engine}
        models = [Classifier("vgg16:1", tta=tta, **options) for tta in ("ten-crop", "multi-scale")]
        for model in models * 2:
            run_all(model, 200)
            eventually(planning_has_ended)
        assert counter("bytes").value < 7e9


def test_protocols_that_stop_early_plan_nothing_beyond_their_full_forms(engine, registry):
    full = [
        Classifier("resnet50:1", registry=registry, engine=engine, tta=tta)
        for tta in ("multi-scale", "vgg-fused")
    ]
    run_all(full[1], 4)
    eventually(planning_has_ended)
    plans = counter("plans").value
    for name in (name for name, each in PROTOCOLS.items() if each.stops_early):
        # No lead is enough, so that every stage runs.
        version = replace(registry.resolve("resnet50:1"), thresholds={name: 1e9})
        for count in (1, 7, 60):
            run_all(Classifier([version], registry=registry, engine=engine, tta=name), count)
    assert counter("plans").value == plans


def test_ever_larger_score_maps_stay_within_the_limit(engine, registry):
    model = Loaded(engine, MapScores(), [registry.resolve("resnet50:1")], registry.file)
    for side in range(1000, 2048, 40):
        assert model.run(MapScores(top=1), [np.zeros((side, side, 3), np.uint8)])
        assert counter("bytes").value < LIMIT / 2 + model.models[0].networks[0].size


@pytest.mark.parametrize("network", WHOLE + NARROWED)
def test_no_family_leaves_work_to_the_cpu(engine, registry, caplog, network):
    run_all(Classifier(f"{network}:1", registry=registry, engine=engine, tta="center"), 1)
    assert not caplog.text


def test_every_family_is_tried():
    assert {CATALOGUE[name].family for name in WHOLE + NARROWED} == {
        each.family for each in CATALOGUE.values()
    }


def open_graph(engine, folder, opset, operator):
    graph = tiny_graph(tiny_weights(), convolutional=False)
    for node in graph.graph.node:
        if node.op_type == "Relu":
            node.CopyFrom(onnx.parser.parse_node(f"maps = {operator}(filtered)"))
    onnx.save(onnx.version_converter.convert_version(graph, opset), path := folder / "graph.onnx")
    network = engine.backend.open(GraphFile(path, measure_file(path).sha256, 32, fixed_size=True))
    network.runners([Size(32, 32)])
    return network


def test_a_callers_own_tensor_runs_on_the_compute_stream(engine, tmp_path):
    network = open_graph(engine, tmp_path, 17, "Relu")
    (logits,) = network.run_tensors({"pixels": np.zeros((3, 32, 32, 3), np.uint8)}, ["logits"])
    assert (logits.shape, counter("default_stream_launches").value) == ((3, 7), 0)


@pytest.mark.parametrize("opset", range(13, 26))
def test_no_opset_leaves_pooling_to_the_cpu(engine, tmp_path, caplog, opset):
    open_graph(engine, tmp_path, opset, "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>")
    assert not caplog.text


def test_work_that_is_left_to_the_cpu_is_named(engine, tmp_path, caplog):
    open_graph(engine, tmp_path, 17, "Hardmax")
    assert "the GPU can't run Hardmax" in caplog.text


@pytest.fixture
def crowded():
    """Limits the device's memory to what is taken, and so many MiB."""
    limit = counter("limit")
    usual = limit.value

    def leave(room):
        gc.collect()
        limit.value = counter("bytes").value + room * 2**20

    yield leave
    limit.value = usual


def test_a_model_that_does_not_fit_unloads_another_but_never_a_named_one(engine, registry, crowded, caplog):
    pool, operation = ModelPool(registry, engine, budget=LIMIT), Classify("center")
    pool.pin("lenet5:1", operation)
    pool.get("alexnet-2012:1", operation)
    crowded(1)
    with caplog.at_level(logging.INFO):
        pool.get("resnet50:1", operation)
    assert [pool.cached(name, operation) is None for name in ("lenet5:1", "alexnet-2012:1")] == [False, True]
    crowded(-(2**10))
    with pytest.raises(OverloadedError, match="out of memory"):
        pool.get("alexnet-2012:1", operation)
    assert pool.cached("lenet5:1", operation)


def test_large_batches_that_do_not_fit_are_left_out_with_a_warning(engine, registry, crowded, caplog):
    model = Classifier("resnet50:1", registry=registry, engine=engine, tta="ten-crop")
    crowded(0)
    run_all(model, 200)
    eventually(planning_has_ended)
    assert "and so more slowly: the GPU is out of memory" in caplog.text
    run_all(model, 200)


def test_a_worker_is_replaced_after_a_fault(tmp_path):
    register_tiny(Registry(folder := tmp_path / "registry"))
    environment = os.environ | {"FAULT": str(fault := tmp_path / "fault")}
    with Server(folder, "tiny", "--metrics", "127.0.0.1:0", device="cuda:0", env=environment) as server:
        fault.touch()
        with (
            Client(server.address, patience=0) as client,
            pytest.raises(UnavailableError, match="GPU failed"),
        ):
            client.classify("tiny", PHOTOS[0])
        with Client(server.address) as client:
            assert not client.classify("tiny", PHOTOS[0])[0].error
        assert server.metric("cnnreg_restarts_total") == 1
