"""From torch to ONNX: networks, weights, export and training."""
