"""A CPU's form of a graph, which gives the same answers, up to rounding, in standard operators."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from cnnreg.service.inference.rewriting import depth_first, unfolding, winograd

_OLDEST_OPSET = 13


def rewrite(graph: Path, target: Path) -> bool:
    """Write the form for a loaded CPU, unless nothing would gain."""
    model = ir.load(graph, format="protobuf")
    if model.opset_imports[""] < _OLDEST_OPSET:
        return False
    passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    _infer_shapes(model)
    early = depth_first.early_layers(model.graph)
    convolutions = [node for node in model.graph if winograd.gains(node)]
    first_layers = [node for node in model.graph if unfolding.gains(node)]
    if not (early or convolutions or first_layers):
        return False
    if early:
        depth_first.loop_over_images(model.graph, early)
    for node in convolutions:
        winograd.replace(node)
    for node in first_layers:
        unfolding.replace(node)
    passes.RemoveUnusedNodesPass()(model)
    # A file for the weights saves two copies in memory. Shape inference needs the small constants inline.
    ir.save(model, target, external_data=f"{target.name}.data", size_threshold_bytes=2**12)
    return True


def _infer_shapes(model: ir.Model) -> None:
    """From the inputs alone: an imported graph may state sizes that no longer hold."""
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    # ONNX Runtime fuses a residual sum into its convolution only if it can tell that the sizes are equal.
    for node in model.graph:
        if node.op_identifier() == ("", "Relu", "") or winograd.keeps_size(node):
            given, made = node.inputs[0], node.outputs[0]
            if given and given.shape and made.shape:
                made.shape = ir.Shape([*made.shape[:2], *given.shape[2:]])
