"""How far an image's features lie from the training images', as an output of the graph.

It is the Mahalanobis distance to the nearest class's centre, among features scaled to unit length. The
classes share one covariance: its strongest directions, and one variance for all the others. So an image
costs a few products with its feature vector, however many images were trained on.

A small network may give a blank image or noise the features of a class. So those have centres of their own,
each with a border that keeps the training images out, and an image inside one is unfamiliar too.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn.functional import pad

from cnnreg.datasets import Sample

OUTPUT = "unfamiliarity"
KEPT = 0.95  # the share of fresh images of the classes that count as familiar

_MOST_DIRECTIONS = 64
_VALUES_FOR_A_DIRECTION = 4  # images, and also features, which bounds the cost in a tiny network
# These three keep the arithmetic sound in half precision, whose rounding is about 0.001 of a unit vector.
_WIDEST_VARIANCE_RATIO = 1000
_LEAST_THRESHOLD = 0.02
_LENGTH_FLOOR = 1e-4
_SMALL_SAMPLE_MARGIN = 1.2  # on the greatest distance, where there are too few for the quantile
_KEPT_OUT = 0.998  # of the training images; not all, since a few of those may be blank by mistake
_BORDER = 0.25  # its place on the way from the training images to an empty image's centre
_EMPTY_UNFAMILIARITY = 1.5  # low enough that one blank corner among ten crops doesn't flag a photo
_AXES_AS_INPUT = 18  # the opset from which ReduceL2 takes them so


@dataclass(frozen=True)
class Distance:
    """From features to the nearest class's centre, in the space where the classes' spread is even."""

    directions: Tensor  # [F, directions], orthonormal
    shrinkage: Tensor  # [directions]: the share of each to take off, so that all vary alike
    centres: Tensor  # [classes, F], whitened

    @classmethod
    def fit(cls, features: Tensor, classes: Tensor) -> Distance:
        units, (count, width) = _unit(features), features.shape
        _, members, sizes = torch.unique(classes, return_inverse=True, return_counts=True)
        means = units.new_zeros(len(sizes), width).index_add_(0, members, units) / sizes[:, None]
        residuals = units - means[members]
        rank = max(1, min(_MOST_DIRECTIONS, min(width, count - len(sizes)) // _VALUES_FOR_A_DIRECTION))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, spreads, directions = torch.svd_lowrank(residuals, min(2 * rank, count, width), niter=4)
        strong, directions = spreads[:rank].square(), directions[:, :rank]
        rest = (residuals.square().sum() - strong.sum()) / max(1, width - rank)
        rest = rest.clamp(min=max(float(strong[0]) / _WIDEST_VARIANCE_RATIO, 1e-12))
        shrinkage = 1 - (rest / strong.clamp(min=rest)).sqrt()
        return cls(directions, shrinkage, _whitened(means, directions, shrinkage))

    def points(self, features: Tensor) -> Tensor:
        """The features in the centres' space: of unit length, then whitened."""
        return _whitened(_unit(features), self.directions, self.shrinkage)

    def __call__(self, features: Tensor) -> Tensor:
        return torch.cdist(self.points(features).double(), self.centres.double()).amin(1)


@dataclass(frozen=True)
class Detector:
    """Flags an image whose distance exceeds the threshold, or that lies by an empty image's centre."""

    distance: Distance
    threshold: float
    empty_centres: Tensor
    borders: Tensor  # how much nearer than any class's each of those must be, in squared distance

    @classmethod
    def fit(cls, distance: Distance, training: Tensor, empty: Tensor, fresh_distances: Tensor) -> Detector:
        """From the features of training images and of `empty_images`, and the distances of fresh images."""
        centres = distance.points(empty)
        leads = (
            distance(training)[:, None].square() - torch.cdist(distance.points(training), centres).square()
        )
        nearest, own = leads.quantile(_KEPT_OUT, 0, interpolation="higher"), distance(empty).square()
        apart = own - nearest > _LEAST_THRESHOLD**2  # if not, a class looks like that
        borders = nearest.lerp(own, _BORDER).float()
        return cls(distance, fit_threshold(fresh_distances), centres[apart], borders[apart])


def empty_images() -> list[Sample]:
    """Plain colours, and noise of several grains."""
    colours = [*itertools.product((0, 255), repeat=3), 64, 128, 192]
    blank = [np.full((32, 32, 3), colour, np.uint8) for colour in colours]
    random = np.random.default_rng(0)
    noise = [random.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (32, 64, 128, 256, 512)]
    return [Sample("an empty image", "", pixels) for pixels in blank + noise]


def fit_threshold(distances: Tensor) -> float:
    """What `KEPT` of fresh images stay within, from the distances of images that were not trained on."""
    ordered, rank = distances.sort().values.tolist(), math.ceil(KEPT * (len(distances) + 1))
    found: float = ordered[rank - 1] if rank <= len(ordered) else _SMALL_SAMPLE_MARGIN * ordered[-1]
    return max(found, _LEAST_THRESHOLD)


def add_output(model: onnx.ModelProto, detector: Detector) -> None:
    """Add the output, [N, 1] in units of the threshold, to a graph that has `features`."""
    graph, distance = model.graph, detector.distance

    def constant(name: str, value: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"{OUTPUT}.{name}"))
        return f"{OUTPUT}.{name}"

    def node(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        full = f"{OUTPUT}.{name}"
        graph.node.append(helper.make_node(operator, inputs, [full], full, **attributes))
        return full

    def length(name: str, rows: str) -> str:
        if (
            max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
            < _AXES_AS_INPUT
        ):
            return node("ReduceL2", name, rows, axes=[1])
        return node("ReduceL2", name, rows, constant(f"{name}.axes", np.array([1], np.int64)))

    divisor = node(
        "Add", "divisor", length("length", "features"), constant("floor", np.float32(_LENGTH_FLOOR))
    )
    unit = node("Div", "unit", "features", divisor)
    along = node("MatMul", "along", unit, constant("directions", distance.directions))
    correction = constant("correction", -(distance.directions * distance.shrinkage).T)
    point = node("Gemm", "point", along, correction, unit)
    # Expanded squares only pick the centre. In half precision they cancel too badly for its distance.
    centres, classes = torch.cat([distance.centres, detector.empty_centres]), (len(distance.centres), 0)
    bias = -(centres.square().sum(1) + pad(detector.borders, classes)) / 2
    least = pad(torch.full_like(detector.borders, _EMPTY_UNFAMILIARITY), classes)[:, None]
    table = constant("centres", centres)
    nearness = node("Gemm", "nearness", point, table, constant("bias", bias), transB=1)
    nearest = node("ArgMax", "nearest", nearness, axis=1, keepdims=0)
    gap = length("distance", node("Sub", "gap", point, node("Gather", "centre", table, nearest)))
    scaled = node("Div", "scaled", gap, constant("threshold", np.float32(detector.threshold)))
    node("Max", "result", scaled, node("Gather", "at_least", constant("least", least), nearest))
    graph.node[-1].output[0] = OUTPUT
    graph.output.append(batch_output(model, OUTPUT, 1))


def batch_output(model: onnx.ModelProto, name: str, width: int) -> onnx.ValueInfoProto:
    """The description of a float output that has a row for each image."""
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param or None
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, width])


def _unit(features: Tensor) -> Tensor:
    return features / (features.square().sum(1, keepdim=True).sqrt() + _LENGTH_FLOOR)


def _whitened(rows: Tensor, directions: Tensor, shrinkage: Tensor) -> Tensor:
    return rows - (rows @ directions * shrinkage) @ directions.T
