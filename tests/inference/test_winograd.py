"""The rewritten convolutions, against torch's."""

import logging
import os
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cnnreg.service.inference import cpu_sessions, winograd
from cnnreg.service.inference.cpu_sessions import PROVIDER, Cores, Sessions
from cnnreg.service.inference.sessions import open_session
from cnnreg.service.inference.winograd import rewrite
from tests.serving import eventually

random = np.random.default_rng(0)


def noise(*shape, scale=1.0):
    return (scale * random.standard_normal(shape)).astype(np.float32)


def save(folder, body, outputs="float[n, c, a, b] y", size="128, h, w", opset=17, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> g (float[n, {size}] x) => ({outputs}) {{ {body} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    onnx.save(model, folder / "plain")
    return folder / "plain"


def open_rewritten(graph):
    rewrite(graph, target := graph.with_name("rewritten.onnx"))
    assert "Conv" not in {node.op_type for node in onnx.load(target).graph.node}
    return open_session(target, PROVIDER, {}, 1)


def convolved(x, *weights):
    return torch.conv2d(*(torch.from_numpy(each).double() for each in (x, *weights)), padding=1).numpy()


WEIGHTS = {
    "first": noise(136, 128, 3, 3, scale=0.03),
    "bias": noise(136),
    "second": noise(128, 136, 3, 3, scale=0.03),
}
BLOCK = """
    inner = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
    positive = Relu(inner)
    branch = Conv<pads = [1, 1, 1, 1]>(positive, second)
    y = Add(branch, x)
"""


def block(x):
    return x + convolved(convolved(x, WEIGHTS["first"], WEIGHTS["bias"]).clip(0), WEIGHTS["second"])


@pytest.fixture(scope="module", params=[13, 21])
def session(request, tmp_path_factory):
    return open_rewritten(save(tmp_path_factory.mktemp("graph"), BLOCK, opset=request.param, **WEIGHTS))


@given(batch=st.integers(1, 3), height=st.integers(1, 18), width=st.integers(1, 18))
def test_a_residual_block_is_the_same_at_any_size(session, batch, height, width):
    x = noise(batch, 128, height, width)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], block(x), atol=1e-4)


@pytest.mark.parametrize("outputs", [["inner", "y"], ["positive", "branch"]])
def test_outputs_on_either_side_of_a_relu_keep_their_names_and_values(tmp_path, outputs):
    declared = ", ".join(f"float[n, c{name}, h, w] {name}" for name in outputs)
    graph, inputs = save(tmp_path, BLOCK, declared, "128, 13, 14", **WEIGHTS), {"x": noise(2, 128, 13, 14)}
    expected = open_session(graph, PROVIDER, {}, 1).run(outputs, inputs)
    for actual, wanted in zip(open_rewritten(graph).run(outputs, inputs), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "size", "kernels"),
    [
        ("y = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, k)", "128, h, w", (128, 128, 3, 3)),
        ("y = Conv<pads = [1, 1, 1, 1], dilations = [1, 2]>(x, k)", "128, h, w", (128, 128, 3, 3)),
        ("y = Conv<pads = [1, 1, 1, 1], group = 2>(x, k)", "256, h, w", (256, 128, 3, 3)),
        ("y = Conv<pads = [1, 1, 0, 0]>(x, k)", "128, h, w", (128, 128, 3, 3)),
        ("y = Conv(x, k)", "128, h, w", (128, 128, 3, 3)),
        ("y = Conv<pads = [1, 1, 1, 1]>(x, k)", "128, h, w", (128, 128, 3, 1)),
        ("made = Neg(k) y = Conv<pads = [1, 1, 1, 1]>(x, made)", "128, h, w", (128, 128, 3, 3)),
        ("y = Conv<pads = [1, 1, 1, 1]>(x, k)", "128, 4, 4", (128, 128, 3, 3)),
        ("y = Conv<pads = [1, 1, 1, 1]>(x, k)", "64, 224, 224", (64, 64, 3, 3)),
    ],
)
def test_other_convolutions_are_left_alone(tmp_path, body, size, kernels):
    graph = save(tmp_path, f"{body.replace('y =', 'z =')} y = Relu(z)", size=size, k=noise(*kernels))
    rewrite(graph, tmp_path / "rewritten.onnx")
    assert list(tmp_path.iterdir()) == [graph]


@pytest.mark.parametrize(
    ("first", "size", "real"),
    [
        ("z = Identity(x)", "128, h, w", 20),
        ("s = Constant<value = float[4] {1, 1, 0.9, 0.9}>() z = Resize(x, , s)", "128, 10, 10", 10),
        ("z = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", "128, 15, 15", 15),
    ],
)
def test_sizes_that_are_stated_or_inferred_wrongly_change_nothing(tmp_path, first, size, real):
    body = f"{first} c = Conv<pads = [1, 1, 1, 1]>(z, k) y = Neg(c)"
    graph, inputs = save(tmp_path, body, size=size, k=WEIGHTS["first"]), {"x": noise(1, 128, real, real)}
    if "h" in size:  # as when someone frees the input of a graph that was exported at one size
        model = onnx.load(graph, "protobuf")
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("c", 1, [1, 136, 14, 14]))
        onnx.save(model, graph)
    expected = open_session(graph, PROVIDER, {}, 1).run(None, inputs)
    np.testing.assert_allclose(open_rewritten(graph).run(None, inputs), expected, atol=1e-4)


def test_an_old_opset_is_left_alone(tmp_path):
    assert not rewrite(save(tmp_path, BLOCK, opset=11, **WEIGHTS), tmp_path / "rewritten.onnx")


def test_a_parent_that_exits_during_the_rewriting_leaves_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-P", winograd.__file__, save(tmp_path, BLOCK, **WEIGHTS)]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment) as child:
        assert Path(child.stdout.readline().strip()).is_relative_to(scratch)
        assert list(scratch.iterdir())
    assert not list(scratch.iterdir())


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """Sessions that open the one for load after their first batch: a single core is always crowded."""
    monkeypatch.setattr(cpu_sessions, "PATIENCE_SECONDS", -1)
    return Sessions(save(tmp_path, BLOCK, **WEIGHTS), Cores(1))


def test_lasting_load_moves_to_the_rewritten_graph(loaded):
    inputs = {"x": noise(1, 128, 8, 8)}
    (before,) = loaded.run(["y"], inputs)
    eventually(lambda: loaded.for_load)
    (after,) = loaded.run(["y"], inputs)
    assert 0 < np.abs(after - before).max() < 1e-4


def test_without_a_place_to_write_it_carries_on_and_says_so(loaded, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    x = noise(1, 128, 8, 8)
    with caplog.at_level(logging.WARNING):
        loaded.run(["y"], {"x": x})
        eventually(lambda: "runs more slowly" in caplog.text)
    np.testing.assert_allclose(loaded.run(["y"], {"x": x})[0], block(x), atol=1e-4)
