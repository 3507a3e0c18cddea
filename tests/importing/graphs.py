"""Small classifiers shaped like other people's, each with a torch computation of the same scores."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

CLASSES, SIDE = 7, 16
CAFFE_MEAN = np.array([103.939, 116.779, 123.68])


def weights(channels=3, spread=1.0):
    random = np.random.default_rng(0)
    shapes = {
        "filters": (4, channels, 3, 3),
        "bias": (4,),
        "head": (CLASSES, 4 * 7 * 7),
        "offset": (CLASSES,),
    }
    arrays = {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    return arrays | {"filters": arrays["filters"] * np.float32(spread)}


def torch_logits(planes, arrays):
    """Of NCHW input, normalised already."""
    w = {name: torch.from_numpy(array).double() for name, array in arrays.items()}
    maps = functional.conv2d(torch.from_numpy(planes.copy()).double(), w["filters"], w["bias"]).relu()
    maps = functional.max_pool2d(functional.local_response_norm(maps, 3, 1e-2, 0.75, 1), 2)
    return functional.linear(maps.flatten(1), w["head"], w["offset"]).numpy()


def zoo_model(opset, arrays):
    """As Caffe2 wrote the Model Zoo's: weights among the inputs, a batch of one, Dropout with a mask."""
    node, arrays = helper.make_node, dict(arrays)

    def reshape(source, target, shape):
        if opset < 5:
            return node("Reshape", [source], [target], shape=shape)
        arrays[f"{target}_shape"] = np.array(shape)
        return node("Reshape", [source, f"{target}_shape"], [target])

    head = arrays["head"]
    arrays["head"] = head[None, None]  # GoogLeNet reshapes its weights too
    old = opset < 7
    nodes = [
        node("Conv", ["gpu_0/data_0", "filters", "bias"], ["conv"], kernel_shape=[3, 3]),
        node("Relu", ["conv"], ["relu"]),
        node("LRN", ["relu"], ["norm"], size=3, alpha=1e-2, beta=0.75, bias=1.0),
        node("MaxPool", ["norm"], ["pool"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Dropout", ["pool"], ["dropped", "mask"], **({"is_test": 1} if old else {})),
        reshape("dropped", "flat", [1, head.shape[1]]),
        reshape("head", "matrix", list(head.shape)),
        node("Gemm", ["flat", "matrix", "offset"], ["fc"], transB=1, **({"broadcast": 1} if old else {})),
        node("Softmax", ["fc"], ["prob_1"]),
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    inputs = [helper.make_tensor_value_info("gpu_0/data_0", TensorProto.FLOAT, [1, 3, SIDE, SIDE])]
    inputs += [helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in initializers]
    output = helper.make_tensor_value_info("prob_1", TensorProto.FLOAT, [1, CLASSES])
    graph = helper.make_graph(nodes, "zoo", inputs, [output], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=3)


def model(
    takes="float[n, 3, 16, 16]",
    before="planes = Identity(pixels)",
    flatten="flat = Flatten(pool)",
    after="logits = Identity(fc)",
    gives="float[n, 7] logits",
    channels=3,
    spread=1.0,
):
    """Its tensors have the names that ours need, so every test also checks that they don't clash."""
    parsed = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17, "com.example": 1]>
        foreign ({takes} pixels) => ({gives}) {{
            {before}
            conv = Conv(planes, filters, bias)
            relu = Relu(conv)
            norm = LRN<size = 3, alpha = 0.01>(relu)
            pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(norm)
            {flatten}
            fc = Gemm<transB = 1>(flat, head, offset)
            {after}
        }}""")
    arrays = weights(channels, spread)
    parsed.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return parsed


SHAPES = {"filters": (8, 3, 4, 4), "head": (7, 8), "columns": (8, 7), "kernel": (7, 8, 1, 1), "unit": (1, 8)}
SHAPES |= {"hidden": (8, 8), "gain": (8,)}
_RANDOM = np.random.default_rng(0)
W = {name: torch.tensor(_RANDOM.normal(0, 0.5, shape), dtype=torch.float32) for name, shape in SHAPES.items()}
POOLED = "pooled = GlobalAveragePool(maps)  flat = Flatten(pooled)"
LINEAR = f"{POOLED}  y = Gemm<transB = 1>(flat, head)"


def network(head, takes="n, 3, 16, 16", classes=7):
    """One convolution, whose `maps` the nodes of `head` turn into `y`. Its weights are `W`."""
    parsed = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        foreign (float[{takes}] x) => (float[n, {classes}] y) {{
            filtered = Conv<strides = [4, 4]>(x, filters)
            maps = Relu(filtered)
            {head}
        }}""")
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(w.numpy(), name) for name, w in W.items())
    return parsed
