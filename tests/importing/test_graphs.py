"""An imported graph gives, from uint8 pixels in any batch, what torch computes from the same weights."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from scipy.special import log_softmax

from cnnreg.errors import InputError, UsageError
from tests.importing.graphs import CAFFE_MEAN, SIDE, model, torch_logits, weights, zoo_model
from tests.support import picture, run_half_precision

PIXELS = np.stack([picture(SIDE, SIDE, seed) for seed in range(5)])
PLANES = PIXELS.transpose(0, 3, 1, 2)
CENTRED = PLANES / 127.5 - 1
NHWC = {"takes": "float[n, 16, 16, 3]", "before": "planes = Transpose<perm = [0, 3, 1, 2]>(pixels)"}


def run(graph, pixels=PIXELS, name="pixels"):
    return onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, {name: pixels})[
        0
    ]


def assert_gives(registry, version, expected, tolerance=1e-4):
    graph = registry.file(version, "classifier.onnx")
    onnx.checker.check_model(graph, full_check=True)
    np.testing.assert_allclose(run(graph), expected, atol=tolerance, rtol=tolerance)
    np.testing.assert_allclose(run(graph, PIXELS[:1]), expected[:1], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("opset", [3, 6, 7, 8, 9, 12])
def test_a_model_zoo_graph(registry, imported, opset):
    arrays = weights(spread=0.02)
    source = zoo_model(opset, arrays)
    version = imported(source, preset="caffe")
    planes = PLANES[:, ::-1] - CAFFE_MEAN[:, None, None]
    expected = log_softmax(torch_logits(planes, arrays), axis=1)
    assert_gives(registry, version, expected)

    details = version.manifest.details["import"]
    assert details["batched"]
    assert details["inputs"] == [{"name": "gpu_0/data_0", "dtype": "float32", "shape": [1, 3, SIDE, SIDE]}]
    assert details["outputs"] == [{"name": "prob_1", "dtype": "float32", "shape": [1, 7]}]
    assert version.manifest.preprocessing.mean == pytest.approx(CAFFE_MEAN[::-1] / 255)
    original = registry.file(version, "original.onnx")
    assert opset < 7 or original.read_bytes() == source.SerializeToString()
    answer = run(original, planes[:1].astype(np.float32), "gpu_0/data_0")
    np.testing.assert_allclose(answer, np.exp(expected[:1]), atol=1e-5)


@pytest.mark.parametrize("shape", [{}, NHWC], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_mean_and_std_come_in_the_models_order(registry, imported, shape, channels):
    mean, std = np.array([0.2, 0.5, 0.7]), np.array([0.3, 0.6, 0.9])
    version = imported(model(**shape), channels=channels, range=1, mean=(0.2, 0.5, 0.7), std=(0.3, 0.6, 0.9))
    planes = (PLANES[:, ::-1] if channels == "bgr" else PLANES) / 255
    assert_gives(
        registry, version, torch_logits((planes - mean[:, None, None]) / std[:, None, None], weights())
    )


def test_a_grey_model(registry, imported):
    version = imported(model("float[n, 1, 16, 16]", channels=1), range=1, mean=(0.1,), std=(0.3,))
    grey = np.einsum("nchw,c->nhw", PLANES, [0.299, 0.587, 0.114])[:, None] / 255
    assert_gives(registry, version, torch_logits((grey - 0.1) / 0.3, weights(1)))


def test_a_model_that_takes_bytes(registry, imported):
    source = model("uint8[n, 3, 16, 16]", "planes = Cast<to = 1>(pixels)", spread=0.01)
    assert_gives(registry, imported(source, channels="rgb"), torch_logits(PLANES, weights(spread=0.01)))
    with pytest.raises(UsageError, match="takes uint8 pixels as they are"):
        imported(source, preset="torchvision")


def test_a_model_in_half_precision(registry, imported):
    version = imported(convert_float_to_float16(model()), preset="inception")
    assert_gives(registry, version, torch_logits(CENTRED, weights()), tolerance=0.02)


@pytest.mark.parametrize(
    ("batch", "flatten", "batched"),
    [
        ("1", "to = Constant<value = int64[2] {1, -1}>()  flat = Reshape<allowzero = 1>(pool, to)", True),
        ("4", "to = Constant<value_ints = [4, 196]>()  flat = Reshape(pool, to)", True),
        ("n", "to = Constant<value_ints = [1, 196]>()  flat = Reshape(pool, to)", True),
        ("1", "flat = Flatten<axis = 0>(pool)", False),
        ("1", "all = Flatten(pool)  flat = ReduceMean<axes = [0]>(all)", False),
    ],
)
def test_a_fixed_batch_is_freed(registry, imported, batch, flatten, batched):
    source = model(f"float[{batch}, 3, 16, 16]", flatten=flatten, gives=f"float[{batch}, 7] logits")
    version = imported(source, preset="inception")
    assert version.manifest.details["import"]["batched"] == batched
    assert_gives(registry, version, torch_logits(CENTRED, weights()))


def test_a_model_that_answers_at_random_is_refused(imported):
    with pytest.raises(InputError, match="export it in evaluation mode"):
        imported(model(after="noise = RandomNormalLike(fc)  logits = Add(fc, noise)"), preset="inception")


@pytest.mark.parametrize(
    "softmax",
    [
        "logits = Softmax(sharp)",
        "p = Softmax(sharp)  one = Constant<value_float = 1.0>()  logits = Min(p, one)",
    ],
    ids=["last", "hidden"],
)
def test_probabilities_become_finite_logarithms(registry, imported, softmax):
    sharpen = "gain = Constant<value_float = 100.0>()  sharp = Mul(fc, gain)  "
    version = imported(model(after=sharpen + softmax), preset="inception")
    graph = registry.file(version, "classifier.onnx")
    expected = np.exp(log_softmax(100 * torch_logits(CENTRED, weights()), axis=1))
    assert expected.astype(np.float32).min() == 0
    assert np.isfinite(run(graph)).all()
    np.testing.assert_allclose(np.exp(run(graph)), expected, atol=1e-3)
    constants = [onnx.numpy_helper.to_array(each) for each in onnx.load(graph).graph.initializer]
    assert all(np.float16(value) == value for value in constants if value.shape == ())


@pytest.mark.parametrize(
    "shape",
    [
        {},
        NHWC,
        {"after": "logits = Softmax(fc)"},
        {"after": "p = Softmax(fc)  logits = Abs(p)"},
        {"after": "k = Constant<value_float = 2.0>()  logits = Mul(fc, k)"},
        {"takes": "float[1, 3, 16, 16]", "flatten": "flat = Flatten<axis = 0>(pool)"},
        "halves",
    ],
    ids=str,
)
def test_the_form_that_a_gpu_gets_gives_the_same_answers(registry, imported, shape):
    source = convert_float_to_float16(model()) if shape == "halves" else model(**shape)
    graph = registry.file(imported(source, preset="inception"), "classifier.onnx")
    np.testing.assert_allclose(run_half_precision(graph, PIXELS)[0], run(graph), atol=0.03)


def test_scores_are_asked_for_only_where_a_trial_cannot_tell(registry, imported):
    source = model(after="p = Sigmoid(fc)  logits = Abs(p)")
    with pytest.raises(UsageError, match=r"give --scores logits\|probabilities"):
        imported(source, preset="inception")
    version = imported(source, preset="inception", scores="probabilities")
    assert version.manifest.activation == "sigmoid"
    assert_gives(registry, version, torch_logits(CENTRED, weights()), tolerance=1e-3)
    with pytest.raises(UsageError, match="are probabilities, not logits"):
        imported(model(after="logits = Softmax(fc)"), preset="inception", scores="logits")
    with pytest.raises(UsageError, match="are logits, not probabilities"):
        imported(model(), preset="inception", scores="probabilities")


def test_the_output_is_chosen_by_its_size_or_name(registry, imported):
    expected = torch_logits(CENTRED, weights())
    source = model(
        after="best = ArgMax<axis = 1>(fc)", gives="float[n, 196] flat, int64[n, 1] best, float[n, 7] fc"
    )
    assert_gives(registry, imported(source, preset="inception"), expected)
    source = model(after="aux = Neg(fc)", gives="float[n, 7] fc, float[n, 7] aux")
    with pytest.raises(UsageError, match="choose one with --output-tensor"):
        imported(source, preset="inception")
    assert_gives(registry, imported(source, preset="inception", output="aux"), -expected)


def test_a_torch_export_with_its_weights_beside_it(registry, imported, tmp_path):
    torch.manual_seed(0)
    layers = (
        torch.nn.Conv2d(3, 32, 3),
        torch.nn.BatchNorm2d(32),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(1),
    )
    network = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(32, 7)).eval()
    torch.onnx.export(network, (torch.zeros(1, 3, SIDE, SIDE),), tmp_path / "net.onnx", verbose=False)
    data = tmp_path / "net.onnx.data"
    assert data.stat().st_size > 3000

    version = imported(tmp_path / "net.onnx", preset="torchvision")
    data.unlink()
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    planes = torch.from_numpy((PLANES / 255 - mean) / std).float()
    expected = network(planes).detach().numpy()
    assert version.manifest.details["import"]["batched"]
    assert_gives(registry, version, expected)
    name = version.manifest.details["import"]["inputs"][0]["name"]
    original = registry.file(version, "original.onnx").read_bytes()
    np.testing.assert_allclose(run(original, planes[:1].numpy(), name), expected[:1], atol=1e-5)
    with pytest.raises(InputError, match=r"'net\.onnx\.data': put that file beside it"):
        imported(tmp_path / "net.onnx", preset="torchvision")


def test_local_functions_are_no_custom_operators(registry, imported):
    source = model(after="logits = com.example.Twice(fc)")
    source.functions.append(
        onnx.parser.parse_function(
            '<domain: "com.example", opset_import: ["": 17]> Twice (x) => (y) {y = Add(x, x)}'
        )
    )
    assert_gives(registry, imported(source, preset="inception"), 2 * torch_logits(CENTRED, weights()))


def test_importing_again_returns_the_version_unless_something_differs(imported):
    numbers = [
        imported(model(), preset=preset).number for preset in ("inception", "inception", "torchvision")
    ]
    assert numbers == [1, 1, 2]
