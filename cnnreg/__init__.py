"""The classic CNNs as an image-classification service."""

import os

# ONNX Runtime reports usage to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
