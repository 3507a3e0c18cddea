"""Graphs as rewritten for a loaded CPU, against torch and against the plain graphs."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cnnreg.registry.blobs import measure_file
from cnnreg.service.inference import prepared
from cnnreg.service.inference.backend import GraphFile
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.rewriting.cpu import rewrite
from cnnreg.service.inference.sessions import CPU_PROVIDER, open_session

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
    assert not any(weights.dims[2:] == [3, 3] for weights in onnx.load(target).graph.initializer)
    return open_session(target, CPU_PROVIDER, {}, 1)


def convolved(x, *weights):
    return torch.conv2d(*(torch.from_numpy(each).double() for each in (x, *weights)), padding=1).numpy()


WEIGHTS = {
    "first": noise(144, 128, 3, 3, scale=0.03),
    "bias": noise(144),
    "second": noise(128, 144, 3, 3, scale=0.03),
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


@pytest.mark.parametrize(("height", "width"), [(14, 14), (15, 20), (20, 13), (7, 28)])
def test_a_residual_block_is_the_same_at_a_fixed_size(tmp_path, height, width):
    graph, x = save(tmp_path, BLOCK, size=f"128, {height}, {width}", **WEIGHTS), noise(2, 128, height, width)
    np.testing.assert_allclose(open_rewritten(graph).run(None, {"x": x})[0], block(x), atol=1e-4)


@pytest.mark.parametrize("outputs", [["inner", "y"], ["positive", "branch"]])
def test_outputs_on_either_side_of_a_relu_keep_their_names_and_values(tmp_path, outputs):
    declared = ", ".join(f"float[n, c{name}, h, w] {name}" for name in outputs)
    graph, inputs = save(tmp_path, BLOCK, declared, "128, 13, 14", **WEIGHTS), {"x": noise(2, 128, 13, 14)}
    expected = open_session(graph, CPU_PROVIDER, {}, 1).run(outputs, inputs)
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
        ("y = Conv<pads = [1, 1, 1, 1]>(x, k)", "48, h, w", (64, 48, 3, 3)),
        ("y = Conv<pads = [1, 1, 1, 1]>(x, k)", "128, h, w", (136, 128, 3, 3)),
    ],
)
def test_other_convolutions_are_left_alone(tmp_path, body, size, kernels):
    graph = save(tmp_path, f"{body.replace('y =', 'z =')} y = Relu(z)", size=size, k=noise(*kernels))
    rewrite(graph, tmp_path / "rewritten.onnx")
    assert list(tmp_path.iterdir()) == [graph]


def quantized_first_layer(folder, kernels, settings, weights_zero=0):
    body = f"""
        levels = QuantizeLinear(x, step, zero)
        image = DequantizeLinear(levels, step, zero)
        weights = DequantizeLinear<axis = 0>(kernels, steps, zeros)
        sums = Conv<{settings}>(image, weights)
        result = QuantizeLinear(sums, coarse, zero)
        y = DequantizeLinear(result, coarse, zero)
    """
    steps = np.float32(2) ** -np.arange(len(kernels), dtype=np.float32)  # so that floats are exact
    grids = {"step": np.float32(1), "coarse": np.float32(256), "zero": np.uint8(100), "steps": steps}
    zeros = np.full(len(kernels), weights_zero, np.int8)
    return save(folder, body, size="3, h, w", kernels=kernels, zeros=zeros, **grids), steps


@pytest.mark.parametrize(
    ("kernel", "strides", "pads"),
    [
        ((7, 7), (2, 2), (3, 3, 3, 3)),
        ((3, 3), (1, 1), (1, 1, 1, 1)),
        ((3, 2), (2, 3), (0, 0, 0, 0)),
        ((4, 4), (4, 4), (0, 0, 0, 0)),
        ((5, 11), (3, 4), (0, 2, 1, 5)),
    ],
)
def test_an_integer_first_layer_gives_exactly_the_same_at_any_width(tmp_path, kernel, strides, pads):
    kernels = random.integers(-64, 64, (16, 3, *kernel), np.int8)
    graph, steps = quantized_first_layer(tmp_path, kernels, f"strides = {list(strides)}, pads = {list(pads)}")
    rewrite(graph, target := tmp_path / "rewritten.onnx")
    session = open_session(target, CPU_PROVIDER, {}, 1)
    for width in range(4, 30):
        x = random.integers(-100, 156, (2, 3, 9, width))
        padded = torch.from_numpy(np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])).double()
        sums = torch.conv2d(padded, torch.from_numpy(kernels).double(), stride=strides).numpy()
        (actual,) = session.run(None, {"x": x.astype(np.float32)})
        assert np.array_equal(actual, 256 * np.rint(sums * steps[:, None, None] / 256).clip(-100, 155))


@pytest.mark.parametrize(
    ("settings", "weights_zero"),
    [
        ("pads = [1, 1, 1, 1]", 5),
        ("pads = [2, 2, 2, 2], dilations = [2, 2]", 0),
        ('auto_pad = "SAME_UPPER"', 0),
    ],
)
def test_other_integer_layers_are_left_alone(tmp_path, settings, weights_zero):
    graph, _ = quantized_first_layer(tmp_path, np.ones((16, 3, 3, 3), np.int8), settings, weights_zero)
    assert not rewrite(graph, tmp_path / "rewritten.onnx")


def test_sizes_that_are_stated_wrongly_change_nothing(tmp_path):
    """As when someone frees the input of a graph that was exported at one size."""
    model = onnx.load(graph := save(tmp_path, BLOCK, **WEIGHTS), "protobuf")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("inner", 1, [1, 144, 14, 14]))
    onnx.save(model, graph)
    x = noise(1, 128, 20, 20)
    np.testing.assert_allclose(open_rewritten(graph).run(None, {"x": x})[0], block(x), atol=1e-4)


@pytest.mark.parametrize(
    ("middle", "outputs", "looped"),
    [
        ("b = Relu(a) c = Conv(b, same) d = Add(c, b)", ["y"], ["Conv", "Relu", "Conv", "Add"]),
        ("b = Conv(a, same) c = Conv(a, same) d = Add(b, c)", ["y"], ["Conv", "Conv", "Conv", "Add"]),
        ("b = Relu(a) c = Conv(b, same) d = Relu(c)", ["c", "y"], ["Conv", "Relu"]),
        ("b = Concat<axis = 0>(a, a) d = Conv(b, same)", ["y"], ["Conv"]),
        ("b = Softmax<axis = 0>(a) d = Conv(b, same)", ["y"], ["Conv"]),
        ("b = Conv(a, same) c = Neg(b) d = Add(a, c)", ["y"], ["Conv"]),
        (
            "k = Constant<value = float {0}>() b = Clip(a, k) d = Conv(b, same)",
            ["y"],
            ["Conv", "Clip", "Conv"],
        ),
        ("b = ReduceMax(x) d = Add(a, b)", ["y"], None),
    ],
)
def test_early_layers_take_one_image_at_a_time_where_that_is_the_same(tmp_path, middle, outputs, looped):
    declared = ", ".join(f"float[n{name}, 64, 96, 96] {name}" for name in outputs)
    weights = {"stem": noise(64, 3, 1, 1), "same": noise(64, 64, 1, 1, scale=0.1)}
    graph = save(tmp_path, f"a = Conv(x, stem) {middle} y = Neg(d)", declared, "3, 96, 96", **weights)
    target = tmp_path / "rewritten.onnx"
    assert rewrite(graph, target) == bool(looped)
    if looped:
        (scan,) = (node for node in onnx.load(target).graph.node if node.op_type == "Scan")
        assert [node.op_type for node in onnx.helper.get_node_attr_value(scan, "body").node] == looped
        inputs = {"x": noise(3, 3, 96, 96)}
        results = (open_session(each, CPU_PROVIDER, {}, 1).run(outputs, inputs) for each in (target, graph))
        for actual, wanted in zip(*results, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize("size", ["128, h, w", "128, 15, 15"])
def test_a_residual_sum_is_fused_as_in_the_plain_graph(tmp_path, size):
    def sums_left(graph):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
        onnxruntime.InferenceSession(graph, options, [CPU_PROVIDER])
        nodes = onnx.load(tmp_path / "fused.onnx", load_external_data=False).graph.node
        return sum(node.op_type == "Add" for node in nodes)

    body = "a = Conv(x, same) b = Conv<pads = [1, 1, 1, 1]>(a, k) c = Relu(b) d = Conv(c, same) y = Add(d, a)"
    graph = save(tmp_path, body, size=size, same=noise(128, 128, 1, 1), k=noise(128, 128, 3, 3))
    assert rewrite(graph, tmp_path / "rewritten.onnx")
    assert sums_left(tmp_path / "rewritten.onnx") == sums_left(graph)


def test_an_old_opset_is_left_alone(tmp_path):
    assert not rewrite(save(tmp_path, BLOCK, opset=11, **WEIGHTS), tmp_path / "rewritten.onnx")


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda path: CpuBackend(2).open(GraphFile(path, measure_file(path).sha256, 8))


def alone_and_under_load(network, inputs):
    return [network.run_tensors(inputs, ["y"], crowded=crowded)[0] for crowded in (False, True)]


def test_load_runs_on_the_rewritten_graph_and_both_copies_count(load, tmp_path):
    network = load(graph := save(tmp_path, BLOCK, **WEIGHTS))
    plain, rewritten = alone_and_under_load(network, {"x": noise(1, 128, 8, 8)})
    assert 0 < np.abs(rewritten - plain).max() < 1e-4
    assert network.size > 2 * graph.stat().st_size


def test_a_prepared_graph_is_made_once_and_again_if_it_is_damaged(load, tmp_path, monkeypatch, caplog):
    graph, inputs = save(tmp_path, BLOCK, **WEIGHTS), {"x": noise(1, 128, 8, 8)}
    _, expected = alone_and_under_load(load(graph), inputs)
    with monkeypatch.context() as patch:
        patch.setattr(prepared, "PREPARER", "absent")
        np.testing.assert_array_equal(alone_and_under_load(load(graph), inputs)[1], expected)
    (weights,) = tmp_path.glob("cache/**/*.data")
    weights.write_bytes(bytes(weights.stat().st_size))
    np.testing.assert_array_equal(alone_and_under_load(load(graph), inputs)[1], expected)
    assert not caplog.text


POOL = "z = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)"
RESIZE = "s = Constant<value = float[4] {1, 1, 0.9, 0.9}>() z = Resize(x, , s)"


@pytest.mark.parametrize(
    ("first", "height", "width"),
    [(POOL, 39, 39), (POOL, 39, 40), (RESIZE, 20, 20)],
    ids=["it fails", "it has a row too many", "a scale rounds the other way"],
)
def test_a_graph_with_wrongly_inferred_sizes_stays_as_it_is(load, tmp_path, first, height, width):
    body = f"{first} c = Conv<pads = [1, 1, 1, 1]>(z, k) y = GlobalAveragePool(c) other = Neg(x)"
    outputs, size = "float[n, 144, 1, 1] y, float[n, 128, h, w] other", f"128, {height}, {width}"
    network = load(save(tmp_path, body, outputs, size, k=WEIGHTS["first"]))
    np.testing.assert_array_equal(*alone_and_under_load(network, {"x": noise(1, 128, height, width)}))


def test_a_tiny_graph_is_not_prepared(load, tmp_path):
    load(save(tmp_path, "y = Relu(x)"))
    assert not (tmp_path / "cache").exists()


def test_when_preparing_fails_it_carries_on_and_says_so(load, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prepared, "PREPARER", "absent")
    network, x = load(save(tmp_path, BLOCK, **WEIGHTS)), noise(1, 128, 8, 8)
    assert "runs more slowly" in caplog.text
    np.testing.assert_allclose(alone_and_under_load(network, {"x": x})[1], block(x), atol=1e-4)
