"""Running a float graph on the calibration images, to see what passes through it."""

from collections import Counter
from collections.abc import Iterable, Set

import numpy as np
import onnx
from numpy.typing import NDArray

from cnnreg.converters.quantization.statistics import Histogram, Moments
from cnnreg.converters.runtime import exposing
from cnnreg.service.inference.scores import check_finite

Range = tuple[np.float32, np.float32]


def calibrate(
    model: onnx.ModelProto, batches: Iterable[NDArray[np.uint8]], tensors: Set[str], layer_inputs: Set[str]
) -> tuple[dict[str, Range], dict[str, Moments]]:
    """The range to give each tensor, and the moments of those that are a layer's input."""
    histograms = {name: Histogram() for name in tensors}
    moments = {name: Moments() for name in layer_inputs}
    graph, added_to = exposing(model, tensors), _rectified_sums(model.graph, tensors)
    for pixels in batches:
        found = graph.run({"pixels": pixels})
        for name, histogram in histograms.items():
            values = found[name]
            check_finite(values)
            if name in added_to:
                # Any lower, and the ReLU gives zero all the same: such values need no room on the grid.
                lowest = np.minimum(-found[added_to[name]], 0)
                values = np.maximum(values, lowest)
            histogram.add(values)
        for name, summary in moments.items():
            summary.add(found[name])
    return {name: histogram.best_range() for name, histogram in histograms.items()}, moments


def _rectified_sums(graph: onnx.GraphProto, tensors: Set[str]) -> dict[str, str]:
    """Each x that serves only in relu(x + y), as a residual branch does, with its y."""
    uses = Counter(name for node in graph.node for name in node.input)
    uses.update(output.name for output in graph.output)
    rectified = {node.input[0] for node in graph.node if node.op_type == "Relu" and uses[node.input[0]] == 1}
    sums = (list(node.input) for node in graph.node if node.op_type == "Add" and node.output[0] in rectified)
    return {x: y for terms in sums for x, y in (terms, terms[::-1]) if uses[x] == 1 and y in tensors}
