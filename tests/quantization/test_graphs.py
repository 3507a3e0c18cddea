"""Whole graphs: close to their parents, and fused into integer kernels."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from cnnreg.converters.quantization.graphs import quantize_graph
from cnnreg.converters.runtime import CpuSession
from cnnreg.errors import ConflictError
from tests.support import picture

PIXELS = np.stack([picture(16, 16, seed) for seed in range(96)])
SHAPES = {
    "stem": (16, 3, 3, 3),
    "shared": (16, 16, 3, 3),
    "depthwise": (16, 1, 3, 3),
    "grouped": (16, 8, 1, 1),
    "wide": (16, 32, 1, 1),
    "dense": (16 * 8 * 8, 16),
    "head": (7, 16),
}
POOLED = "pooled = GlobalAveragePool(top)  features = Flatten(pooled)"
# By family: the layers after the stem, and the kernels that should do their work.
BODIES = {
    "residual": (
        f"""a = Conv<pads = [1, 1, 1, 1]>(x, shared)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, shared)
        d = Add(c, x)  top = Relu(d)  {POOLED}""",
        {"QLinearConv": 3, "QLinearAdd": 1},
    ),
    "inception": (
        f"""a = Conv<group = 16, pads = [1, 1, 1, 1]>(x, depthwise)  b = Conv<group = 2>(x, grouped)
        c = Concat<axis = 1>(a, b)  d = Conv(c, wide)  top = Relu(d)  {POOLED}""",
        {"QLinearConv": 4, "QLinearConcat": 1},
    ),
    "dense": (
        "a = LRN<size = 3>(x)  b = Flatten(a)  c = Gemm(b, dense)  features = Relu(c)",
        {"QLinearConv": 1, "QGemm": 1, "LRN": 1},
    ),
}


def save(body, path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        net (uint8[n, 16, 16, 3] pixels) => (float[n, 7] logits, float[n, 16] features)
        <float[3, 1, 1] middle = {{140, 120, 100}}> {{
            planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
            levels = Cast<to = 1>(planes)
            centred = Sub(levels, middle)
            {body}
            logits = Gemm<transB = 1>(features, head)
        }}""")
    random = np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)
    return path


def run(graph, optimized=""):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(optimized), 3
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return session.run(["logits", "features"], {"pixels": PIXELS[64:]})


@pytest.mark.parametrize("family", BODIES)
def test_a_graph_stays_close_and_runs_in_integers(tmp_path, family):
    body, kernels = BODIES[family]
    stem = """s = Conv<pads = [1, 1, 1, 1]>(centred, stem)  r = Relu(s)
        x = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)"""
    parent = save(f"{stem}  {body}", tmp_path / "parent.onnx")
    quantized = quantize_graph(parent, np.split(PIXELS[:64], 4))
    onnx.checker.check_model(quantized, full_check=True)

    for exact, rough in zip(run(parent), run(quantized, tmp_path / "fused.onnx"), strict=True):
        assert 0 < np.linalg.norm(rough - exact) < 0.02 * np.linalg.norm(exact)
    operators = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert {name: operators[name] for name in kernels} == kernels
    assert operators["QuantizeLinear"] == 1 + operators["LRN"]
    assert operators["Gemm"] == 1
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(quantized).graph.initializer)
    assert max(np.abs(each).max() for each in constants if each.dtype == np.int8) == 64


def test_a_dead_channel_keeps_its_bias(tmp_path):
    model = onnx.load(
        save(f"s = Conv(centred, dead, offset)  top = Relu(s)  {POOLED}", tmp_path / "parent.onnx")
    )
    dead = np.random.default_rng(0).normal(0, 0.1, (16, 3, 3, 3)).astype(np.float32)
    dead[0] *= 1e-12
    arrays = {"dead": dead, "offset": np.full(16, 20, np.float32)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
    )
    onnx.save(model, tmp_path / "parent.onnx")
    _, features = run(quantize_graph(tmp_path / "parent.onnx", [PIXELS[:64]]))
    np.testing.assert_allclose(features[:, 0], 20, rtol=0.05)


def test_unfamiliarity_is_kept_and_computed_in_floats(tmp_path):
    body = f"""s = Conv(centred, stem)  top = Relu(s)  {POOLED}
        along = Gemm<transB = 1>(features, head)  back = Gemm(along, head)
        unfamiliarity = ReduceL2<axes = [1]>(back)"""
    model = onnx.load(save(body, tmp_path / "parent.onnx"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("unfamiliarity", 1, ["n", 1]))
    onnx.save(model, tmp_path / "parent.onnx")
    found = CpuSession(quantize_graph(tmp_path / "parent.onnx", [PIXELS[:64]])).run({"pixels": PIXELS[64:]})
    [head] = (onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name == "head")
    expected = np.linalg.norm(found["features"] @ head.T @ head, axis=1, keepdims=True)
    np.testing.assert_allclose(found["unfamiliarity"], expected, rtol=1e-5)


def test_a_graph_with_only_a_class_layer_is_refused(tmp_path):
    parent = save("features = ReduceMean<axes = [1, 2], keepdims = 0>(centred)", tmp_path / "parent.onnx")
    with pytest.raises(ConflictError, match="nothing to quantize"):
        quantize_graph(parent, [PIXELS])
